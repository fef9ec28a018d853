//! Waiting for a custom resource that the cluster lacks, by watching for its definition.

use std::time::Duration;

use serde_json::Value;
use tokio::time::{self, Instant};
use tracing::debug;

use super::{
    Resource,
    request::{Failure, Requester},
    split::LineSplitter,
};

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
/// How often the resource itself is asked for, at most, where its definition cannot be watched.
const POLL: Duration = Duration::from_secs(10);
/// Servers take a moment to serve what a definition says, so after a change the resource is asked for this long.
const SETTLING: Duration = Duration::from_secs(15);

pub(super) struct Definition {
    /// `None` if the resource is not a custom one, or RBAC forbids watching its definition.
    watched: Option<Resource>,
    /// A definition may exist and not serve our version, so only another version of it is news.
    version: String,
    changed: Option<Instant>,
}

impl Definition {
    pub fn of(resource: &Resource) -> Self {
        let watched = match resource.path.split('/').collect::<Vec<_>>()[..] {
            ["", "apis", group, _, plural] => {
                Some(Resource::new(DEFINITIONS).fields(format!("metadata.name={plural}.{group}")).metadata_only())
            }
            _ => None,
        };
        Self { watched, version: String::new(), changed: None }
    }

    /// Returns when it is worth asking for the resource again.
    pub async fn wait(&mut self, requester: &mut Requester) {
        let poll = POLL.min(requester.timeout / 3).mul_f32(rand::random_range(0.8..1.0));
        if let Some(age) = self.changed.map(|changed| changed.elapsed()).filter(|&age| age < SETTLING) {
            return time::sleep(poll.min(age + Duration::from_millis(200))).await;
        }
        while let Some(watched) = self.watched.clone() {
            let started = Instant::now();
            match self.watch(requester, &watched).await {
                Ok(true) => return self.changed = Some(Instant::now()),
                Ok(false) => time::sleep_until(started + poll).await,
                Err(failure) => {
                    debug!("cannot watch the definition with {}: {failure}", watched.fields);
                    self.watched.take_if(|_| failure.code() == Some(403));
                    break;
                }
            }
        }
        time::sleep(poll).await;
    }

    /// Returns whether the definition changed before the watch ended.
    async fn watch(&mut self, requester: &mut Requester, watched: &Resource) -> Result<bool, Failure> {
        // Version 0 is whatever the server's cache has. The watch brings the rest.
        let (mut answer, mut json) = (requester.list(watched, &[("resourceVersion", "0")]).await?, Vec::new());
        while let Some(chunk) = answer.next_chunk().await? {
            json.extend_from_slice(&chunk);
        }
        let list: Value = serde_json::from_slice(&json)?;
        if self.is_news(&list["items"][0]) {
            return Ok(true);
        }
        let mut answer = requester.watch(watched, version_of(&list)).await?;
        let (mut splitter, mut events) = (LineSplitter::default(), Vec::new());
        while let Some(chunk) = answer.next_chunk().await? {
            splitter.push(&chunk, |line| events.extend(serde_json::from_slice::<Value>(line)));
            for mut event in events.drain(..) {
                match event["type"].as_str() {
                    Some("ADDED" | "MODIFIED") if self.is_news(&event["object"]) => return Ok(true),
                    Some("ERROR") => return Err(Failure::Refused(serde_json::from_value(event["object"].take())?)),
                    _ => {}
                }
            }
        }
        Ok(false)
    }

    fn is_news(&mut self, definition: &Value) -> bool {
        let version = version_of(definition);
        !version.is_empty() && std::mem::replace(&mut self.version, version.into()) != version
    }
}

fn version_of(object: &Value) -> &str {
    object["metadata"]["resourceVersion"].as_str().unwrap_or_default()
}
