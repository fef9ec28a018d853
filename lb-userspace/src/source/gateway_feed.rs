//! Gateway API's part of an agent's source. Until a class of Fairlead's exists, it watches only the classes.

use std::time::Duration;

use kube::Client;
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use super::{GatewayChange, GatewayWatch, Sink};
use crate::{gateway::Kind, kube::Health, plan};

/// How long the first plan waits for these kinds once Services are listed. Without a wait, a restart would take
/// Gateways down for a moment; without a limit, a broken custom resource would hold up every Service.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct GatewayFeed {
    watch: GatewayWatch,
    deadline: Option<Instant>,
    /// The first plan no longer waits.
    released: bool,
}

impl GatewayFeed {
    pub fn start(client: &Client, timeout: Duration, health: &Health) -> Self {
        let mut watch = GatewayWatch::new(client, timeout, health);
        watch.follow(Kind::GatewayClass);
        Self { watch, deadline: None, released: false }
    }

    pub fn is_listed(&self) -> bool {
        self.released || self.watch.awaited().is_empty()
    }

    /// Waits for changes, or for the end of the first plan's patience. Cancel-safe.
    pub async fn next(&mut self, others_listed: bool) -> Vec<GatewayChange> {
        self.released |= others_listed && self.is_listed();
        if self.released || !others_listed {
            return self.watch.next().await;
        }
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
        timeout_at(deadline, self.watch.next()).await.unwrap_or_else(|_| {
            let kinds: Vec<_> = self.watch.awaited().iter().map(|kind| kind.name()).collect();
            warn!("no listing of {} has come; serving Services now, and Gateways once it has", kinds.join(", "));
            self.released = true;
            Vec::new()
        })
    }

    pub fn take(&mut self, changes: Vec<GatewayChange>, sink: &mut impl Sink) {
        let widens = changes.iter().any(|(id, _)| matches!(id.kind, Kind::GatewayClass | Kind::Gateway));
        for (id, version) in changes {
            match version {
                Some((object, _)) => sink.put(&id.name, plan::Object::GatewayApi(id.kind, object.into())),
                None => sink.remove(plan::Kind::GatewayApi(id.kind), &id.name),
            }
        }
        let store = sink.planner().gateways();
        if widens && store.has_class() {
            for kind in [Kind::Gateway, Kind::TcpRoute, Kind::UdpRoute, Kind::ReferenceGrant] {
                self.watch.follow(kind);
            }
            if !self.watch.follows(Kind::Namespace) && store.selects_namespaces() {
                self.watch.follow(Kind::Namespace);
            }
        }
    }
}
