//! One list or watch request, and the ways that it fails.

use std::{error::Error, io::ErrorKind, time::Duration};

use bytes::Bytes;
use http::header::{ACCEPT, RETRY_AFTER};
use http_body_util::BodyExt;
use kube::{Client, client::Body};
use serde::Deserialize;
use tokio::time;

use super::{Resource, pace, transport::Pinged};

/// The least time that the server gets to gather a page, however short the watch timeout.
const LIST_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the API server is unreachable ({0}); check that it is up, and its address (--api-server or --kubeconfig)")]
    Unreachable(String),
    #[error("the API server was silent for {0:?}; check the network path to it")]
    Silent(Duration),
    #[error("the API server answered {}: {}{}", .0.code, .0.message.escape_debug(), .0.remedy())]
    Refused(Refusal),
    #[error("the answer is not the JSON of an API server ({0}); check the address (--api-server or --kubeconfig)")]
    Garbled(#[from] serde_json::Error),
}

/// The API's Status object.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Refusal {
    pub code: u16,
    message: String,
    details: Details,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Details {
    retry_after_seconds: Option<u64>,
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

impl Failure {
    /// The HTTP status, if the server gave one.
    pub fn code(&self) -> Option<u16> {
        if let Self::Refused(refusal) = self { Some(refusal.code) } else { None }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Refused(refusal) = self {
            refusal.details.retry_after_seconds.map(Duration::from_secs)
        } else {
            None
        }
    }
}

/// Makes requests, and gives up on one that stays silent for `timeout`.
pub(super) struct Requester {
    client: Client,
    pub timeout: Duration,
    /// The latest answer came over a connection with pings.
    pinged: bool,
}

/// The body of a successful request.
pub(super) struct Answer {
    body: Body,
    /// How long it may bring nothing.
    patience: Duration,
    timeout: Duration,
    pub pinged: bool,
}

impl Requester {
    pub fn new(client: Client, timeout: Duration) -> Self {
        Self { client, timeout: timeout.max(pace::SHORTEST_TIMEOUT), pinged: false }
    }

    pub async fn list(&mut self, resource: &Resource, query: &[(&str, &str)]) -> Result<Answer, Failure> {
        self.get(resource, query, "PartialObjectMetadataList", self.timeout.max(LIST_PATIENCE)).await
    }

    pub async fn watch(&mut self, resource: &Resource, version: &str) -> Result<Answer, Failure> {
        let seconds = pace::watch_seconds(self.pinged, self.timeout);
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("resourceVersion", version),
            ("timeoutSeconds", &seconds.to_string()),
        ];
        let mut answer = self.get(resource, &query, "PartialObjectMetadata", self.timeout).await?;
        if answer.pinged {
            answer.patience += Duration::from_secs(seconds);
        }
        Ok(answer)
    }

    async fn get(
        &mut self,
        resource: &Resource,
        query: &[(&str, &str)],
        partial_kind: &str,
        patience: Duration,
    ) -> Result<Answer, Failure> {
        let Resource { path, labels, fields, metadata_only, .. } = resource;
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(query.iter().filter(|(_, value)| !value.is_empty()))
            .extend_pairs([("labelSelector", labels), ("fieldSelector", fields)].iter().filter(|(_, v)| !v.is_empty()))
            .finish();
        let accept = match metadata_only {
            true => format!("application/json;as={partial_kind};g=meta.k8s.io;v=v1,application/json"),
            false => "application/json".to_owned(),
        };
        let request = http::Request::get(format!("{path}?{query}")).header(ACCEPT, accept).body(Body::empty());
        let timeout = self.timeout;
        let request = request.map_err(|error| Failure::Unreachable(error.to_string()))?;
        let (head, body) = within(patience, timeout, self.client.send(request)).await?.into_parts();
        self.pinged = head.extensions.get::<Pinged>().is_some();
        if head.status.is_success() {
            return Ok(Answer { body, patience, timeout, pinged: self.pinged });
        }
        let text = within(patience, timeout, body.collect_bytes()).await?;
        let mut refusal = serde_json::from_slice(&text).unwrap_or_else(|_| Refusal {
            message: head.status.canonical_reason().unwrap_or_default().to_owned(),
            ..Refusal::default()
        });
        refusal.code = head.status.as_u16();
        let asked = head.headers.get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        refusal.details.retry_after_seconds = asked.or(refusal.details.retry_after_seconds);
        Err(Failure::Refused(refusal))
    }
}

impl Answer {
    pub async fn next_chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let frame = within(self.patience, self.timeout, async { self.body.frame().await.transpose() }).await?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}

/// Waits for `patience` at most. A connection with pings fails by itself once it has been silent for `timeout`.
async fn within<T>(
    patience: Duration,
    timeout: Duration,
    step: impl Future<Output = kube::Result<T>>,
) -> Result<T, Failure> {
    let started = time::Instant::now();
    time::timeout(patience, step).await.map_err(|_| Failure::Silent(patience))?.map_err(|error| {
        let causes = || std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        // When a ping goes unanswered hyper drops the connection, and its open streams report a broken pipe.
        let dropped = |error: &h2::Error| error.get_io().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe);
        if causes().any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_timeout))
            || started.elapsed() >= timeout / 2 && causes().any(|cause| cause.downcast_ref().is_some_and(dropped))
        {
            return Failure::Silent(timeout);
        }
        // The innermost cause is the one that says something: "connection refused", "invalid peer certificate".
        Failure::Unreachable(causes().last().map(ToString::to_string).unwrap_or_default())
    })
}
