//! What the announcer follows on the API server: pools, Nodes and the membership key. At most three watches, however
//! many addresses there are.

use std::{collections::BTreeMap, future::pending, net::IpAddr, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::ByteString;
use kube::Client;
use serde::{Deserialize, de::DeserializeOwned};
use tracing::warn;

use crate::{
    config::Settings,
    kube::{Health, Mirror, Resource, connect},
    model::parse_ip,
    pools::{API_PATH, Announce, Labels, MEMBERSHIP_SECRET, PoolSpec, Pools},
};

const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
const SHORTEST_KEY: usize = 16;

/// A complete view. It stays as it is while the API server is away.
#[derive(Clone, Default)]
pub struct Cluster {
    pub pools: Pools,
    pub nodes: BTreeMap<Arc<str>, Arc<Node>>,
    pub key: Option<Vec<u8>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "NodeObject")]
pub struct Node {
    pub labels: Labels,
    /// Where it takes membership messages.
    pub address: Option<IpAddr>,
    /// Cordoned, or about to be deleted.
    pub draining: bool,
}

impl Node {
    pub fn excluded(&self) -> bool {
        self.labels.contains_key(EXCLUDE_LABEL)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    labels: Labels,
    creation_timestamp: Timestamp,
    deletion_timestamp: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeObject {
    metadata: Metadata,
    spec: NodeSpec,
    status: NodeStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Deserialize)]
struct Taint {
    key: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    addresses: Vec<NodeAddress>,
}

#[derive(Deserialize)]
struct NodeAddress {
    r#type: String,
    address: String,
}

impl From<NodeObject> for Node {
    fn from(NodeObject { metadata, spec, status }: NodeObject) -> Self {
        let first = |kind| status.addresses.iter().filter(|a| a.r#type == kind).find_map(|a| parse_ip(&a.address));
        Self {
            address: first("InternalIP").or_else(|| first("ExternalIP")),
            draining: spec.unschedulable
                || metadata.deletion_timestamp.is_some()
                || spec.taints.iter().any(|taint| taint.key == AUTOSCALER_TAINT),
            labels: metadata.labels,
        }
    }
}

#[derive(Deserialize)]
struct PoolObject {
    metadata: Metadata,
    spec: PoolSpec,
}

#[derive(Deserialize)]
struct Secret {
    #[serde(default)]
    data: BTreeMap<String, ByteString>,
}

struct Api {
    client: Client,
    settings: Arc<Settings>,
    health: Health,
}

impl Api {
    fn mirror<T: DeserializeOwned + Send + 'static>(&self, resource: Resource) -> Mirror<T> {
        Mirror::start(&self.client, resource, self.settings.watch_timeout, &self.health)
    }

    fn nodes(&self) -> Mirror<Arc<Node>> {
        self.mirror(Resource::new("/api/v1/nodes"))
    }

    fn secret(&self) -> Mirror<Secret> {
        let secrets = Resource::new(format!("/api/v1/namespaces/{}/secrets", self.client.default_namespace()));
        self.mirror(secrets.fields(format!("metadata.name={MEMBERSHIP_SECRET}")).optional())
    }
}

/// Keeps a watch open only while it is wanted. Returns false until such a watch has listed.
fn keep<T>(mirror: &mut Option<Mirror<T>>, wanted: bool, start: impl FnOnce() -> Mirror<T>) -> bool {
    mirror.take_if(|_| !wanted);
    !wanted || mirror.get_or_insert_with(start).listed
}

async fn changed<T: DeserializeOwned + Send + 'static>(mirror: &mut Option<Mirror<T>>) {
    match mirror {
        Some(mirror) => drop(mirror.changed().await),
        None => pending().await,
    }
}

/// Calls `publish` with each new view, without end.
pub async fn follow(settings: Arc<Settings>, health: Health, publish: impl Fn(Cluster)) {
    let client = loop {
        match connect(settings.kubeconfig.as_deref(), settings.api_server.as_deref()).await {
            Ok(client) => break client,
            Err(error) => warn!("cannot read the AddressPools, and will try again: {error:#}"),
        }
        tokio::time::sleep(Duration::from_secs(5)).await;
    };
    let api = Api { client, settings, health };
    let mut pools = api.mirror::<PoolObject>(Resource::new(API_PATH));
    let (mut nodes, mut secret) = (None, None);
    let mut published = None;
    let mut key = None;
    loop {
        tokio::select! {
            _ = pools.changed() => {}
            () = changed(&mut nodes) => {}
            () = changed(&mut secret) => {}
        }
        if !pools.listed {
            continue;
        }
        let uses = |how| pools.objects.values().any(|pool| pool.spec.announce == how);
        let (l2, bgp) = (uses(Announce::L2), uses(Announce::Bgp));
        if !(keep(&mut nodes, l2 || bgp, || api.nodes()) & keep(&mut secret, l2, || api.secret())) {
            continue;
        }
        // Deleting the Secret is how the key is changed, so the old one serves until the new one comes.
        let found = secret.iter().flat_map(|secret| secret.objects.values()).find_map(|secret| secret.data.get("key"));
        key = found.map(|key| key.0.clone()).filter(|key| key.len() >= SHORTEST_KEY).or(key);
        let specs = pools.objects.iter();
        let specs: Vec<_> = specs
            .map(|(key, pool)| (pool.metadata.creation_timestamp, key.name.to_string(), pool.spec.clone()))
            .collect();
        let nodes: BTreeMap<_, _> =
            nodes.iter().flat_map(|nodes| &nodes.objects).map(|(key, node)| (key.name.clone(), node.clone())).collect();
        // Most changes are Nodes' heartbeats and pools' counts.
        let view = (specs, nodes, key.clone());
        if published.as_ref() != Some(&view) {
            let (specs, nodes, key) = published.insert(view).clone();
            publish(Cluster { pools: Pools::resolve(specs), nodes, key });
        }
    }
}
