//! The same random nodes under the real kube-proxy and under Fairlead: the same connections must be served.

mod quirks;

use std::{
    collections::BTreeSet,
    env,
    net::SocketAddr,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use lb_tests::*;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};

use self::quirks::{Quirk, SECOND_ADDRESS, THIRD_ADDRESS};
use super::{Path, Proxy, Site, ip_in_both, names_always};
use crate::traffic::site::kinds;

const REQUESTS_FOR_EACH_NODE: usize = 96;
/// Probes mostly wait, so many run at once.
const THREADS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Caller {
    Outsider,
    Pod,
    Node,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Request {
    from: Caller,
    protocol: Protocol,
    to: SocketAddr,
    service: &'static str,
}

/// Every world has the same addresses and Services.
struct World {
    proxy: Proxy,
    site: Site,
    services: Vec<(&'static str, Service)>,
    _on_host: Server,
}

impl World {
    fn new(proxy: Proxy, flags: &[&str]) -> Self {
        let site = proxy.site();
        let n1 = site.node(1);
        let service = |name, backend: Endpoint| (name, site.web(name).backends([backend]));
        let services = [
            service("far", site.far.endpoint()),
            service("near", site.near.endpoint()),
            service("bridged", site.near_bridged.endpoint()),
            service("on-host", n1.endpoint()),
            ("local", site.web("local").external_local().backends([&site.near])),
        ];
        let services = services.map(|(name, spec)| (name, spec.submit())).into();
        ip_in_both(site.router(), |family| format!("route add {} via {}", THIRD_ADDRESS[family], n1.ip(family)));
        let fairlead_flags = [&["--nodeport-addresses=all"], flags].concat();
        proxy.start_with(&site, &["--nodeport-addresses=0.0.0.0/0,::/0"], &fairlead_flags);
        Self { proxy, _on_host: n1.serve(PORT), services, site }
    }

    fn requests(&self, quirks: &[Quirk]) -> Vec<Request> {
        let extra = [(Quirk::SecondAddress, SECOND_ADDRESS), (Quirk::AnotherDevice, THIRD_ADDRESS)];
        let mut requests = Vec::new();
        for ((family, protocol), (name, service)) in
            kinds().flat_map(|kind| self.services.iter().map(move |it| (kind, it)))
        {
            let present = extra.iter().filter(|(quirk, _)| quirks.contains(quirk));
            let node_ports =
                present.map(|(_, at)| SocketAddr::new(at[family].parse().unwrap(), service.node_port_of(80)));
            for to in self.site.frontends(service, family).into_iter().chain(node_ports) {
                let callers = [Caller::Outsider, Caller::Pod, Caller::Node];
                requests.extend(callers.map(|from| Request { from, protocol, to, service: name }));
            }
        }
        requests
    }

    fn serves(&self, request: &Request, patience: Duration) -> bool {
        let dial = self.site.callers()[request.from as usize].dial(request.to).timeout(patience);
        dial.try_open(request.protocol).and_then(|client| client.try_ask()).is_ok()
    }

    /// Whether kube-proxy serves the request, and whether this world does.
    fn beside(&self, reference: &Self, request: &Request) -> [bool; 2] {
        // A quick look can take slowness for silence, or come before the agent has seen the change.
        let mut served = [false; 2];
        for millis in [400, 1500, 1500, 5000] {
            served = [reference, self].map(|world| world.serves(request, Duration::from_millis(millis)));
            if served[0] == served[1] {
                break;
            }
            thread::sleep(Duration::from_millis(millis / 3));
        }
        served
    }
}

fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let some = || Vec::from_iter(std::iter::from_fn(|| items.get(next.fetch_add(1, Relaxed))).map(&work));
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..THREADS).map(|_| scope.spawn(some)));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

fn setting(name: &str, usual: u64) -> u64 {
    env::var(name).map_or(usual, |value| value.parse().unwrap_or_else(|_| panic!("{name}={value} is not a number")))
}

/// Where `doctor` names `always`, `auto` answers only for outside clients. Pods and the node are then compared under the
/// settings that it advises.
#[test]
fn the_same_connections_are_served_as_under_kube_proxy() {
    let (first, count) = (setting("FAIRLEAD_SEED", 1), setting("FAIRLEAD_RANDOM_NODES", 24));
    let reference = World::new(Proxy::KubeProxy, &[]);
    let auto = World::new(Proxy::Fairlead(Hook::Xdp), &[]);
    let always = World::new(Proxy::Fairlead(Hook::Tc), &["--netfilter=always", "--socket-lb=off"]);
    let worlds = [&reference, &auto, &always];

    let (mut differences, mut seen, mut advised) = (String::new(), BTreeSet::new(), 0);
    for seed in first..first + count {
        let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
        let quirks = Vec::from_iter((0..random.random_range(1..=4)).map(|_| Quirk::random(&mut random)));
        // Otherwise the last node's rules could keep this one's connections in netfilter.
        auto.proxy.wait_for_path(&auto.site, &auto.services[0].1, Path::Direct);
        worlds.iter().for_each(|world| quirks::apply(&world.site, &quirks));

        let needs_always = names_always(&auto.site, "doctor");
        advised += u64::from(needs_always);
        let requests = reference.requests(&quirks);
        let requests = Vec::from_iter(requests.sample(&mut random, REQUESTS_FOR_EACH_NODE));
        let results = in_parallel(&requests, |&request| {
            let is_excused = needs_always && request.from != Caller::Outsider;
            let (world, mode) = if is_excused { (&always, "always") } else { (&auto, "auto") };
            (mode, request, world.beside(&reference, request))
        });

        seen.extend(results.iter().map(|(_, request, [theirs, _])| (request.from as usize, *theirs)));
        let wrong =
            results.iter().filter(|(_, _, [theirs, ours])| theirs != ours).map(|(mode, request, [theirs, _])| {
                format!(
                    "  only {} serves {request:?}\n",
                    if *theirs { format!("kube-proxy, and not `{mode}`,") } else { format!("`{mode}`") }
                )
            });
        let wrong = String::from_iter(wrong);
        if !wrong.is_empty() {
            differences += &format!("seed {seed}: {quirks:?}\n{wrong}");
        }
        worlds.iter().for_each(|world| quirks::remove(&world.site, &quirks));
    }
    show(&format!("random nodes: {count} compared with kube-proxy, and doctor named `always` on {advised}"));
    assert!(differences.is_empty(), "{differences}");
    if count >= 24 {
        assert_eq!(seen.len(), 6, "each caller must be both served and refused: {seen:?}");
        assert!(advised <= count / 2, "doctor named `always` on {advised} of {count} nodes");
    }
}
