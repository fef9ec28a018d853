//! Services of any size, whose backends are only addresses.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

/// The API server's limits on one slice.
const PORTS_IN_A_SLICE: usize = 100;
const ENDPOINTS_IN_A_SLICE: usize = 1000;

/// An IPv4 Service. Each `number`, below 20,000, has addresses of its own, clear of the lab's.
#[derive(Clone, Copy)]
pub struct Bulk {
    pub number: u32,
    pub ports: u32,
    pub external_ips: u32,
    pub endpoints: u32,
    /// `nat` or `dsr`.
    pub forwarding: &'static str,
    /// How many of its pods have been replaced.
    pub replaced: u32,
}

impl Bulk {
    pub const SMALL: Self = Self { number: 0, ports: 1, external_ips: 0, endpoints: 1, forwarding: "nat", replaced: 0 };

    fn name(self) -> String {
        format!("bulk-{}", self.number)
    }

    fn ports(self) -> Vec<Value> {
        (1..=self.ports).map(|port| json!({"name": format!("p{port}"), "port": port})).collect()
    }

    /// So many of its own addresses in the /4 at `base`.
    fn addresses(self, base: u32, count: u32) -> impl Iterator<Item = Ipv4Addr> {
        (0..count).map(move |n| Ipv4Addr::from_bits(base + (self.number << 13) + n))
    }

    pub fn service(self) -> Value {
        let annotations = json!({"fairlead.dev/forwarding": self.forwarding});
        json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": self.name(), "namespace": "default", "annotations": annotations},
            "spec": {
                "clusterIP": Ipv4Addr::from_bits(0x0a60_1000 + self.number),
                "externalIPs": Vec::from_iter(self.addresses(0x2000_0000, self.external_ips)),
                "ports": self.ports(),
            },
        })
    }

    /// Every endpoint is on `node`.
    pub fn slices(self, node: &str) -> Vec<Value> {
        let endpoint = |address| json!({"addresses": [address], "nodeName": node});
        let endpoints = Vec::from_iter(self.addresses(0x3000_0000 + self.replaced, self.endpoints).map(endpoint));
        let (ports, labels) = (self.ports(), json!({"kubernetes.io/service-name": self.name()}));
        let with_ports = |ports| endpoints.chunks(ENDPOINTS_IN_A_SLICE).map(move |endpoints| (ports, endpoints));
        let slice = |(n, (ports, endpoints))| {
            json!({
                "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
                "metadata": {"name": format!("{}-{n}", self.name()), "namespace": "default", "labels": labels},
                "ports": ports, "endpoints": endpoints,
            })
        };
        ports.chunks(PORTS_IN_A_SLICE).flat_map(with_ports).enumerate().map(slice).collect()
    }

    /// The slices, then the Service.
    pub fn objects(self, node: &str) -> Vec<Value> {
        [self.slices(node), vec![self.service()]].concat()
    }
}
