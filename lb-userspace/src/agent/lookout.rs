//! The thread that follows the node's devices, addresses and routes. Listing them waits for the kernel's lock on all
//! devices, which others may hold for seconds.

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, poll};
use tokio::sync::watch;

use crate::host::{Changes, View, Watcher};

/// How soon the watcher's deferred work is done, and the thread notices that nobody listens any more.
const PATIENCE_MS: u8 = 100;

#[derive(Clone, Default)]
struct Sighting {
    view: Arc<View>,
    /// How often next hops may have changed.
    next_hops: u64,
    overruns: u64,
    problem: Option<String>,
}

pub(super) struct Lookout {
    latest: watch::Receiver<Sighting>,
    /// What [`Self::next`] last took in.
    seen: Sighting,
}

impl Lookout {
    pub fn start() -> Result<Self> {
        let watcher = Watcher::start().context("cannot read the node's devices")?;
        let seen = Sighting { view: Arc::new(watcher.view().clone()), ..Sighting::default() };
        let (sender, latest) = watch::channel(seen.clone());
        let run = move || follow(watcher, &sender);
        thread::Builder::new().name("fairlead-host".into()).spawn(run).context("cannot start a thread")?;
        Ok(Self { latest, seen })
    }

    /// Takes in all that has happened since the last call, once something has. Cancel-safe.
    pub async fn next(&mut self) -> Result<Changes> {
        self.latest.changed().await.context("the watch on the node's devices has ended")?;
        let before = std::mem::replace(&mut self.seen, self.latest.borrow_and_update().clone());
        Ok(Changes {
            view: !Arc::ptr_eq(&before.view, &self.seen.view),
            next_hops: before.next_hops != self.seen.next_hops,
        })
    }

    pub fn view(&self) -> &View {
        &self.seen.view
    }

    /// How often the kernel had to drop notifications.
    pub fn overruns(&self) -> u64 {
        self.seen.overruns
    }

    /// Why the view may be out of date.
    pub fn problem(&self) -> Option<String> {
        self.seen.problem.clone()
    }
}

fn follow(mut watcher: Watcher, sender: &watch::Sender<Sighting>) {
    while !sender.is_closed() {
        // SAFETY: the watcher owns its socket, and outlives the call.
        let socket = unsafe { BorrowedFd::borrow_raw(watcher.as_raw_fd()) };
        // However the wait ends, the watcher finds out what there is to do.
        _ = poll(&mut [PollFd::new(socket, PollFlags::POLLIN)], PATIENCE_MS);
        let (changes, problem) = match watcher.poll() {
            Ok(changes) => (changes, None),
            Err(error) => (Changes::default(), Some(format!("cannot follow the node's devices: {error}"))),
        };
        let view = changes.view.then(|| Arc::new(watcher.view().clone()));
        sender.send_if_modified(|sighting| {
            let is_news = changes != Changes::default() || problem != sighting.problem;
            *sighting = Sighting {
                view: view.unwrap_or_else(|| sighting.view.clone()),
                next_hops: sighting.next_hops + u64::from(changes.next_hops),
                overruns: watcher.overruns(),
                problem,
            };
            is_news
        });
    }
}
