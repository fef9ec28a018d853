//! Updates, cold start and memory on a real API server. The contenders run one after another, each on a fresh node.

use std::{
    fs,
    net::SocketAddr,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::symlink,
    },
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use lb_common::host::Live;
use lb_tests::{Api, Family::V4, Lab, Node, Pod, Process, Protocol::Tcp, tool};
use lb_userspace::dataplane::kernel::Maps;
use serde_json::{Value, json};

use crate::{
    Options,
    cluster::{self, SERVICES, SLICES},
    progress,
    report::{Report, Target, percentile},
};

/// Longer than kube-proxy's least time between syncs, so that no sample waits for that.
const KUBE_PROXY_REST: Duration = Duration::from_millis(1500);
/// Longer than a backend stays in the nftables table once it has left the plan, so that each sample adds one.
const RETIREMENT: Duration = Duration::from_millis(2500);
const GIVE_UP: Duration = Duration::from_secs(900);
/// The Services that traffic is sent to: the first has one backend, which the samples swap.
const PROBED: u32 = 0;
const LARGE: u32 = 40_000;

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

fn create(api: &Api, path: &str, objects: impl Fn(u32) -> Value + Sync, numbers: std::ops::Range<u32>) {
    let next = AtomicU32::new(numbers.start);
    thread::scope(|scope| {
        for _ in 0..8 {
            let mine = std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|number| *number < numbers.end);
            scope.spawn(|| mine.for_each(|number| drop(api.post(path, &objects(number)))));
        }
    });
}

fn put_slice(api: &Api, slice: &Value) {
    let path = format!("{SLICES}/{}", slice["metadata"]["name"].as_str().expect("a name"));
    let (status, reply) = api.send("PUT", &path, "application/json", slice).expect("write a slice");
    assert!(status < 300, "PUT {path}: {reply}");
}

/// Polls until `condition` holds.
fn until(pause: Duration, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < GIVE_UP, "the change never took effect");
        thread::sleep(pause.max(started.elapsed() / 200));
    }
}

/// A node with a client, and two backends for the probed Service.
struct Site<'a> {
    api: &'a Api,
    node: &'a Node,
    client: Pod,
    backends: [Pod; 2],
    turn: usize,
    /// How long the API server took to answer each update's write, in milliseconds.
    writes: Vec<f64>,
}

impl<'a> Site<'a> {
    fn new(lab: &'a Lab, node: usize) -> Self {
        let node = lab.node(node);
        let site = Self {
            api: lab.api(),
            node,
            client: node.pod("client"),
            backends: ["a", "b"].map(|name| node.pod(name)),
            turn: 0,
            writes: Vec::new(),
        };
        // Until a proxy runs, a probe fails at once.
        node.ip_batch("route add unreachable 10.96.0.0/16");
        site.write();
        site
    }

    fn write(&self) {
        let endpoint = cluster::endpoint(self.backends[self.turn].ip(V4), self.node.name());
        put_slice(self.api, &cluster::slice(&cluster::name(PROBED), PROBED, "TCP", vec![endpoint]));
    }

    fn await_traffic(&self, pause: Duration) {
        let dial = self.client.dial(SocketAddr::V4(cluster::cluster_ip(PROBED))).timeout(Duration::from_millis(20));
        let expected = self.backends[self.turn].name();
        self.client.run(|| {
            until(pause, || dial.try_open(Tcp).and_then(|it| it.try_ask()).is_ok_and(|answer| answer.name == expected))
        });
    }

    /// Milliseconds from sending the write to the API server until a new connection reaches the new backend.
    fn update(&mut self) -> f64 {
        self.turn ^= 1;
        let (site, started) = (&*self, Instant::now());
        let (whole, write) = thread::scope(|scope| {
            let write = scope.spawn(move || {
                site.write();
                milliseconds(started)
            });
            site.await_traffic(Duration::from_micros(300));
            (milliseconds(started), write.join().expect("the write"))
        });
        self.writes.push(write);
        whole
    }

    fn updates(&mut self, samples: usize, rest: Duration) -> Vec<f64> {
        let rested = |_| {
            thread::sleep(rest);
            self.update()
        };
        (0..samples).map(rested).collect()
    }

    /// Seconds from starting a proxy until traffic flows. None programs anything before it has listed everything.
    fn cold_start<T>(&self, start: impl FnOnce() -> T) -> (T, f64) {
        let (started, proxy) = (Instant::now(), start());
        self.await_traffic(Duration::from_millis(5));
        (proxy, started.elapsed().as_secs_f64())
    }
}

struct Figures {
    name: String,
    update: Vec<f64>,
    start: Vec<f64>,
    memory: Vec<f64>,
}

fn kube_proxy(mut site: Site, mode: &str, samples: usize) -> Figures {
    // Its iptables mode syncs fastest on the legacy back end.
    let tools = site.node.sandbox().unique_path("legacy");
    fs::create_dir(&tools).expect("make a folder");
    for name in ["iptables", "ip6tables"]
        .into_iter()
        .flat_map(|stem| ["", "-save", "-restore"].map(|end| format!("{stem}{end}")))
    {
        symlink(tool("xtables-legacy-multi"), tools.join(name)).expect("link iptables");
    }
    let mut command = site.node.kube_proxy_command(mode, &[]);
    command.env("PATH", format!("{}:{}", tools.display(), std::env::var("PATH").unwrap_or_default()));
    let (proxy, start): (Process, _) = site.cold_start(|| site.node.spawn("kube-proxy", command));
    let update = site.updates(samples, KUBE_PROXY_REST);
    progress(format!("kube-proxy {mode}: start {start:.1} s, update {:.0} ms", percentile(&update, 0.5)));
    Figures {
        name: format!("kube-proxy {mode}"),
        update,
        start: vec![start],
        memory: vec![cluster::peak_memory(proxy.pid())],
    }
}

/// The p99 of updates while 100 other slices change each second, and that of their writes alone.
fn under_churn(site: &mut Site, services: u32, samples: usize) -> [f64; 2] {
    site.writes.clear();
    let (api, done) = (site.api, &AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(move || {
            let started = Instant::now();
            for change in (0..).take_while(|_| !done.load(Relaxed)) {
                thread::sleep((Duration::from_millis(10) * change).saturating_sub(started.elapsed()));
                let mut slice = cluster::usual_slice(1 + change % (services - 1), "elsewhere");
                slice["endpoints"][0] =
                    cluster::endpoint(cluster::backend(2_000_000 + services * 10 + change), "elsewhere");
                put_slice(api, &slice);
            }
        });
        let updates = site.updates(samples, Duration::from_millis(23));
        done.store(true, Relaxed);
        [&updates, &site.writes].map(|samples| percentile(samples, 0.99))
    })
}

/// The kernel's memory for a node's maps, in MiB.
fn map_memory(node: &Node) -> f64 {
    let maps = Maps::of(&node.pin_dir().join("current"));
    let size = |name: fs::DirEntry| {
        let map = maps.data(&name.file_name().to_string_lossy()).expect("a map");
        cluster::field(&format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd()), "memlock:")
    };
    fs::read_dir(maps.folder()).expect("the pinned maps").flatten().map(size).sum::<f64>() / f64::from(1 << 20)
}

/// Updates while the client goes through netfilter, so that each new backend has to be in the nftables table first.
fn through_netfilter(site: &mut Site, report: &mut Report, label: &str) {
    let node = site.node;
    let (agent, start) = site.cold_start(|| node.spawn_agent(node.agent_command(&["--netfilter=always"])));
    site.writes.clear();
    let updates = site.updates(11, RETIREMENT);
    let lags: Vec<_> = updates.iter().zip(&site.writes).map(|(whole, write)| whole - write).collect();
    let measure = |what| format!("{label} Services × 10 through netfilter, {what}");
    report.add("", measure("slice written to traffic"), "ms", &updates).beside("the API server's answer", &site.writes);
    report.add("", measure("the API server's answer to traffic"), "ms", &lags).target(Target::Under(10.0));
    report.add("", measure("cold start"), "s", &[start]);
    agent.stop();
    assert!(node.cli(&["cleanup"]).status.success(), "cleanup failed");
}

fn compare(options: &Options, report: &mut Report, lab: &Lab, first_node: usize, (services, label): (u32, &str)) {
    let mut site = Site::new(lab, first_node);
    let (node, mut ours) =
        (site.node, Figures { name: String::new(), update: Vec::new(), start: Vec::new(), memory: Vec::new() });
    let (mut churned, mut maps) = ([0.0; 2], 0.0);
    for round in 0..3 {
        let (agent, start) = site.cold_start(|| node.spawn_agent(node.agent_command(&[])));
        ours.start.push(start);
        ours.update.extend(site.updates(15, Duration::from_millis(50)));
        if round == 0 {
            (churned, maps) = (under_churn(&mut site, services, options.pick(100, 500)), map_memory(node));
        }
        ours.memory.push(cluster::peak_memory(agent.pid()));
        agent.stop();
        assert!(node.cli(&["cleanup"]).status.success(), "cleanup failed");
    }
    through_netfilter(&mut site, report, label);
    let modes = options.kube_proxy_modes.iter().zip(first_node + 1..);
    let theirs: Vec<_> = modes.map(|(mode, node)| kube_proxy(Site::new(lab, node), mode, options.pick(3, 5))).collect();

    let limits = if services > 1000 { [Some(0.01), Some(1.0 / 3.0), Some(0.2)] } else { [Some(0.05), None, Some(0.4)] };
    type Samples = fn(&Figures) -> &[f64];
    let measures: [(_, _, Samples); 3] = [
        ("slice written to traffic", "ms", |it| &it.update),
        ("cold start", "s", |it| &it.start),
        ("peak memory", "MiB", |it| &it.memory),
    ];
    for ((measure, unit, of), limit) in measures.into_iter().zip(limits) {
        let row = report.add("control", format!("{label} Services × 10, {measure}"), unit, of(&ours));
        if let Some(best) = theirs.iter().min_by(|a, b| percentile(of(a), 0.5).total_cmp(&percentile(of(b), 0.5))) {
            row.beside(&best.name, of(best));
        }
        limit.into_iter().for_each(|limit| row.target(Target::RatioAtMost(limit)));
    }
    let measure = format!("{label} Services × 10, p99 while 100 slices change a second");
    let row = report.add("", measure, "ms", &churned[..1]);
    row.beside("the API server's answer", &churned[1..]).target(Target::Under(20.0));
    report.add("control", format!("{label} Services × 10, map memory"), "MiB", &[maps]).target(Target::Under(128.0));
}

/// One Service of 5,000 endpoints, each on a Node of its own. A change counts when its set is published.
fn large_service(report: &mut Report, lab: &Lab, node: &Node) {
    const RACK: &str = "example.com/rack";
    progress("creating 5,000 Nodes, and a Service with an endpoint on each");
    let api = lab.api();
    let labels = |n: u32| json!({RACK: format!("rack-{}", n % 10), "kubernetes.io/hostname": format!("node-{n}")});
    create(api, "/api/v1/nodes", |n| json!({"metadata": {"name": format!("node-{n}"), "labels": labels(n)}}), 0..5000);
    lab.label(node, RACK, Some("rack-0"));
    let slice = |number: u32, variant: u32| {
        let endpoint = |n| {
            cluster::endpoint(
                cluster::backend(1_000_000 + n + if n == 0 { variant * 5000 } else { 0 }),
                &format!("node-{n}"),
            )
        };
        cluster::slice(
            &format!("large-{number}"),
            LARGE,
            "UDP",
            (number * 100..(number + 1) * 100).map(endpoint).collect(),
        )
    };
    api.post(SERVICES, &cluster::service(LARGE, "UDP"));
    create(api, SLICES, |number| slice(number, 0), 0..50);
    let mut variant = 0;
    for (measure, flags) in
        [("", vec![]), (", 5,000 Nodes with a topology key", vec![format!("--topology-keys={RACK}")])]
    {
        let agent = node.start_agent(&flags.iter().map(String::as_str).collect::<Vec<_>>());
        let live = Maps::of(&node.pin_dir().join("current")).whole::<Live>("LIVE").expect("the agent's tables");
        let epoch = &live.values()[0].plan_epoch;
        let mut sample = || {
            variant += 1;
            let changed = slice(0, variant);
            thread::sleep(Duration::from_millis(50));
            let (before, started) = (epoch.get(), Instant::now());
            thread::scope(|scope| {
                let write = scope.spawn(|| {
                    put_slice(api, &changed);
                    milliseconds(started)
                });
                until(Duration::from_micros(100), || epoch.get() != before);
                (milliseconds(started), write.join().expect("the write"))
            })
        };
        let (samples, writes): (Vec<_>, Vec<_>) = (0..31).map(|_| sample()).unzip();
        report
            .add("", format!("One Service of 5,000 endpoints{measure}, one change"), "ms", &samples)
            .beside("the API server's answer", &writes)
            .target(Target::Under(10.0));
        agent.stop();
    }
}

pub fn run(options: &Options, report: &mut Report) {
    let sizes = &[(1000, "1,000"), (10_000, "10,000")][..options.pick(1, 2)];
    let each = 1 + options.kube_proxy_modes.len();
    let lab = Lab::builder().default_tables().nodes(each * sizes.len() + 1).api_server().without_agents().build();
    let mut made = 0;
    for (step, &size) in sizes.iter().enumerate() {
        progress(format!("creating {} Services", size.1));
        create(lab.api(), SERVICES, |n| cluster::service(n, "TCP"), made..size.0);
        create(lab.api(), SLICES, |n| cluster::usual_slice(n, "elsewhere"), made..size.0);
        made = size.0;
        compare(options, report, &lab, 1 + step * each, size);
    }
    if !options.quick {
        large_service(report, &lab, lab.nodes().last().expect("a node"));
    }
}
