//! A real agent's XDP program as something to time, with flows opened through it.
//!
//! Its flows and counters are read as an operator reads them, so it can be of any version.

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    path::PathBuf,
};

use aya::programs::ProgramInfo;
use lb_common::{
    flow::{ACK, SYN},
    replay::Line,
};
use lb_tests::{Family::V4, Host, Lab, METRICS, Node};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use serde::Deserialize;
use serde_json::json;

use crate::{
    cluster,
    replay::{self, Lines, Replay, Run, Target, XDP_TX},
};

/// Each Service has a twin, this much further on, that uses DSR.
pub const DSR: u32 = 20_000;

/// `count` clients, from number `first`, spread over `services` Services from number `service`.
pub fn requests(first: u32, count: u32, service: u32, services: u32) -> Vec<Line> {
    let client = |n: u32| {
        SocketAddrV4::new(Ipv4Addr::from_bits(0x2000_0000 + n), 1024 + (n.wrapping_mul(40_503) % 64_000) as u16)
    };
    (first..first + count).map(|n| replay::line_between(client(n), cluster::vip(service + n % services))).collect()
}

/// Packets do not come in the order that their flows opened in, which a CPU could prefetch.
pub fn shuffled(mut lines: Vec<Line>) -> Vec<Line> {
    lines.shuffle(&mut StdRng::seed_from_u64(1));
    lines
}

pub struct Subject {
    pub node: Host,
    pub target: Target,
    pub services: u32,
    pin_dir: PathBuf,
}

/// What `fairlead flows` prints.
#[derive(Deserialize)]
struct Flows {
    flows: Vec<Flow>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Flow {
    client: SocketAddrV4,
    frontend: SocketAddrV4,
    backend: SocketAddrV4,
    seen_as: SocketAddrV4,
    /// Only under DSR.
    node: Option<Ipv4Addr>,
}

impl Subject {
    /// Starts an agent on `node`, with Services whose backends are all behind `peer`.
    pub fn start(lab: &Lab, node: &Node, peer: &Node, replay: &mut Replay, services: u32, flags: &[&str]) -> Self {
        let balanced = |number: u32| {
            let mut service = cluster::service(number, "TCP");
            service["metadata"]["annotations"] =
                json!({"fairlead.dev/forwarding": if number < DSR { "nat" } else { "dsr" }});
            service["spec"]["type"] = "LoadBalancer".into();
            service["status"] = json!({"loadBalancer": {"ingress": [{"ip": cluster::vip(number).ip()}]}});
            [service, cluster::usual_slice(number, peer.name())]
        };
        let objects =
            (0..services).chain(DSR..DSR + 10).flat_map(balanced).chain([node, peer].map(|it| lab.node_object(it)));
        let folder = lab.sandbox().unique_path("manifests");
        cluster::write_files(&folder, objects);
        let neighbour = |host: &Host, device| {
            let mac = host.mac(device).map(|byte| format!("{byte:02x}")).join(":");
            format!("neighbour replace {} lladdr {mac} dev eth0 nud permanent\n", host.ip(V4))
        };
        let route = format!("route add {} via {}\n", cluster::BACKEND_CIDR, peer.ip(V4));
        node.ip_batch(&(route + &neighbour(peer, "eth0") + &neighbour(lab.router(), "lan")));
        node.start_agent(&[&[&*format!("--manifests={}", folder.display())], flags].concat());

        let generation = node.pin_dir().join("current");
        let program =
            ProgramInfo::from_pin(generation.join("programs/xdp")).and_then(|info| info.fd()).expect("the XDP program");
        let target = replay.target(&program, true, node.ifindex("eth0"), node.mac("eth0"));
        Self { node: Host::clone(node), target, services, pin_dir: node.pin_dir() }
    }

    /// The packets that XDP has forwarded, and the flows that have opened.
    pub fn counts(&self) -> [u64; 2] {
        let metrics = self.node.get(METRICS, "/metrics").body;
        ["fairlead_packets_total{hook=\"xdp\"} ", "fairlead_flows_opened_total "]
            .map(|series| metrics.lines().find_map(|line| line.strip_prefix(series)?.parse().ok()).expect(series))
    }

    fn send_each(&self, replay: &Replay, lines: Lines, flags: u8) {
        self.node.run(|| {
            crate::pin_to(crate::cpus()[0]);
            // Twice, since a packet in a few million is left to TC, and test runs have none.
            replay.send(&mut Run::new(self.target, lines, flags, XDP_TX), 2 * lines.count);
        });
    }

    /// Takes the flows through their handshakes, and returns their requests and their replies, shuffled.
    pub fn establish(&self, replay: &mut Replay, requests: Vec<Line>) -> [Lines; 2] {
        let clients = u32::from_be(requests[0].words[0])..=u32::from_be(requests[requests.len() - 1].words[0]);
        let in_order = replay.lines(&requests);
        self.send_each(replay, in_order, SYN);
        let listed = self.node.fairlead().args(["flows", "-o=json", "--pin-dir"]).arg(&self.pin_dir).output();
        let listed: Flows = serde_json::from_slice(&listed.expect("run fairlead").stdout).expect("the flows as JSON");
        let mut ours = listed.flows;
        ours.retain(|flow| clients.contains(&flow.client.ip().to_bits()));
        assert!(ours.len() * 1000 >= requests.len() * 999, "only {} of {} flows opened", ours.len(), requests.len());
        let requests =
            replay.lines(&shuffled(ours.iter().map(|flow| replay::line_between(flow.client, flow.frontend)).collect()));
        let mut replies = requests;
        if ours[0].node.is_none() {
            replies = replay
                .lines(&shuffled(ours.iter().map(|flow| replay::line_between(flow.backend, flow.seen_as)).collect()));
            self.send_each(replay, replies, SYN | ACK);
        }
        self.send_each(replay, requests, ACK);
        [requests, replies]
    }
}
