//! Notices as log lines and Kubernetes Events, each told once and at a bounded rate.

use std::{
    hash::{BuildHasher, Hash},
    time::Duration,
};

use jiff::Timestamp;
use kube::Client;
use rustc_hash::{FxBuildHasher, FxHashMap};
use tokio::{
    sync::mpsc,
    time::{self, Instant},
};
use tracing::{debug, warn};

use crate::{
    kube::events::{Event, EventType, PostError, Reporter, Subject},
    model::Key,
    plan::{Notice, Owner, OwnerKind, PlanChange, Planner},
};

/// Events beyond this many waiting ones are only logged.
const QUEUE: usize = 256;
/// After a burst, one Event is sent in each interval.
const BURST: u32 = 25;
const INTERVAL: Duration = Duration::from_millis(500);
const ATTEMPTS: u32 = 6;
/// The same report from the dataplane is not told again for this long.
const REPEAT_AFTER: Duration = Duration::from_secs(600);

pub(super) struct Recorder {
    /// `None` without an API server.
    queue: Option<mpsc::Sender<Event>>,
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
        let key = Key::new(owner.namespace.clone(), owner.name.clone());
        let uid = planner.uid(owner).map(String::from);
        let event = Event {
            subject: Subject { api_version: api_version.into(), kind: kind.into(), key, uid },
            reporter: Reporter::Agent { node: planner.settings().node_name.clone() },
            number: id,
            kind: EventType::Warning,
            reason: notice.reason,
            message: notice.message.clone(),
            time: Timestamp::now(),
        };
        if queue.try_send(event).is_err() {
            debug!("too many Events are waiting; the one about {owner} is left out");
        }
    }
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

async fn send_all(client: Client, mut events: mpsc::Receiver<Event>) {
    // The time by which all that has been sent will be paid for.
    let mut paid = Instant::now();
    let mut last_failure = None;
    while let Some(event) = events.recv().await {
        for attempt in 1..=ATTEMPTS {
            paid = paid.max(Instant::now()) + INTERVAL;
            time::sleep((paid - Instant::now()).saturating_sub(INTERVAL * BURST)).await;
            match event.post(&client).await {
                Ok(()) => break,
                Err(error @ PostError::Refused(code)) => {
                    if last_failure.replace(code) != Some(code) {
                        warn!("{error}");
                    }
                    break;
                }
                Err(PostError::Passing(_)) => time::sleep(INTERVAL * 2u32.pow(attempt)).await,
            }
        }
    }
}
