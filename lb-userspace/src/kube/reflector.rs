//! The list-then-watch protocol behind a [`Watch`](super::Watch).
//!
//! kube-runtime's watcher holds each page whole, and this decodes objects as their bytes arrive. Listing 10,000 slices
//! (opt-level 1), a process peaks at 10 MiB here whatever their size. With that watcher it peaks at 13 MiB for 10
//! endpoints to a slice, 47 MiB for 100, and 71 MiB for 10 in the single page that a server's cache sends. The price is
//! twice the CPU: 0.8 s against 0.4 s. There, too, one object that does not decode fails its whole listing.

use std::{
    borrow::Cow,
    error::Error,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::header::ACCEPT;
use http_body_util::BodyExt;
use kube::{Client, client::Body};
use rustc_hash::FxHashMap;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::{sync::mpsc, time};
use tracing::{debug, info, warn};

use super::{
    Change, Health, Resource,
    health::Tracker,
    split::{LineSplitter, ListSplitter},
};
use crate::model::{Key, intern};

/// Objects in a page. Pages are decoded as they arrive, so this bounds the server's memory, not ours.
const PAGE_SIZE: &str = "500";
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// How often an absent custom resource is looked for, at most.
const ABSENT_POLL: Duration = Duration::from_secs(10);
/// A server that is starting forbids everything for a moment, so it takes this many refusals in a row to believe it.
const REFUSALS: u32 = 5;
/// A failure that stays the same is logged again after this long.
const REPEAT_LOG: Duration = Duration::from_secs(60);
/// The least time that the server gets to gather a page, however short the watch timeout.
const LIST_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("the API server is unreachable ({0}); check that it is up, and its address (--api-server or --kubeconfig)")]
    Unreachable(String),
    #[error("the API server was silent for {0:?}; check the network path to it")]
    Silent(Duration),
    #[error("the API server answered {}: {}{}", .0.code, .0.message.escape_debug(), .0.remedy())]
    Refused(Refusal),
    #[error("the answer is not the JSON of an API server ({0}); check the address (--api-server or --kubeconfig)")]
    Garbled(#[from] serde_json::Error),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Refusal {
    code: u16,
    message: String,
}

impl Refusal {
    fn remedy(&self) -> &'static str {
        match self.code {
            401 => "; check the token or client certificate",
            403 => "; grant list and watch on it, as the ClusterRole in manifests/install.yaml does",
            _ => "",
        }
    }
}

#[derive(Deserialize)]
struct Head<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a> {
    #[serde(borrow)]
    namespace: Cow<'a, str>,
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    resource_version: Cow<'a, str>,
    #[serde(rename = "continue")]
    next_page: String,
}

impl Metadata<'_> {
    fn key(&self) -> Key {
        Key { namespace: intern(&self.namespace), name: intern(&self.name) }
    }
}

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

pub(super) struct Reflector<T> {
    client: Client,
    resource: Resource,
    timeout: Duration,
    tracker: Tracker,
    sender: mpsc::Sender<Vec<Change<T>>>,
    pending: Vec<Change<T>>,
    /// Each object handed on, with the number of the last listing that held it.
    known: FxHashMap<Key, u32>,
    listing: u32,
    listed: bool,
    /// Where to resume watching. `None`: list first.
    version: Option<String>,
}

impl<T: DeserializeOwned> Reflector<T> {
    pub fn new(
        client: Client,
        resource: Resource,
        timeout: Duration,
        health: &Health,
        sender: mpsc::Sender<Vec<Change<T>>>,
    ) -> Self {
        let timeout = timeout.max(Duration::from_millis(1500));
        let tracker = health.track(timeout.mul_f32(0.9));
        let (pending, known) = Default::default();
        Self { client, resource, timeout, tracker, sender, pending, known, listing: 0, listed: false, version: None }
    }

    pub async fn run(mut self) {
        let mut backoff = FIRST_BACKOFF;
        let (mut logged, mut refusals) = (Instant::now(), 0);
        loop {
            let (started, resumed) = (Instant::now(), self.version.is_some());
            let outcome = self.list_and_watch().await;
            self.flush().await;
            // Only a request that lasted proves the server well: one that ends at once must not be repeated at once.
            let lasted = started.elapsed() >= Duration::from_millis(900);
            let mut pause = backoff.mul_f32(rand::random_range(0.5..1.0));
            backoff = (backoff * 2).min(MAX_BACKOFF);
            match outcome {
                Ok(()) if lasted => (backoff, pause) = (FIRST_BACKOFF, Duration::ZERO),
                Ok(()) => {}
                Err(Failure::Refused(Refusal { code: 410, .. })) => {
                    debug!("the history of {} has been compacted; listing again", self.resource.path);
                    self.version = None;
                    if resumed {
                        pause = Duration::ZERO;
                    }
                }
                Err(Failure::Refused(Refusal { code: 404, .. })) if self.resource.optional => {
                    self.list_as_empty().await;
                    self.heard();
                    pause = ABSENT_POLL.min(self.timeout / 3);
                }
                Err(failure) => {
                    let problem = format!("cannot follow {}: {failure}", self.resource.path);
                    if self.tracker.failed(&problem) || logged.elapsed() > REPEAT_LOG {
                        warn!("{problem}. Keeping the last known state, and retrying");
                        logged = Instant::now();
                    }
                    let forbidden = matches!(failure, Failure::Refused(Refusal { code: 403, .. }));
                    refusals = if forbidden { REFUSALS.min(refusals + 1) } else { 0 };
                    if refusals == REFUSALS && self.resource.optional && !self.listed {
                        self.list_as_empty().await;
                    }
                }
            }
            time::sleep(pause).await;
        }
    }

    async fn list_and_watch(&mut self) -> Result<(), Failure> {
        let version = match self.version.clone() {
            Some(version) => version,
            None => self.list().await?,
        };
        self.watch(&version).await
    }

    async fn list(&mut self) -> Result<String, Failure> {
        self.listing = self.listing.wrapping_add(1);
        let patience = self.timeout.max(LIST_PATIENCE);
        let mut page = String::new();
        loop {
            let query = [("limit", PAGE_SIZE), ("continue", &page)];
            let mut body = self.get(&query, "PartialObjectMetadataList", patience).await?;
            let mut splitter = ListSplitter::default();
            while let Some(chunk) = next_chunk(&mut body, patience).await? {
                let mut outcome = Ok(());
                splitter.push(&chunk, |item| match serde_json::from_slice::<Head>(item) {
                    Ok(head) => self.put(head.metadata.key(), item),
                    Err(error) => outcome = Err(error),
                });
                outcome?;
                self.flush().await;
            }
            let envelope = splitter.into_envelope();
            let metadata = serde_json::from_slice::<Head>(&envelope)?.metadata;
            if metadata.next_page.is_empty() {
                self.finish_listing().await;
                self.heard();
                self.tracker.count(|counts| counts.listings += 1);
                return Ok(self.version.insert(metadata.resource_version.into_owned()).clone());
            }
            page = metadata.next_page;
        }
    }

    async fn list_as_empty(&mut self) {
        self.version = None;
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
        // The server is asked to end the watch before our deadline, which tells a quiet cluster from a dead path.
        let seconds = self.timeout.mul_f32(rand::random_range(0.6..0.8)).as_secs().max(1).to_string();
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds),
        ];
        let mut body = self.get(&query, "PartialObjectMetadata", self.timeout).await?;
        self.heard();
        let mut splitter = LineSplitter::default();
        while let Some(chunk) = next_chunk(&mut body, self.timeout).await? {
            let mut outcome = Ok(());
            splitter.push(&chunk, |line| {
                if outcome.is_ok() && !line.trim_ascii().is_empty() {
                    outcome = self.event(line);
                }
            });
            // After an error in the stream, only a listing can tell what was missed.
            outcome.inspect_err(|_| self.version = None)?;
            self.heard();
            self.flush().await;
        }
        Ok(())
    }

    fn event(&mut self, line: &[u8]) -> Result<(), Failure> {
        let event: Event = serde_json::from_slice(line)?;
        let object = event.object.get();
        if event.kind == "ERROR" {
            return Err(Failure::Refused(serde_json::from_str(object)?));
        }
        let metadata = serde_json::from_str::<Head>(object)?.metadata;
        match event.kind {
            "ADDED" | "MODIFIED" => self.put(metadata.key(), object.as_bytes()),
            "DELETED" => {
                self.known.remove(&metadata.key());
                self.pending.push(Change::Delete(metadata.key()));
            }
            _ => {}
        }
        self.version = Some(metadata.resource_version.into_owned());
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
                warn!("skipping {key} of {}: {error}", self.resource.path);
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

    async fn get(&mut self, query: &[(&str, &str)], partial_kind: &str, patience: Duration) -> Result<Body, Failure> {
        let Resource { path, labels, fields, metadata_only, .. } = &self.resource;
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query.iter().filter(|(_, value)| !value.is_empty()))
            .extend_pairs([("labelSelector", labels), ("fieldSelector", fields)].iter().filter(|(_, v)| !v.is_empty()))
            .finish();
        let accept = match metadata_only {
            true => format!("application/json;as={partial_kind};g=meta.k8s.io;v=v1,application/json"),
            false => "application/json".to_owned(),
        };
        let request = http::Request::get(format!("{path}?{query}")).header(ACCEPT, accept).body(Body::empty());
        let response = within(patience, self.client.send(request.map_err(unreachable)?)).await?;
        let code = response.status();
        if code.is_success() {
            return Ok(response.into_body());
        }
        let text = within(patience, response.into_body().collect_bytes()).await?;
        let message = match serde_json::from_slice::<Refusal>(&text) {
            Ok(status) => status.message,
            Err(_) => code.canonical_reason().unwrap_or_default().to_owned(),
        };
        Err(Failure::Refused(Refusal { code: code.as_u16(), message }))
    }
}

async fn next_chunk(body: &mut Body, patience: Duration) -> Result<Option<Bytes>, Failure> {
    let frame = within(patience, async { body.frame().await.transpose() }).await?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

async fn within<T>(patience: Duration, step: impl Future<Output = kube::Result<T>>) -> Result<T, Failure> {
    time::timeout(patience, step).await.map_err(|_| Failure::Silent(patience))?.map_err(unreachable)
}

/// The innermost cause is the one that says something: "connection refused", "invalid peer certificate".
fn unreachable(error: impl Error + 'static) -> Failure {
    let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    Failure::Unreachable(causes.last().map(ToString::to_string).unwrap_or_default())
}
