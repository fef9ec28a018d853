//! The controller's writes: guarded patches, conditions and Events.

use std::{collections::HashMap, time::Duration};

use anyhow::{Result, anyhow};
use futures::{StreamExt, stream};
use http::{Method, header::CONTENT_TYPE};
use jiff::Timestamp;
use kube::Client;
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::{
    kube::events::{self, EventType, Reporter, Subject},
    model::Key,
    pools::Labels,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const CONCURRENT_WRITES: usize = 8;

/// The parts of an object's metadata that the controller reads.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub uid: String,
    pub resource_version: String,
    pub generation: Option<i64>,
    pub creation_timestamp: Timestamp,
    pub deletion_timestamp: Option<Timestamp>,
    pub labels: Labels,
    pub annotations: Labels,
    pub finalizers: Vec<String>,
}

/// Sends one request. `None` means that the object is gone, changed, or exists already, which a watch will show.
pub async fn send(client: &Client, method: Method, path: &str, body: &Value) -> Result<Option<Value>> {
    let content = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
    let request = http::Request::builder().method(method).uri(path).header(CONTENT_TYPE, content);
    let body = if body.is_null() { Vec::new() } else { serde_json::to_vec(body)? };
    match tokio::time::timeout(REQUEST_TIMEOUT, client.request(request.body(body)?)).await {
        Ok(Ok(object)) => Ok(Some(object)),
        Ok(Err(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => Ok(None),
        Ok(Err(kube::Error::Api(status))) => {
            Err(anyhow!("{path}: the API server answered {}: {}", status.code, status.message.escape_debug()))
        }
        Ok(Err(error)) => Err(anyhow!("{path}: {error}")),
        Err(_) => Err(anyhow!("{path}: the API server was silent for {REQUEST_TIMEOUT:?}")),
    }
}

/// A merge patch that applies only to the version of the object that was seen.
pub struct Patch {
    pub key: Key,
    pub seen_version: String,
    pub path: String,
    pub body: Value,
    /// Posted once the patch is in.
    pub events: Vec<Event>,
}

/// Sends patches, each once for a version of its object: until the watch catches up, the cache asks for them again.
pub struct Patcher {
    client: Client,
    sent: HashMap<Key, String>,
}

impl Patcher {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), sent: HashMap::new() }
    }

    /// Returns false if any is worth trying again.
    pub async fn send_all(&mut self, patches: Vec<Patch>) -> bool {
        let before = std::mem::take(&mut self.sent);
        let (repeated, new): (Vec<_>, Vec<_>) =
            patches.into_iter().partition(|patch| before.get(&patch.key) == Some(&patch.seen_version));
        let count = new.len() + repeated.len();
        let sends = stream::iter(new).map(|patch| patch.send(&self.client)).buffer_unordered(CONCURRENT_WRITES);
        let done: Vec<_> = sends.collect().await;
        let done = done.into_iter().flatten().chain(repeated);
        self.sent = done.map(|patch| (patch.key, patch.seen_version)).collect();
        self.sent.len() == count
    }
}

impl Patch {
    async fn send(mut self, client: &Client) -> Option<Self> {
        self.body["metadata"]["resourceVersion"] = json!(self.seen_version);
        match send(client, Method::PATCH, &self.path, &self.body).await {
            Ok(Some(object)) => {
                for event in &self.events {
                    event.post(client, &object).await;
                }
            }
            Ok(None) => {}
            Err(error) => {
                warn!("cannot update {}, and will try again: {error}", self.key);
                return None;
            }
        }
        Some(self)
    }
}

/// What to tell about the object that a patch changed.
pub struct Event {
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

impl Event {
    /// The condition says the same, so an Event that cannot be posted is only logged.
    async fn post(&self, client: &Client, object: &Value) {
        let metadata = &object["metadata"];
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let (kind, key) = (text(&object["kind"]), Key::new(text(&metadata["namespace"]), text(&metadata["name"])));
        match self.warning {
            true => warn!("{kind} {key}: {}", self.message),
            false => info!("{kind} {key}: {}", self.message),
        }
        let (api_version, uid) = (text(&object["apiVersion"]), metadata["uid"].as_str().map(String::from));
        let event = events::Event {
            subject: Subject { api_version, kind: kind.clone(), key: key.clone(), uid },
            reporter: Reporter::Controller,
            number: rand::random(),
            kind: if self.warning { EventType::Warning } else { EventType::Normal },
            reason: self.reason,
            message: self.message.clone(),
            time: Timestamp::now(),
        };
        if let Err(error) = event.post(client).await {
            warn!("cannot post an Event on {kind} {key}: {error}");
        }
    }
}

fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

pub struct Condition<'a> {
    pub kind: &'a str,
    pub holds: bool,
    pub reason: &'a str,
    pub message: &'a str,
}

impl Condition<'_> {
    /// Puts this in `conditions`, leaving the others be. Returns whether it says something new.
    pub fn set(&self, conditions: &mut Vec<Value>, generation: Option<i64>) -> bool {
        let index = conditions.iter().position(|condition| condition["type"] == self.kind).unwrap_or_else(|| {
            conditions.push(json!({"type": self.kind}));
            conditions.len() - 1
        });
        let condition = &mut conditions[index];
        let status = if self.holds { "True" } else { "False" };
        if condition["status"] != status {
            condition["lastTransitionTime"] = json!(now());
        }
        if let Some(generation) = generation {
            condition["observedGeneration"] = json!(generation);
        }
        let mut news = false;
        for (field, value) in [("status", status), ("reason", self.reason), ("message", self.message)] {
            news |= std::mem::replace(&mut condition[field], json!(value)) != value;
        }
        news
    }
}
