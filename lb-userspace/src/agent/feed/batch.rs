//! What the feed hands to the agent.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::Arc,
    time::{Instant, SystemTime},
};

use ipnet::IpNet;

use crate::plan::{Owner, ServicePlan};

/// Everything that changed since the batch before.
#[derive(Clone, Debug)]
pub struct Batch {
    /// To be applied in order: an owner that gives up a frontend comes before the one that takes it, and may come
    /// again later. `None` removes the owner. Empty until `complete`.
    pub changes: Vec<(Owner, Option<Arc<ServicePlan>>)>,
    /// Every kind has been listed once. The first such batch holds the whole plan, and all later ones are complete.
    pub complete: bool,
    /// This node's facts, if they changed. Always set in the first batch.
    pub node: Option<NodeFacts>,
    /// The other Nodes' addresses, sorted, if they changed. Empty while nothing uses DSR.
    pub peer_nodes: Option<Vec<IpAddr>>,
    /// When the changes behind the changed slices were made, leaving out those older than the process.
    pub trigger_times: Vec<SystemTime>,
    /// When the oldest of these changes arrived.
    pub received: Instant,
    /// How many Services changed.
    pub service_changes: u64,
    /// How many EndpointSlices changed.
    pub endpoint_changes: u64,
}

/// What this node's Node object says. The default stands for a Node that does not exist.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeFacts {
    pub exists: bool,
    /// Internal addresses, then external ones. The first of each family is the primary.
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    pub labels: BTreeMap<String, String>,
    /// It is being deleted or the cluster autoscaler is removing it, so `/healthz` answers 503.
    pub leaving: bool,
}
