//! How fresh the view of the cluster is, for metrics and `status`.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::{Duration, Instant},
};

/// A cloneable view of a group of watches.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    contacts: Vec<Weak<Mutex<Contact>>>,
    counts: Counts,
}

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Complete listings, the first ones included.
    pub listings: u64,
    /// Lists and watches that failed or fell silent, and files that could not be read.
    pub failures: u64,
    /// Objects that were skipped because they could not be decoded.
    pub invalid_objects: u64,
}

struct Contact {
    heard: Instant,
    /// A healthy source is never silent for longer than this.
    patience: Duration,
    /// Something else would notice if the source were gone, so its silence means that nothing has changed.
    vouched: bool,
    problem: Option<String>,
    /// The HTTP status that came with the problem.
    status: Option<u16>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Health {
    /// Zero while every watch is healthy; otherwise the time since the worst one was last known to be current.
    pub fn staleness(&self) -> Duration {
        let stale = |contact: Arc<Mutex<Contact>>| {
            let contact = lock(&contact);
            Some(contact.heard.elapsed())
                .filter(|&age| contact.problem.is_some() || !contact.vouched && age > contact.patience)
        };
        lock(&self.0).contacts.iter().filter_map(Weak::upgrade).filter_map(stale).max().unwrap_or_default()
    }

    /// What is wrong now, if anything, with its remedy. An answer says most: a server that refuses one request's token may
    /// close the connection on all the others.
    pub fn problem(&self) -> Option<String> {
        let of = |contact: &Contact| Some((contact.status, contact.problem.clone()?));
        let shared = lock(&self.0);
        let problems = shared.contacts.iter().filter_map(Weak::upgrade).filter_map(|contact| of(&lock(&contact)));
        problems.min_by_key(|(status, _)| status.is_none()).map(|(_, problem)| problem)
    }

    pub fn counts(&self) -> Counts {
        lock(&self.0).counts
    }

    /// Adds a source, which counts until the returned value is dropped.
    pub(crate) fn track(&self, patience: Duration) -> Tracker {
        let contact = Arc::new(Mutex::new(Contact {
            heard: Instant::now(),
            patience,
            vouched: false,
            problem: None,
            status: None,
        }));
        let mut shared = lock(&self.0);
        shared.contacts.retain(|contact| contact.strong_count() > 0);
        shared.contacts.push(Arc::downgrade(&contact));
        Tracker { health: self.clone(), contact }
    }
}

/// The writing end for one source.
pub(crate) struct Tracker {
    health: Health,
    contact: Arc<Mutex<Contact>>,
}

pub(crate) struct Vouched {
    contact: Arc<Mutex<Contact>>,
    delay: Duration,
}

impl Drop for Vouched {
    fn drop(&mut self) {
        let mut contact = lock(&self.contact);
        contact.vouched = false;
        contact.heard = contact.heard.max(Instant::now().checked_sub(self.delay).unwrap_or(contact.heard));
    }
}

impl Tracker {
    /// The source is current. Returns whether that ends a problem.
    pub fn heard(&self) -> bool {
        let mut contact = lock(&self.contact);
        contact.heard = Instant::now();
        contact.problem.take().is_some()
    }

    /// Counts the source as current until the result is dropped, by when it may have been gone for `delay`.
    pub fn vouch(&self, delay: Duration) -> Vouched {
        lock(&self.contact).vouched = true;
        Vouched { contact: self.contact.clone(), delay }
    }

    /// As [`Self::failed`], for a request that the server may have answered.
    pub fn failed_with(&self, status: Option<u16>, problem: &str) -> bool {
        lock(&self.contact).status = status;
        self.failed(problem)
    }

    /// Returns whether the problem differs from the one before.
    pub fn failed(&self, problem: &str) -> bool {
        self.count(|counts| counts.failures += 1);
        lock(&self.contact).problem.replace(problem.to_owned()).as_deref() != Some(problem)
    }

    pub fn count(&self, change: impl FnOnce(&mut Counts)) {
        change(&mut lock(&self.health.0).counts);
    }
}
