//! Two nodes move from the released binary to today's and back, one at a time and under traffic, and nothing is lost.

use std::{
    collections::BTreeMap,
    env, fs,
    net::SocketAddr,
    os::unix::fs::MetadataExt,
    thread,
    time::{Duration, Instant},
};

use lb_tests::{Family::*, Protocol::*, *};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::Version::{self, Released, Today};

/// For each client, frontend and protocol. Together they keep an agent busy for a while as it carries them over.
const IDLE_FLOWS: usize = 4;
/// Room for a minute of the load's closed flows. In a full table those give way, which can cost a later one a second SYN.
const TABLE: u32 = 262_144;

/// Two nodes on the released binary, with flows open on every path.
struct Cluster {
    lab: Lab,
    pods: [Pod; 4],
    web: Service,
    sticky: Service,
    direct: Service,
    /// Flows that opened when their Service had one backend. Had one been lost, it would probably pick another now.
    idle: Vec<(Client, Answer)>,
}

impl Cluster {
    fn new(hook: Hook) -> Self {
        let lab = Lab::builder().nodes(2).hook(hook).agent_flag("--max-flows", TABLE).without_agents().build();
        let (n1, n2) = (lab.node(1), lab.node(2));
        let pods = [n1.pod("a"), n1.bridged_pod("b"), n2.pod("c"), n2.bridged_pod("d")];
        let service = |name, pod: usize| lab.service(name).tcp(80).udp(80).backends([&pods[pod]]);
        let dsr = |name, pod| service(name, pod).annotation("fairlead.dev/forwarding", "dsr").apply();
        let (web, direct) = (service("web", 2).apply(), dsr("direct", 2));
        // With these, each node is both the client's and the backend's.
        let mirrored = [service("web-on-n1", 0).apply(), dsr("direct-on-n1", 0)];
        let sticky = service("sticky", 2).affinity(3600).apply();
        lab.nodes().iter().for_each(|node| node.use_binary(Released.binary()));
        lab.start_agents();

        let mut cluster = Self { lab, pods, web, sticky, direct, idle: Vec::new() };
        let services = [&cluster.web, &cluster.direct, &cluster.sticky, &mirrored[0], &mirrored[1]];
        for (from, to) in services.iter().flat_map(|service| cluster.paths(service)).collect::<Vec<_>>() {
            for protocol in TCP_AND_UDP.repeat(IDLE_FLOWS) {
                let flow = from.dial(to).open(protocol);
                let answer = flow.ask();
                assert_eq!(flow.ask(), answer);
                cluster.idle.push((flow, answer));
            }
        }
        services.iter().for_each(|service| service.set_backends(&cluster.pods));
        cluster
    }

    /// From outside through each node, from a pod of each, and from a node itself.
    fn paths(&self, service: &Service) -> Vec<(Host, SocketAddr)> {
        let paths = |family| {
            let paths: [(&Host, _); 5] = [
                (self.lab.client(), service.vip(family)),
                (self.lab.client(), service.node_port(self.lab.node(2), family)),
                (&self.pods[0], service.cluster_ip(family)),
                (&self.pods[3], service.cluster_ip(family)),
                (self.lab.node(1), service.cluster_ip(family)),
            ];
            paths.map(|(from, to)| (from.clone(), to))
        };
        Family::BOTH.into_iter().flat_map(paths).collect()
    }

    fn load(&self) -> Load {
        let direct = Family::BOTH.map(|family| (self.lab.client().clone(), self.direct.vip(family)));
        let paths = [self.paths(&self.web), direct.into()].concat();
        Load::start(paths.iter().map(|(from, to)| (from, *to)))
    }

    #[track_caller]
    fn assert_nothing_is_lost(&self) {
        for (flow, answer) in &self.idle {
            assert_eq!(flow.ask(), *answer, "from {} to {}", flow.local_addr(), flow.peer_addr());
        }
        for (from, to) in self.paths(&self.sticky) {
            for protocol in TCP_AND_UDP {
                assert_eq!(from.speakers(protocol, to, 3), ["c"], "the affinity of {} at {to}", from.name());
            }
        }
    }

    /// Both nodes send a DSR client to the same backend, whichever versions they run.
    fn assert_nodes_pick_alike(&self) {
        let sockets = Vec::from_iter((0..32).map(|n| self.lab.client().udp(self.direct.vip(Family::BOTH[n % 2]))));
        let picks = |node: &Node| {
            let explain = |socket: &Client| {
                let (from, to) = (socket.local_addr().to_string(), socket.peer_addr().to_string());
                node.cli_json(&["explain", "--udp", "--from", &from, "--to", &to])["backend"].to_string()
            };
            Vec::from_iter(sockets.iter().map(explain))
        };
        assert_eq!(picks(self.lab.node(1)), picks(self.lab.node(2)));
    }
}

/// What a node is to run next.
#[derive(Clone, Copy, Debug)]
struct Step {
    version: Version,
    flags: &'static [&'static str],
    /// What the pinned maps then have.
    layout: u32,
}

const UPGRADE: Step = Step { version: Today, flags: &[], layout: lb_common::STATE_LAYOUT };
/// The released agent refuses a newer layout, so today's first moves the flows back.
const PREPARE_DOWNGRADE: Step = Step { version: Today, flags: &["--state-layout=1"], layout: 1 };
const DOWNGRADE: Step = Step { version: Released, flags: &[], layout: 1 };

impl Step {
    /// Starts an agent, and returns the socket on which it alone answers probes.
    fn spawn(self, node: &Node) -> (Agent, String) {
        let socket = format!("--probe-socket={}", node.sandbox().unique_path("probe").display());
        node.use_binary(self.version.binary());
        (node.spawn_agent(node.agent_command(&[self.flags, &[&socket]].concat())), socket)
    }

    /// As a DaemonSet with a surge does it: an old agent runs until the new one has taken over.
    #[track_caller]
    fn take(self, node: &Node) {
        let (old, (agent, socket)) = (node.agent(), self.spawn(node));
        wait_until(&format!("{} to finish {self:?}", node.name()), || {
            agent.assert_running();
            node.fairlead().args(["probe", "ready", &socket]).output().unwrap().status.success() && self.is_done(node)
        });
        old.wait();
    }

    fn is_done(self, node: &Node) -> bool {
        let note = |name| fs::read_link(node.pin_dir().join("state").join(name)).ok();
        note("layout") == Some(self.layout.to_string().into())
            && note("flows-next").is_none_or(|next| Some(next) == note("flows"))
    }

    /// Kills a new agent soon after it begins to load, to move the hooks, or to move the flows.
    fn interrupt(self, node: &Node, random: &mut StdRng) {
        let (generations, move_note) = (node.pin_dir().join("generations"), node.pin_dir().join("state/flows-next"));
        let written = || move_note.symlink_metadata().map(|note| note.ino()).ok();
        // By inode, since the number of a generation that never served can be used again.
        let folders = || {
            let folders = names_in(&generations).into_iter().map(|name| generations.join(name));
            Vec::from_iter(folders.filter_map(|folder| Some((folder.metadata().ok()?.ino(), folder))))
        };
        let (earlier, earlier_note) = (folders(), written());
        let new_one_has =
            |entry| folders().iter().any(|it| !earlier.contains(it) && it.1.join(entry).symlink_metadata().is_ok());
        // The steps take from microseconds to tenths of a second, so each order of magnitude is as likely.
        let (stage, has_begun, longest): (_, &dyn Fn() -> bool, _) = match random.random_range(0..5) {
            0 => ("load", &|| new_one_has("maps"), -0.5),
            1 | 2 => ("attach", &|| new_one_has("used"), -1.0),
            _ => ("move flows", &|| written() != earlier_note || (new_one_has("used") && self.is_done(node)), -1.0),
        };
        let delay = Duration::from_secs_f64(10_f64.powf(random.random_range(-4.0..longest)));
        println!("{}: killing {self:?} {delay:?} after it begins to {stage}", node.name());

        let ((agent, _), start) = (self.spawn(node), Instant::now());
        while !has_begun() {
            agent.assert_running();
            assert!(start.elapsed() < PATIENCE, "the agent never began to {stage}");
            thread::sleep(Duration::from_micros(200));
        }
        thread::sleep(delay);
        agent.kill();
    }
}

#[test]
fn flows_and_affinities_cross_an_upgrade_and_a_downgrade_of_one_node_at_a_time() {
    for (hook, order) in [(Hook::Tc, [1, 2]), (Hook::Xdp, [2, 1])] {
        let cluster = Cluster::new(hook);
        let load = cluster.load();
        for steps in [&[UPGRADE][..], &[PREPARE_DOWNGRADE, DOWNGRADE]] {
            for node in order.map(|index| cluster.lab.node(index)) {
                for step in steps {
                    step.take(node);
                    load.advance();
                    cluster.assert_nothing_is_lost();
                    node.assert_one_program_per_hook(&["eth0"]);
                }
                cluster.assert_nodes_pick_alike();
            }
        }
        load.finish();
    }
}

#[test]
fn nothing_is_lost_whenever_the_new_agent_is_killed() {
    let seed = env::var("FAIRLEAD_COMPAT_SEED").map_or(1, |seed| seed.parse().expect("a number"));
    let mut random = StdRng::seed_from_u64(seed);
    for hook in Hook::BOTH {
        let cluster = Cluster::new(hook);
        let load = cluster.load();
        for step in [UPGRADE, PREPARE_DOWNGRADE] {
            for node in cluster.lab.nodes() {
                let old = node.agent();
                if random.random() {
                    old.kill();
                }
                for _ in 0..3 {
                    step.interrupt(node, &mut random);
                    load.advance();
                    cluster.assert_nothing_is_lost();
                }
                step.take(node);
                old.wait();
            }
        }
        cluster.lab.nodes().iter().for_each(|node| DOWNGRADE.take(node));
        load.finish();
        cluster.assert_nothing_is_lost();
        cluster.lab.nodes().iter().for_each(|node| node.assert_one_program_per_hook(&["eth0"]));
    }
}

#[test]
fn the_released_agent_leaves_a_newer_layout_alone() {
    let lab = Lab::with_nodes(1);
    let (n1, web) = (lab.node(1), lab.service("web").tcp(80).udp(80).backends([&lab.node(1).pod("a")]).apply());
    let (serving, load) = (n1.agent(), Load::start(Family::BOTH.map(|family| (lab.client(), web.vip(family)))));
    let (refused, _) = DOWNGRADE.spawn(n1);
    assert_eq!(refused.wait().code(), Some(1));
    assert!(refused.log().contains(&format!("have layout {}", UPGRADE.layout)), "{}", refused.log());
    load.finish();
    serving.assert_running();
}

/// The datapath's counters, by their series.
fn counters(node: &Node) -> BTreeMap<String, u64> {
    let metrics = node.agent().metrics();
    let series = metrics.lines().filter(|line| line.starts_with("fairlead_")).filter_map(|line| line.rsplit_once(' '));
    let counters = series.filter(|(name, _)| name.contains("_total"));
    counters.map(|(name, value)| (name.into(), value.parse().expect("a count"))).collect()
}

#[test]
fn every_packet_is_counted_once_across_upgrades_and_a_downgrade() {
    for hook in Hook::BOTH {
        let lab = Lab::builder().nodes(2).hook(hook).without_agents().build();
        let (n1, client, far) = (lab.node(1), lab.client(), lab.node(2).pod("far"));
        let dns = lab.service("dns").udp(53).backends([&far]).apply();
        let empty = lab.service("empty").tcp(80).apply();
        n1.use_binary(Released.binary());
        n1.start_agent(&[]);

        let stream = client.udp(dns.vip(V4));
        // Each round is two exchanges of 100 bytes up and 200 down, one of them on a new flow, and one refusal.
        let round = || {
            for socket in [&stream, &client.udp(dns.vip(V4))] {
                socket.exchange(72, 172);
            }
            assert_eq!(client.dial(empty.vip(V6)).outcome(Tcp), Outcome::Refused);
            thread::sleep(Duration::from_millis(2));
        };
        round();
        let rounds = 1 + thread::scope(|scope| {
            let upgrading = scope.spawn(|| [UPGRADE, PREPARE_DOWNGRADE, DOWNGRADE, UPGRADE].map(|step| step.take(n1)));
            let rounds = client.run(|| (0..).take_while(|_| !upgrading.is_finished()).map(|_| round()).count());
            upgrading.join().expect("the upgrade");
            rounds as u64
        });

        let service = |name, rest| format!("fairlead_service_{name}_total{{service=\"default/dns\"{rest}}}");
        let (request, reply) = (",direction=\"request\"", ",direction=\"reply\"");
        let counted = counters(n1);
        for (series, expected) in [
            (service("packets", request), 2 * rounds),
            (service("packets", reply), 2 * rounds),
            (service("bytes", request), 200 * rounds),
            (service("bytes", reply), 400 * rounds),
            (service("flows", ""), rounds + 1),
            ("fairlead_flows_opened_total".into(), rounds + 1),
            ("fairlead_drops_total{reason=\"no_backend\"}".into(), rounds),
        ] {
            assert_eq!(counted.get(&series), Some(&expected), "{series} after {rounds} rounds in {counted:#?}");
        }
        let by_hook = counted.iter().filter(|(series, _)| series.starts_with("fairlead_packets_total"));
        assert_eq!(by_hook.map(|(_, count)| count).sum::<u64>(), 4 * rounds, "{counted:#?}");
    }
}
