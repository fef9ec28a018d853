//! The watches on Gateway API's kinds, whose definitions a cluster may lack.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::poll_fn,
    task::Poll,
    time::Duration,
};

use futures::StreamExt;
use kube::Client;
use serde_json::Value;
use tracing::warn;

use crate::{
    gateway::{Id, Kind, Object, Origin},
    kube::{Change, Health, Resource, Watch},
};

/// An object's new version, with the manifest that it was trimmed from. `None` if it is gone.
pub type GatewayChange = (Id, Option<(Object, Value)>);

pub struct GatewayWatch {
    client: Client,
    timeout: Duration,
    health: Health,
    watches: BTreeMap<Kind, Watch<Value>>,
    awaited: BTreeSet<Kind>,
}

impl GatewayWatch {
    /// Follows nothing yet. See [`Watch::start`].
    pub fn new(client: &Client, timeout: Duration, health: &Health) -> Self {
        let (watches, awaited) = Default::default();
        Self { client: client.clone(), timeout, health: health.clone(), watches, awaited }
    }

    /// Starts to follow a kind, if it is not followed already.
    pub fn follow(&mut self, kind: Kind) {
        if !self.follows(kind) {
            let resource = Resource::new(kind.path("")).optional();
            let resource = if kind == Kind::Namespace { resource.metadata_only() } else { resource };
            self.watches.insert(kind, Watch::start(&self.client, resource, self.timeout, &self.health));
            self.awaited.insert(kind);
        }
    }

    pub fn follows(&self, kind: Kind) -> bool {
        self.watches.contains_key(&kind)
    }

    /// The kinds that are followed and have yet to be listed once. One with no definition lists as empty.
    pub fn awaited(&self) -> &BTreeSet<Kind> {
        &self.awaited
    }

    /// The next changes. An object that cannot be read is logged, and its last good version stands. Cancel-safe.
    pub async fn next(&mut self) -> Vec<GatewayChange> {
        let (kind, changes) = poll_fn(|context| {
            let mut polled = self.watches.iter_mut().map(|(kind, watch)| (*kind, watch.poll_next_unpin(context)));
            let ready = polled.find_map(|(kind, polled)| match polled {
                Poll::Ready(changes) => Some((kind, changes?)),
                Poll::Pending => None,
            });
            ready.map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        let mut taken = Vec::new();
        for change in changes {
            match change {
                Change::Put(name, manifest) => match Object::parse(kind, &manifest, Origin::Api) {
                    Ok(object) => taken.push((Id { kind, name }, Some((object, manifest)))),
                    Err(fault) => warn!("skipping {}: {fault}", Id { kind, name }),
                },
                Change::Delete(name) => taken.push((Id { kind, name }, None)),
                Change::Listed => drop(self.awaited.remove(&kind)),
            }
        }
        taken
    }
}
