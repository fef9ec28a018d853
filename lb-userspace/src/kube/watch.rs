//! Following one kind of API object, decoded straight into a small type of the caller's.

use std::{
    collections::BTreeMap,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures::Stream;
use kube::Client;
use serde::de::DeserializeOwned;
use tokio::{sync::mpsc, task::AbortHandle};

use super::{Health, reflector::Reflector};
use crate::model::Key;

/// A collection on the API server.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resource {
    pub(super) path: String,
    pub(super) labels: String,
    pub(super) fields: String,
    pub(super) optional: bool,
    pub(super) metadata_only: bool,
}

impl Resource {
    /// `path` is as in `/api/v1/services` or `/apis/GROUP/VERSION/PLURAL`.
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    /// Only the objects that match this label selector.
    pub fn labels(self, selector: impl Into<String>) -> Self {
        Self { labels: selector.into(), ..self }
    }

    /// Only the objects that match this field selector.
    pub fn fields(self, selector: impl Into<String>) -> Self {
        Self { fields: selector.into(), ..self }
    }

    /// A custom resource: while its definition is absent it lists as empty, and it is picked up when that appears.
    /// If RBAC keeps forbidding the first listing, that is reported and it lists as empty too.
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Has the server send each object's `metadata` alone.
    pub fn metadata_only(self) -> Self {
        Self { metadata_only: true, ..self }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change<T> {
    /// An object was added or changed, or was seen again in a new listing.
    Put(Key, T),
    /// An object was deleted, or is missing from a new listing.
    Delete(Key),
    /// The changes so far amount to a complete listing.
    Listed,
}

/// The changes to a collection, without end: failures are logged, shown in [`Health`] and retried.
///
/// An object that does not decode as `T` is logged and skipped, so its last good version stands.
pub struct Watch<T> {
    changes: mpsc::Receiver<Vec<Change<T>>>,
    task: AbortHandle,
}

impl<T: DeserializeOwned + Send + 'static> Watch<T> {
    /// Starts on the current runtime. A request that stays silent for `timeout` is given up and made again.
    pub fn start(client: &Client, resource: Resource, timeout: Duration, health: &Health) -> Self {
        let (sender, changes) = mpsc::channel(4);
        let reflector = Reflector::new(client.clone(), resource, timeout, health, sender);
        Self { changes, task: tokio::spawn(reflector.run()).abort_handle() }
    }

    /// The next changes, in order. Cancel-safe.
    pub async fn next(&mut self) -> Vec<Change<T>> {
        self.changes.recv().await.expect("a watch's task runs until the watch is dropped")
    }
}

impl<T> Stream for Watch<T> {
    type Item = Vec<Change<T>>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.changes.poll_recv(context)
    }
}

impl<T> Drop for Watch<T> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A copy of a collection, for callers that look at all of it at once.
pub struct Mirror<T> {
    pub objects: BTreeMap<Key, T>,
    /// `objects` has held a complete listing.
    pub listed: bool,
    watch: Watch<T>,
}

impl<T: DeserializeOwned + Send + 'static> Mirror<T> {
    /// See [`Watch::start`].
    pub fn start(client: &Client, resource: Resource, timeout: Duration, health: &Health) -> Self {
        Self { objects: BTreeMap::new(), listed: false, watch: Watch::start(client, resource, timeout, health) }
    }

    /// Waits for changes, takes them in, and returns the keys that they touched. Cancel-safe.
    pub async fn changed(&mut self) -> Vec<Key> {
        let mut touched = Vec::new();
        for change in self.watch.next().await {
            match change {
                Change::Put(key, object) => {
                    self.objects.insert(key.clone(), object);
                    touched.push(key);
                }
                Change::Delete(key) => {
                    self.objects.remove(&key);
                    touched.push(key);
                }
                Change::Listed => self.listed = true,
            }
        }
        touched
    }
}
