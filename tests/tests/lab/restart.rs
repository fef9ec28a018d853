//! Restarts, upgrades and reloads under traffic, none of which may lose a packet.

use std::{
    fs::{self, File},
    net::SocketAddr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use lb_tests::{Family::*, Protocol::*, *};

/// Two nodes, with a Service whose pod is on `n1` and one whose pod is on `n2`.
pub struct Cluster {
    pub lab: Lab,
    pub near: Pod,
    pub local: Service,
    pub remote: Service,
}

impl Cluster {
    /// Only `n1` gets an agent, started with `args`.
    pub fn new(options: Options, args: &[&str]) -> Self {
        let lab = options.nodes(2).without_agents().build();
        let (near, far) = (lab.node(1).pod("near"), lab.node(2).pod("far"));
        let local = lab.service("local").tcp(80).udp(80).backends([&near]).apply();
        let remote = lab.service("remote").tcp(80).udp(80).backends([&far]).apply();
        lab.node(1).start_agent(args);
        Self { lab, near, local, remote }
    }

    pub fn n1(&self) -> &Node {
        self.lab.node(1)
    }

    /// Traffic over each of `n1`'s paths, in both families.
    pub fn load(&self) -> Load {
        let paths = |family| -> [(&Host, SocketAddr); 5] {
            [
                (self.lab.client(), self.local.vip(family)),
                (self.lab.client(), self.remote.node_port(self.n1(), family)),
                (&self.near, self.remote.cluster_ip(family)),
                (&self.near, self.local.cluster_ip(family)),
                (self.n1(), self.remote.cluster_ip(family)),
            ]
        };
        Load::start(Family::BOTH.into_iter().flat_map(paths))
    }

    #[track_caller]
    pub fn assert_tidy(&self) {
        self.n1().assert_one_program_per_hook(&["eth0", &self.near.device()]);
    }

    fn generations(&self) -> Vec<String> {
        names_in(&self.n1().pin_dir().join("generations"))
    }

    fn spawn_agent(&self, args: &[&str]) -> Agent {
        self.n1().spawn_agent(self.n1().agent_command(args))
    }
}

#[test]
fn traffic_outlives_a_killed_and_a_stopped_agent() {
    for hook in Hook::BOTH {
        let cluster = Cluster::new(Lab::builder().hook(hook), &[]);
        let (n1, load) = (cluster.n1(), cluster.load());
        n1.agent().kill();
        load.advance();
        let orphan = n1.pod("orphan");

        n1.start_agent(&[]);
        load.advance();
        assert_eq!(orphan.ask(Tcp, cluster.remote.cluster_ip(V6)).name, "far");
        assert!(n1.agent().stop().success());
        load.finish();
        cluster.assert_tidy();
        assert_eq!(cluster.generations(), ["2"]);
        assert_eq!(n1.programs_on("eth0").xdp.is_some(), hook == Hook::Xdp);
    }
}

#[test]
fn a_kill_during_attach_leaves_one_program_on_each_hook() {
    let cluster = Cluster::new(Lab::builder().hook(Hook::Xdp), &[]);
    let (n1, load) = (cluster.n1(), cluster.load());
    let links = || names_in(&n1.pin_dir().join("links")).len();
    let elsewhere = cluster.lab.router().namespace_path();
    let mut devices = vec!["eth0".to_owned(), cluster.near.device()];
    let kill_when = |moment: &dyn Fn() -> bool| {
        let (agent, start) = (cluster.spawn_agent(&[]), Instant::now());
        while !moment() {
            assert!(start.elapsed() < PATIENCE, "the moment never came");
            thread::sleep(Duration::from_micros(200));
        }
        agent.kill();
        load.advance();
    };

    n1.agent().kill();
    let generation = |number: u32| n1.pin_dir().join(format!("generations/{number}"));
    kill_when(&|| generation(2).exists());
    kill_when(&|| generation(3).join("programs").exists());
    // New veths take a while each, so the kill falls among them, with the older devices already moved.
    for round in 0..2 {
        let (before, new) = (links(), (0..16).map(|n| format!("pod{round}x{n}")).collect::<Vec<_>>());
        let add = |name| format!("link add {name} type veth peer name {name} netns {}\n", elsewhere.display());
        n1.ip_batch(&new.iter().map(add).collect::<String>());
        devices.extend(new);
        kill_when(&|| links() > before);
    }

    n1.start_agent(&[]);
    load.finish();
    n1.assert_one_program_per_hook(&devices.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(cluster.generations().len(), 1);
}

#[test]
fn an_agent_that_cannot_see_the_pins_refuses_to_start() {
    let cluster = Cluster::new(Lab::builder().hook(Hook::Xdp), &[]);
    let (n1, load) = (cluster.n1(), cluster.load());
    n1.agent().kill();

    let elsewhere = format!("--pin-dir={}", n1.sandbox().bpffs().join("elsewhere").display());
    let blind = cluster.spawn_agent(&[&elsewhere]);
    assert!(!blind.wait().success());
    let log = blind.log();
    assert!(log.contains("lo already has a Fairlead program") && log.contains("pass the --pin-dir"), "{log}");

    let n2 = cluster.lab.node(2);
    let intruder = n2.spawn_agent(n2.agent_command(&[&format!("--pin-dir={}", n1.pin_dir().display())]));
    assert!(!intruder.wait().success());
    assert!(intruder.log().contains("datapath of another network namespace"), "{}", intruder.log());
    load.finish();
    cluster.assert_tidy();
}

#[test]
fn a_newer_agent_takes_over_while_the_health_ports_answer() {
    let cluster = Cluster::new(Lab::builder().hook(Hook::Xdp), &[]);
    let n1 = cluster.n1();
    let checked = cluster.lab.service("checked").tcp(80).external_local().backends([&cluster.near]).apply();
    let (load, done) = (cluster.load(), Arc::new(AtomicBool::new(false)));
    let prober = {
        let (client, done) = (cluster.lab.client().clone(), done.clone());
        let ports = [(SocketAddr::new(n1.ip(V4), HEALTH.port()), "/healthz"), (checked.health_port(n1, V6), "/")];
        thread::spawn(move || {
            while !done.load(SeqCst) {
                ports.iter().for_each(|&(port, path)| assert_eq!(client.get(port, path).status, 200, "{port}"));
                thread::sleep(Duration::from_millis(2));
            }
        })
    };

    let first = n1.agent();
    let second = cluster.spawn_agent(&["--linger"]);
    assert!(first.wait().success());
    load.advance();
    let third = cluster.spawn_agent(&[]);
    second.wait_for_log("idling until stopped");
    load.advance();
    second.assert_running();
    assert!(second.stop().success());
    load.finish();
    done.store(true, SeqCst);
    prober.join().expect("the health ports answer throughout");

    third.assert_running();
    cluster.assert_tidy();
    cluster.remote.set_backends([&cluster.near]);
    assert_eq!(n1.pod("later").ask(Udp, cluster.remote.cluster_ip(V4)).name, "near");
    wait_until("the old generations to go", || cluster.generations() == ["3"]);
}

#[test]
fn an_agent_carries_on_when_its_successor_dies_halfway() {
    let cluster = Cluster::new(Lab::builder(), &[]);
    let (n1, load) = (cluster.n1(), cluster.load());
    let successor = File::open(n1.pin_dir().join("locks/successor")).unwrap();
    successor.lock().unwrap();
    n1.agent().wait_for_log("gets the hooks");
    successor.unlock().unwrap();

    wait_until("the agent to serve again", || n1.status()["generation"] == 2);
    assert_eq!(n1.pod("later").ask(Tcp, cluster.remote.cluster_ip(V4)).name, "far");
    load.finish();
    cluster.assert_tidy();
}

#[test]
fn changed_settings_take_effect_and_flows_cross_a_resize() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("config.yaml");
    let write = |fields: &str| {
        let draft = file.with_extension("new");
        fs::write(&draft, format!("apiVersion: config.fairlead.dev/v1alpha1\nkind: SharedConfiguration\n{fields}\n"))
            .unwrap();
        fs::rename(draft, &file).unwrap();
    };
    write("tables: {flows: 20000}");
    let config = format!("--config={}", file.display());
    let cluster = Cluster::new(Lab::builder().hook(Hook::Xdp), &[&config]);
    let (n1, client, load) = (cluster.n1(), cluster.lab.client(), cluster.load());
    let idle: Vec<_> = (0..200).map(|_| client.tcp(cluster.remote.vip(V4))).map(|c| (c.ask(), c)).collect();

    for (generation, flows) in [(2, 80_000), (3, 30_000)] {
        write(&format!("tables: {{flows: {flows}, services: {}}}", 100 * generation));
        wait_until("a fresh generation", || n1.status()["generation"] == generation);
        load.advance();
    }
    write("tables: {flows: 30000, services: 300}\nsnatPorts: [20000-20999]");
    wait_until("the new SNAT ports", || n1.status()["snatPorts"][0] == "20000-20999");
    assert!((20000..21000).contains(&client.ask(Tcp, cluster.remote.vip(V6)).peer.port()));
    assert_eq!(n1.status()["generation"], 3, "that setting needs no load");

    // An upgrade and a downgrade to other sizes, the second with the agent killed.
    let old = n1.agent();
    cluster.spawn_agent(&["--max-flows=50000", "--max-endpoints=4096"]);
    assert!(old.wait().success());
    load.advance();
    n1.restart_agent(&["--max-flows=20000"]);
    load.finish();
    idle.iter().for_each(|(answer, connection)| assert_eq!(connection.ask(), *answer));
    cluster.assert_tidy();
}

/// Rewrites a layout note, as another version would have left it, and returns what it said.
fn relabel(note: PathBuf, layout: impl AsRef<Path>) -> PathBuf {
    let was = fs::read_link(&note).unwrap();
    fs::remove_file(&note).unwrap();
    symlink(layout, note).unwrap();
    was
}

#[test]
fn other_plan_layouts_are_replaced_and_an_unreadable_state_is_refused() {
    let cluster = Cluster::new(Lab::builder().hook(Hook::Xdp), &[]);
    let (n1, load) = (cluster.n1(), cluster.load());
    // An upgrade, then a downgrade.
    for layout in ["0", "999"] {
        let old = n1.agent();
        relabel(n1.generation().unwrap().join("layout"), layout);
        cluster.spawn_agent(&[]);
        assert!(old.wait().success());
        load.advance();
    }

    let (serving, before) = (n1.agent(), n1.programs_on("eth0"));
    let ours = relabel(n1.pin_dir().join("state/layout"), "999");
    let refused = cluster.spawn_agent(&[]);
    assert_eq!(refused.wait().code(), Some(1));
    let log = refused.log();
    assert!(log.contains("layout 999") && log.contains("fairlead cleanup"), "{log}");
    load.finish();
    assert_eq!(n1.programs_on("eth0"), before);
    assert!(serving.is_running() && serving.is_ready());
    relabel(n1.pin_dir().join("state/layout"), ours);
    wait_until("the refused agent's folder to go", || cluster.generations() == ["3"]);
}
