//! Posting an Event.
//!
//! kube-runtime's recorder names each Event itself. Agents need to choose the name, so that a thousand nodes which find
//! the same fault leave one Event between them.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use jiff::Timestamp;
use kube::Client;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::model::Key;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The API server's limit for an Event's note, in bytes.
const MAX_MESSAGE: usize = 1024;

pub(crate) struct Event {
    pub subject: Subject,
    pub reporter: Reporter,
    /// Of several Events on one subject with one number, the API server keeps the first.
    pub number: u64,
    pub kind: EventType,
    pub reason: &'static str,
    pub message: String,
    pub time: Timestamp,
}

/// The object that an Event is about.
pub(crate) struct Subject {
    pub api_version: String,
    pub kind: String,
    pub key: Key,
    /// `kubectl describe` shows only the Events that carry it.
    pub uid: Option<String>,
}

pub(crate) enum Reporter {
    Agent { node: String },
    Controller,
}

#[derive(Clone, Copy, serde::Serialize)]
pub(crate) enum EventType {
    Normal,
    Warning,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PostError {
    #[error("the API server answered {0} to an Event; check that Fairlead may create events")]
    Refused(u16),
    /// Worth trying again.
    #[error("{0}")]
    Passing(String),
}

impl Event {
    pub async fn post(&self, client: &Client) -> Result<(), PostError> {
        let passing = |error: &dyn std::error::Error| PostError::Passing(error.to_string());
        let request = http::Request::post(format!("/api/v1/namespaces/{}/events", self.namespace()))
            .header(CONTENT_TYPE, "application/json")
            .body(self.to_json().to_string().into_bytes())
            .map_err(|error| passing(&error))?;
        let answer = tokio::time::timeout(REQUEST_TIMEOUT, client.request::<IgnoredAny>(request)).await;
        match answer.map_err(|error| passing(&error))? {
            Ok(_) => Ok(()),
            // Another node, or this one before a restart, has told it.
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
            Err(kube::Error::Api(status)) if (400..429).contains(&status.code) => Err(PostError::Refused(status.code)),
            Err(error) => Err(passing(&error)),
        }
    }

    /// Events about cluster-scoped objects go to `default`.
    fn namespace(&self) -> &str {
        Some(&*self.subject.key.namespace).filter(|namespace| !namespace.is_empty()).unwrap_or("default")
    }

    fn to_json(&self) -> Value {
        let Subject { api_version, kind, key: Key { namespace, name }, uid } = &self.subject;
        let prefix = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        let (source, component) = match &self.reporter {
            Reporter::Agent { node } => (json!({"component": "fairlead", "host": node}), ""),
            Reporter::Controller => (json!({"component": "fairlead-controller"}), "fairlead.dev/controller"),
        };
        let time = format!("{:.0}", self.time);
        json!({
            "metadata": {"namespace": self.namespace(), "name": format!("{prefix}.{:016x}", self.number)},
            "involvedObject": {"apiVersion": api_version, "kind": kind, "namespace": namespace, "name": name, "uid": uid},
            "type": self.kind,
            "reason": self.reason,
            "message": self.message[..self.message.floor_char_boundary(MAX_MESSAGE)],
            "source": source,
            "reportingComponent": component,
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        })
    }
}
