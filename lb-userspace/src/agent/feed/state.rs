//! The planner, with the tally of what has changed since the last batch.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Instant, SystemTime},
};

use super::{Batch, NodeFacts};
use crate::{
    config::Settings,
    model::Key,
    plan::{Kind, Node, Object, Planner},
    source::Sink,
};

pub(super) struct State {
    pub planner: Planner,
    started: SystemTime,
    tally: Tally,
    /// What the agent was last told. `None` before the first batch.
    told_node: Option<Option<Arc<Node>>>,
    told_peers: Vec<IpAddr>,
    complete: bool,
}

#[derive(Default)]
struct Tally {
    received: Option<Instant>,
    services: u64,
    slices: u64,
    trigger_times: Vec<SystemTime>,
}

impl State {
    pub fn new(settings: Arc<Settings>) -> Self {
        let (tally, told_node, told_peers, complete) = Default::default();
        Self { planner: Planner::new(settings), started: SystemTime::now(), tally, told_node, told_peers, complete }
    }

    fn count(&mut self, kind: Option<Kind>) {
        if self.planner.is_dirty() {
            self.tally.received.get_or_insert_with(Instant::now);
        }
        self.tally.services += u64::from(kind == Some(Kind::Service));
        self.tally.slices += u64::from(kind == Some(Kind::EndpointSlice));
    }

    /// Whether a batch is due, given whether every kind has been listed.
    pub fn has_news(&self, listed: bool) -> bool {
        let node_changed = self.told_node.as_ref().and_then(Option::as_ref) != self.planner.own_node();
        node_changed || if self.complete { self.planner.is_dirty() } else { listed }
    }

    pub fn batch(&mut self, listed: bool) -> Batch {
        self.complete |= listed;
        let node = self.planner.own_node().cloned();
        let node_changed = self.told_node.replace(node.clone()).as_ref() != Some(&node);
        let (tally, changes, peers) = match self.complete {
            true => (std::mem::take(&mut self.tally), self.planner.plan(), self.planner.changed_peers()),
            false => Default::default(),
        };
        let peer_nodes = peers.filter(|peers| *peers != self.told_peers);
        if let Some(peers) = &peer_nodes {
            self.told_peers.clone_from(peers);
        }
        Batch {
            changes,
            complete: self.complete,
            node: node_changed.then(|| node.as_deref().map(facts).unwrap_or_default()),
            peer_nodes,
            trigger_times: tally.trigger_times,
            received: tally.received.unwrap_or_else(Instant::now),
            service_changes: tally.services,
            endpoint_changes: tally.slices,
        }
    }
}

impl Sink for State {
    fn put(&mut self, key: &Key, object: Object) {
        let (kind, trigger_time) = match &object {
            Object::Service(_) => (Some(Kind::Service), None),
            Object::EndpointSlice(slice) => (Some(Kind::EndpointSlice), slice.trigger_time),
            _ => (None, None),
        };
        if self.planner.put(key, object) {
            self.count(kind);
            self.tally.trigger_times.extend(trigger_time.filter(|&time| time >= self.started));
        }
    }

    fn remove(&mut self, kind: Kind, key: &Key) {
        if self.planner.remove(kind, key) {
            self.count(Some(kind));
        }
    }

    fn planner(&self) -> &Planner {
        &self.planner
    }
}

fn facts(node: &Node) -> NodeFacts {
    NodeFacts {
        exists: true,
        addresses: node.addresses.to_vec(),
        pod_cidrs: node.pod_cidrs.to_vec(),
        labels: node.labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect(),
        leaving: node.leaving,
    }
}
