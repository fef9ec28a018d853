//! Waiting until no program can still be acting on what it read earlier.
//!
//! Programs run inside RCU read sections, and the kernel waits out a grace period before it returns from a write to a
//! map of maps. `membarrier` would do the same, but not with `nohz_full` or on one CPU.

use std::{
    sync::{Arc, Mutex, PoisonError, mpsc},
    thread,
};

use anyhow::{Context, Result};
use aya::maps::{Array, ArrayOfMaps, MapData};
use tracing::warn;

use super::{Maps, PlainArray, pinned};

pub struct Rcu {
    outer: ArrayOfMaps<MapData, PlainArray<u32>>,
    inner: PlainArray<u32>,
}

impl Rcu {
    pub fn open(maps: &Maps) -> Result<Self> {
        Ok(Self { outer: pinned::RCU_BARRIER.open(maps)?, inner: Array::create(1, 0)? })
    }

    /// Returns once every program that was running has ended.
    pub fn synchronize(&mut self) -> Result<()> {
        self.outer.set(0, &self.inner, 0).context("cannot wait for the running programs")
    }
}

/// A grace period, by its number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(u64);

/// Grace periods that pass on a thread of their own. One covers a whole batch of changes.
pub struct GracePeriods {
    starts: mpsc::Sender<Period>,
    batch: Mutex<Batch>,
    passed: Arc<Mutex<Period>>,
}

#[derive(Default)]
struct Batch {
    /// The latest period that has been started, and whether anything awaits the one after it.
    started: Period,
    is_awaited: bool,
}

impl GracePeriods {
    pub fn new(mut synchronize: impl FnMut() -> Result<()> + Send + 'static) -> Result<Self> {
        let (starts, started) = mpsc::channel();
        let passed = Arc::<Mutex<Period>>::default();
        let shared = passed.clone();
        let pass = move || {
            while let Ok(first) = started.recv() {
                let latest = started.try_iter().last().unwrap_or(first);
                while let Err(error) = synchronize() {
                    warn!("{error:#}; trying again");
                    thread::sleep(std::time::Duration::from_secs(1));
                }
                *lock(&shared) = latest;
            }
        };
        thread::Builder::new().name("fairlead-rcu".into()).spawn(pass).context("cannot start a thread")?;
        Ok(Self { starts, batch: Mutex::default(), passed })
    }

    /// The period after which no program can see what has been unpublished by now.
    pub fn next(&self) -> Period {
        let mut batch = lock(&self.batch);
        batch.is_awaited = true;
        Period(batch.started.0 + 1)
    }

    pub fn passed(&self) -> Period {
        *lock(&self.passed)
    }

    /// Starts the batch's period.
    pub fn end_batch(&self) {
        let mut batch = lock(&self.batch);
        if std::mem::take(&mut batch.is_awaited) {
            batch.started.0 += 1;
            // The thread ends only when this value is dropped.
            let _ = self.starts.send(batch.started);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
