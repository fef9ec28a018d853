//! A small Service and its client, which must not notice what else the node is asked to do.

use std::{
    sync::Arc,
    thread::{self, ScopedJoinHandle},
    time::{Duration, Instant},
};

use crate::{Family::V4, Lab, PATIENCE, Pod, Protocol::Tcp, Service};

/// On `n1`.
pub struct Bystander {
    lab: Lab,
    service: Service,
    client: Pod,
    backends: [Pod; 2],
    changes: usize,
}

/// The longest that the bystander has had to wait.
#[derive(Clone, Copy, Debug, Default)]
pub struct Waits {
    /// From the write of its slice until a new connection reached the new backend.
    pub change: Duration,
    /// From a new pod's veth until it had its hooks.
    pub hooks: Duration,
    pub samples: usize,
}

impl Bystander {
    pub fn new(lab: &Lab) -> Self {
        let [client, first, second] = ["by-client", "by-first", "by-second"].map(|name| lab.node(1).pod(name));
        let service = lab.service("bystander").tcp(80).only_family(V4).cluster_ip_only().backends([&first]).apply();
        Self { lab: lab.clone(), service, client, backends: [first, second], changes: 0 }
    }

    /// Swaps the backend. Every request meanwhile must be answered.
    fn change(&mut self) -> Duration {
        self.changes += 1;
        let backend = &self.backends[self.changes % 2];
        self.service.submit(|spec| spec.backends([backend]));
        let (written, to) = (Instant::now(), self.service.cluster_ip(V4));
        while self.client.ask(Tcp, to).name != backend.name() {
            assert!(written.elapsed() < PATIENCE, "the bystander's change never reached its traffic");
            thread::sleep(Duration::from_millis(2));
        }
        written.elapsed()
    }

    fn new_pod(lab: &Lab, prefix: String) -> Duration {
        let node = lab.node(1);
        let (_far_end, made) = (node.plug_veths(&prefix, 1), Instant::now());
        node.wait_attached(&format!("{prefix}0"));
        made.elapsed()
    }

    /// Changes its backend and makes a pod, over and over, while `work` runs.
    ///
    /// Each has a thread, since making a pod waits for the kernel's lock on devices, and a change must not.
    pub fn waits_during(&mut self, work: impl FnOnce() + Send) -> Waits {
        let (lab, call) = (&self.lab.clone(), self.changes);
        thread::scope(|scope| {
            let work = Arc::new(scope.spawn(work));
            let same_work = work.clone();
            let hooks =
                scope.spawn(move || longest(&same_work, |number| Self::new_pod(lab, format!("by{call}.{number}-"))).0);
            let (change, samples) = longest(&work, |_| self.change());
            Waits { change, hooks: hooks.join().expect("new pods get their hooks"), samples }
        })
    }
}

/// The longest of the waits that there is time for during `work`, and their number.
fn longest(work: &ScopedJoinHandle<()>, mut wait: impl FnMut(usize) -> Duration) -> (Duration, usize) {
    let (mut longest, mut samples) = (Duration::ZERO, 0);
    while samples == 0 || !work.is_finished() {
        (longest, samples) = (longest.max(wait(samples)), samples + 1);
        // Bounds the rate.
        thread::sleep(Duration::from_millis(20));
    }
    (longest, samples)
}
