//! Whether the agent is healthy, in kube-proxy's words.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use serde_json::json;

use crate::plan::{HealthCheck, Owner};

/// The loop stands still while programs load, which a short sync period must not count as a hang.
const LEAST_SILENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Health {
    pub ready: bool,
    pub node_leaving: bool,
    /// Why the node refuses new connections, if it does. A restart would not help.
    pub problem: Option<String>,
    /// How long a change may wait.
    pub patience: Duration,
    waiting_since: Option<Instant>,
    last_beat: Option<Instant>,
    last_synced: Timestamp,
}

impl Health {
    pub fn queued(&mut self) {
        self.waiting_since.get_or_insert_with(Instant::now);
    }

    /// Returns how long the changes waited.
    pub fn synced(&mut self) -> Duration {
        self.last_synced = Timestamp::now();
        self.waiting_since.take().map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn beat(&mut self) {
        self.last_beat = Some(Instant::now());
    }

    /// Nothing more is expected of a replaced agent.
    pub fn rest(&mut self) {
        (self.waiting_since, self.last_beat) = (None, None);
    }

    /// True during start-up and while cut off from the API server, as a restart would help with neither.
    pub fn healthy(&self) -> bool {
        let within = |since: Option<Instant>, limit| since.is_none_or(|since| since.elapsed() < limit);
        !self.ready
            || within(self.waiting_since, self.patience) && within(self.last_beat, self.patience.max(LEAST_SILENCE))
    }

    /// The verdict and body of `/healthz`, which minds the Node, or of `/livez`.
    pub fn report(&self, mind_node: bool) -> (bool, String) {
        let problem = self.problem.as_ref().filter(|_| mind_node);
        let (healthy, now) = (self.healthy() && problem.is_none(), Timestamp::now());
        let ok = healthy && !(mind_node && self.node_leaving);
        let family = json!({"lastUpdated": self.last_synced, "healthy": healthy});
        let mut body = json!({
            "lastUpdated": if ok { now } else { self.last_synced },
            "currentTime": now,
            "healthy": healthy,
            "status": {"IPv4": family, "IPv6": family},
        });
        if mind_node {
            body["nodeEligible"] = json!(!self.node_leaving);
        }
        if let Some(problem) = problem {
            body["problem"] = json!(problem);
        }
        (ok, body.to_string())
    }
}

/// A Service's ready local endpoints in the family of `address`, if it has that family.
pub(super) fn local_endpoints(check: &HealthCheck, address: IpAddr) -> Option<u32> {
    if address.is_ipv4() { check.local_v4 } else { check.local_v6 }
}

/// The body of a `healthCheckNodePort`, laid out as kube-proxy's is.
pub(super) fn service_report(owner: &Owner, endpoints: u32, healthy: bool) -> String {
    let (namespace, name) = (json!(owner.namespace), json!(owner.name));
    format!(
        "{{\n\t\"service\": {{\n\t\t\"namespace\": {namespace},\n\t\t\"name\": {name}\n\t}},\n\
         \t\"localEndpoints\": {endpoints},\n\t\"serviceProxyHealthy\": {healthy}\n}}"
    )
}
