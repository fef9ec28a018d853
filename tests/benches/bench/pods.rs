//! From a pod to a ClusterIP and on to a pod of the same node. One thread plays both, so no wake-up is timed.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    time::{Duration, Instant},
};

use lb_tests::{Family::V4, Host, Lab, Offload};
use socket2::SockRef;

use crate::{
    Options, cpus, interleave, pin_to, progress,
    report::{Report, Target},
};

const PORT: u16 = 9000;
const CONNECTIONS: u32 = 500;
const CHUNK: usize = 60_000;
const CHUNKS: u32 = 1000;

struct Route<'a> {
    client: &'a Host,
    to: SocketAddr,
    listener: &'a TcpListener,
}

impl Route<'_> {
    fn connect(&self) -> [TcpStream; 2] {
        let client = TcpStream::connect(self.to).expect("connect");
        // A reset leaves no TIME_WAIT, which would use up the ports.
        SockRef::from(&client)
            .set_linger(Some(Duration::ZERO))
            .and_then(|()| client.set_nodelay(true))
            .expect("set options");
        [client, self.listener.accept().expect("accept").0]
    }

    /// Thousands a second, each with one byte both ways.
    fn connections(&self) -> f64 {
        self.client.run(|| {
            pin_to(cpus()[0]);
            let started = Instant::now();
            for _ in 0..CONNECTIONS {
                let [client, server] = self.connect();
                for (mut from, mut to) in [(&client, &server), (&server, &client)] {
                    from.write_all(&[0]).and_then(|()| to.read_exact(&mut [0])).expect("exchange a byte");
                }
            }
            f64::from(CONNECTIONS) / started.elapsed().as_secs_f64() / 1e3
        })
    }

    /// Gigabits a second.
    fn throughput(&self) -> f64 {
        self.client.run(|| {
            pin_to(cpus()[0]);
            let ([mut client, mut server], mut chunk) = (self.connect(), vec![0; CHUNK]);
            let mut send = |chunks| {
                for _ in 0..chunks {
                    client.write_all(&chunk).and_then(|()| server.read_exact(&mut chunk)).expect("send a chunk");
                }
            };
            send(CHUNKS / 10);
            let started = Instant::now();
            send(CHUNKS);
            f64::from(CHUNKS) * CHUNK as f64 * 8.0 / started.elapsed().as_secs_f64() / 1e9
        })
    }
}

pub fn run(options: &Options, report: &mut Report) {
    progress("raising a lab for pods");
    let lab = options.lab(Lab::builder().offload(Offload::On));
    for pair in lab.nodes().chunks(3) {
        pair[0].start_agent(&[]);
        pair[1].start_agent(&["--socket-lb=all"]);
    }
    lab.node(3).start_kube_proxy("nftables", &[]);
    let pairs: Vec<_> = (lab.nodes().iter())
        .map(|node| {
            let (client, server) = (node.pod("client"), node.pod("server"));
            let listener = server.run(|| TcpListener::bind((server.ip(V4), PORT))).expect("listen");
            let service =
                lab.service(node.name()).tcp(80).cluster_ip_only().backends([server.endpoint().port(PORT)]).apply();
            (client, service.cluster_ip(V4), listener)
        })
        .collect();
    let mut routes: Vec<_> = pairs.iter().map(|(client, to, listener)| Route { client, to: *to, listener }).collect();
    routes.push(Route { to: pairs[1].2.local_addr().expect("an address"), ..routes[1] });

    type Measure = fn(&Route) -> f64;
    let measures: [(_, _, Measure); 2] =
        [("connections", "k/s", |route| route.connections()), ("throughput", "Gbit/s", |route| route.throughput())];
    for (name, unit, measure) in measures {
        let mut rates = interleave(options.pick(15, 81), routes.len(), |route| measure(&routes[route]));
        let direct = rates.pop().expect("the direct route");
        let row = report.add("traffic", format!("Pod to ClusterIP, {name}"), unit, &rates[0]);
        row.beside("kube-proxy nftables", &rates[2]).target(Target::RatioAtLeast(1.0));
        rates.get(3).inspect(|theirs| report.add_against(theirs));
        let row = report.add("traffic", format!("Pod to ClusterIP with socketLB all, {name}"), unit, &rates[1]);
        row.beside("direct to the pod", &direct).target(Target::RatioAtLeast(0.97));
        rates.get(4).inspect(|theirs| report.add_against(theirs));
    }
}
