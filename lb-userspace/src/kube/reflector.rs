//! The list-then-watch protocol behind a [`Watch`](super::Watch).
//!
//! kube-runtime's watcher holds each page whole, and this decodes objects as their bytes arrive. Listing 10,000 slices
//! (opt-level 1), a process peaks at 10 MiB here whatever their size. With that watcher it peaks at 13 MiB for 10
//! endpoints to a slice, 47 MiB for 100, and 71 MiB for 10 in the single page that a server's cache sends. The price is
//! up to twice the CPU. There, too, one object that does not decode fails its whole listing.

use std::time::Duration;

use kube::Client;
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use tokio::{
    sync::mpsc,
    time::{self, Instant},
};
use tracing::{debug, info, warn};

use super::{
    Change, Health, Resource,
    definition::Definition,
    health::Tracker,
    pace::Backoff,
    request::{Failure, Requester},
    split::{LineSplitter, ListSplitter},
    wire::{Metadata, WatchEvent},
};
use crate::model::{Key, shorten};

/// Objects in a page. Pages are decoded as they arrive, so this bounds the server's memory, not ours.
const PAGE_SIZE: &str = "500";
/// A server that is starting forbids everything for a moment, so it takes this many refusals in a row to believe it.
const REFUSALS: u32 = 5;
/// A failure that stays the same is logged again after this long.
const REPEAT_LOG: Duration = Duration::from_secs(60);
/// Only a watch that lasted this long proves the server well: one that ends at once must not be repeated at once.
const LASTING: Duration = Duration::from_millis(900);

/// The next request.
#[derive(Clone)]
enum Step {
    /// The first page of a listing of the latest state. An earlier agent's plan may be in the kernel, and a cache could
    /// be older than that.
    List,
    /// A further page, by its token.
    Continue(String),
    /// A listing no older than this version. It has no pages, since only then does every server use its cache.
    ListFromCache(String),
    /// A watch from this version.
    Watch(String),
}

pub(super) struct Reflector<T> {
    requester: Requester,
    resource: Resource,
    tracker: Tracker,
    sender: mpsc::Sender<Vec<Change<T>>>,
    pending: Vec<Change<T>>,
    /// Each object handed on, with the number of the last listing that held it.
    known: FxHashMap<Key, u32>,
    listing: u32,
    listed: bool,
    step: Step,
}

impl<T: DeserializeOwned> Reflector<T> {
    pub fn new(
        client: Client,
        resource: Resource,
        timeout: Duration,
        health: &Health,
        sender: mpsc::Sender<Vec<Change<T>>>,
    ) -> Self {
        let requester = Requester::new(client, timeout);
        let tracker = health.track(requester.timeout.mul_f32(0.9));
        let (pending, known) = Default::default();
        Self { requester, resource, tracker, sender, pending, known, listing: 0, listed: false, step: Step::List }
    }

    pub async fn run(mut self) {
        let (mut backoff, mut definition) = (Backoff::new(self.requester.timeout), Definition::of(&self.resource));
        let (mut logged, mut refusals) = (Instant::now(), 0);
        loop {
            let (started, step) = (Instant::now(), self.step.clone());
            let outcome = self.take(&step).await;
            self.flush().await;
            let watched = matches!(step, Step::Watch(_));
            let lasted = watched && started.elapsed() >= LASTING;
            if lasted && (outcome.is_ok() || started.elapsed() > 2 * self.requester.timeout) {
                backoff.reset();
            }
            let failure = match outcome {
                Ok(()) if lasted || !watched => continue,
                Ok(()) => {
                    time::sleep(backoff.pause(None)).await;
                    continue;
                }
                Err(failure) => failure,
            };
            let pause = match (failure.code(), step) {
                (Some(404), _) if self.resource.optional => {
                    self.list_as_empty().await;
                    self.heard();
                    let _current = self.tracker.vouch(Duration::ZERO);
                    definition.wait(&mut self.requester).await;
                    continue;
                }
                (Some(410), Step::Watch(_)) => {
                    debug!("the history of {} has been compacted; listing again", self.resource.path);
                    self.list_again();
                    backoff.before_listing()
                }
                // The token has expired, or the server never had our version, as after etcd is restored from a backup.
                (Some(400 | 410 | 422 | 504), Step::ListFromCache(_)) | (Some(400 | 410), Step::Continue(_)) => {
                    debug!("listing {} from its start: {failure}", self.resource.path);
                    self.step = Step::List;
                    backoff.pause(failure.retry_after())
                }
                (code, _) => {
                    let problem = format!("cannot follow {}: {failure}", self.resource.path);
                    if self.tracker.failed_with(code, &problem) || logged.elapsed() > REPEAT_LOG {
                        warn!("{problem}. Keeping the last known state, and retrying");
                        logged = Instant::now();
                    }
                    refusals = if code == Some(403) { REFUSALS.min(refusals + 1) } else { 0 };
                    if refusals == REFUSALS && self.resource.optional && !self.listed {
                        self.list_as_empty().await;
                    }
                    backoff.pause(failure.retry_after())
                }
            };
            time::sleep(pause).await;
        }
    }

    /// Makes one request. If it fails, the same step is taken again, unless something has set another.
    async fn take(&mut self, step: &Step) -> Result<(), Failure> {
        if matches!(step, Step::List | Step::ListFromCache(_)) {
            self.listing = self.listing.wrapping_add(1);
        }
        match step {
            Step::List => self.list(&[("limit", PAGE_SIZE)]).await,
            Step::Continue(page) => self.list(&[("limit", PAGE_SIZE), ("continue", page)]).await,
            Step::ListFromCache(version) => {
                self.list(&[("resourceVersion", version), ("resourceVersionMatch", "NotOlderThan")]).await
            }
            Step::Watch(version) => self.watch(version).await,
        }
    }

    fn list_again(&mut self) {
        if let Step::Watch(version) = &mut self.step {
            self.step = Step::ListFromCache(std::mem::take(version));
        }
    }

    async fn list(&mut self, query: &[(&str, &str)]) -> Result<(), Failure> {
        let mut answer = self.requester.list(&self.resource, query).await?;
        let mut splitter = ListSplitter::default();
        while let Some(chunk) = answer.next_chunk().await? {
            let mut outcome = Ok(());
            splitter.push(&chunk, |item| match Metadata::of_object(item) {
                Ok(metadata) => self.put(metadata.key(), item),
                Err(error) => outcome = Err(error),
            });
            outcome?;
            self.flush().await;
        }
        let envelope = splitter.into_envelope();
        let metadata = Metadata::of_list(&envelope)?;
        if !metadata.next_page.is_empty() {
            self.step = Step::Continue(metadata.next_page);
            return Ok(());
        }
        self.finish_listing().await;
        self.heard();
        self.tracker.count(|counts| counts.listings += 1);
        self.step = Step::Watch(metadata.resource_version.into_owned());
        Ok(())
    }

    async fn list_as_empty(&mut self) {
        self.step = Step::List;
        if !self.listed || !self.known.is_empty() {
            self.listing = self.listing.wrapping_add(1);
            self.finish_listing().await;
        }
    }

    async fn finish_listing(&mut self) {
        let gone = self.known.extract_if(|_, seen| *seen != self.listing);
        self.pending.extend(gone.map(|(key, _)| Change::Delete(key)));
        self.pending.push(Change::Listed);
        self.listed = true;
        self.flush().await;
    }

    async fn watch(&mut self, version: &str) -> Result<(), Failure> {
        let mut answer = self.requester.watch(&self.resource, version).await?;
        self.heard();
        let _current = answer.pinged.then(|| self.tracker.vouch(self.requester.timeout));
        let mut splitter = LineSplitter::default();
        while let Some(chunk) = answer.next_chunk().await? {
            let mut outcome = Ok(());
            splitter.push(&chunk, |line| {
                if outcome.is_ok() && !line.trim_ascii().is_empty() {
                    outcome = self.event(line);
                }
            });
            // After an error in the stream, only a listing can tell what was missed.
            outcome.inspect_err(|failure| {
                // A server that is starting says 429, and has lost nothing.
                if failure.code() != Some(429) {
                    self.list_again();
                }
            })?;
            self.heard();
            self.flush().await;
        }
        self.heard();
        Ok(())
    }

    fn event(&mut self, line: &[u8]) -> Result<(), Failure> {
        let event: WatchEvent = serde_json::from_slice(line)?;
        let object = event.object.get();
        if event.kind == "ERROR" {
            return Err(Failure::Refused(serde_json::from_str(object)?));
        }
        let metadata = Metadata::of_object(object.as_bytes())?;
        match event.kind {
            "ADDED" | "MODIFIED" => self.put(metadata.key(), object.as_bytes()),
            "DELETED" => {
                self.known.remove(&metadata.key());
                self.pending.push(Change::Delete(metadata.key()));
            }
            _ => {}
        }
        self.step = Step::Watch(metadata.resource_version.into_owned());
        Ok(())
    }

    fn put(&mut self, key: Key, json: &[u8]) {
        self.known.insert(key.clone(), self.listing);
        // Tracking the path costs time, so only an object that fails is decoded that way.
        let with_path = |_| serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json));
        match serde_json::from_slice(json).or_else(with_path) {
            Ok(object) => self.pending.push(Change::Put(key, object)),
            Err(error) => {
                self.tracker.count(|counts| counts.invalid_objects += 1);
                let mut message = format!("skipping {key} of {}: {error}", self.resource.path);
                shorten(&mut message);
                warn!("{message}");
            }
        }
    }

    async fn flush(&mut self) {
        if !self.pending.is_empty() {
            // A closed channel means that the watch was dropped, which also aborts this task.
            self.sender.send(std::mem::take(&mut self.pending)).await.ok();
        }
    }

    fn heard(&self) {
        if self.tracker.heard() {
            info!("following {} again", self.resource.path);
        }
    }
}
