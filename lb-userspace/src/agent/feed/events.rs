//! Notices as log lines and Kubernetes Events, each told once and at a bounded rate.

use std::{
    hash::{BuildHasher, Hash},
    time::Duration,
};

use http::header::CONTENT_TYPE;
use kube::{Client, client::Body};
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{self, Instant},
};
use tracing::{debug, warn};

use crate::plan::{Notice, Owner, OwnerKind, PlanChange, Planner};

/// Events beyond this many waiting ones are only logged.
const QUEUE: usize = 256;
/// After a burst, one Event is sent in each interval.
const BURST: u32 = 25;
const INTERVAL: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 6;
/// The same report from the dataplane is not told again for this long.
const REPEAT_AFTER: Duration = Duration::from_secs(600);
/// The API server's limit for an Event's note, in bytes.
const MAX_MESSAGE: usize = 1024;

pub(super) struct Recorder {
    /// `None` without an API server.
    queue: Option<mpsc::Sender<Value>>,
    /// The notices of the current plans, all told.
    standing: FxHashMap<Owner, Vec<Notice>>,
    /// When each recent report was told.
    reported: FxHashMap<u64, Instant>,
    sweep_at: usize,
}

impl Recorder {
    pub fn start(client: Option<Client>) -> Self {
        let queue = client.map(|client| {
            let (sender, receiver) = mpsc::channel(QUEUE);
            tokio::spawn(send_all(client, receiver));
            sender
        });
        Self { queue, standing: FxHashMap::default(), reported: FxHashMap::default(), sweep_at: 0 }
    }

    /// Tells the notices that are new in these plans.
    pub fn planned(&mut self, changes: &[PlanChange], planner: &Planner) {
        for (owner, plan) in changes {
            let told = self.standing.remove(owner).unwrap_or_default();
            let notices = plan.as_ref().map_or(&[][..], |plan| &plan.notices);
            for notice in notices.iter().filter(|notice| !told.contains(notice)) {
                // Every node finds the same notice. All give its Event one name, so the cluster gets one Event.
                self.tell(owner, notice, hash((planner.uid(owner), owner, notice)), planner);
            }
            if !notices.is_empty() {
                self.standing.insert(owner.clone(), notices.to_vec());
            }
        }
    }

    /// Tells something that happened on this node.
    pub fn report(&mut self, owner: &Owner, notice: &Notice, planner: &Planner) {
        let (id, now) = (hash((owner, notice)), Instant::now());
        if self.reported.get(&id).is_some_and(|&told| now - told < REPEAT_AFTER) {
            return;
        }
        if self.reported.len() >= self.sweep_at {
            self.reported.retain(|_, &mut told| now - told < REPEAT_AFTER);
            self.sweep_at = (2 * self.reported.len()).max(QUEUE);
        }
        self.reported.insert(id, now);
        self.tell(owner, notice, rand::random(), planner);
    }

    fn tell(&self, owner: &Owner, notice: &Notice, id: u64, planner: &Planner) {
        warn!(reason = notice.reason, "{owner}: {}", notice.message);
        let Some(queue) = &self.queue else { return };
        let (api_version, kind) = match owner.kind {
            OwnerKind::Service => ("v1", "Service"),
            OwnerKind::Gateway => ("gateway.networking.k8s.io/v1", "Gateway"),
        };
        let (node, now) = (&planner.settings().node_name, jiff::Timestamp::now().strftime("%FT%TZ").to_string());
        let prefix = owner.name[..owner.name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        let event = json!({
            "metadata": {"namespace": owner.namespace, "name": format!("{prefix}.{id:016x}")},
            "involvedObject": {
                "apiVersion": api_version,
                "kind": kind,
                "namespace": owner.namespace,
                "name": owner.name,
                "uid": planner.uid(owner),
            },
            "type": "Warning",
            "reason": notice.reason,
            "message": notice.message[..notice.message.floor_char_boundary(MAX_MESSAGE)],
            "source": {"component": "fairlead", "host": node},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        if queue.try_send(event).is_err() {
            debug!("too many Events are waiting; the one about {owner} is left out");
        }
    }
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

async fn send_all(client: Client, mut events: mpsc::Receiver<Value>) {
    // The time by which all that has been sent will be paid for.
    let mut paid = Instant::now();
    let mut last_failure = None;
    while let Some(event) = events.recv().await {
        for attempt in 1..=ATTEMPTS {
            paid = paid.max(Instant::now()) + INTERVAL;
            time::sleep((paid - Instant::now()).saturating_sub(INTERVAL * BURST)).await;
            let status = time::timeout(REQUEST_TIMEOUT, send(&client, &event)).await.ok().flatten();
            match status.map(|status| status.as_u16()) {
                // 409: another node, or this one before a restart, has told it.
                Some(200..300 | 409) => break,
                Some(code @ 400..429) => {
                    if last_failure.replace(code) != Some(code) {
                        warn!("the API server answered {code} to an Event; check that Fairlead may create events");
                    }
                    break;
                }
                _ => time::sleep(INTERVAL * 2u32.pow(attempt)).await,
            }
        }
    }
}

async fn send(client: &Client, event: &Value) -> Option<http::StatusCode> {
    let path = format!("/api/v1/namespaces/{}/events", event["metadata"]["namespace"].as_str()?);
    let request = http::Request::post(path).header(CONTENT_TYPE, "application/json");
    let response = client.send(request.body(Body::from(event.to_string().into_bytes())).ok()?).await.ok()?;
    let status = response.status();
    // Reading the body to its end frees the connection for the next request.
    response.into_body().collect_bytes().await.ok();
    Some(status)
}
