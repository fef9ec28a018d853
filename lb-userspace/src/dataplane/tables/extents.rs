//! Hands out runs of an array's entries, and takes them back once no program can still be reading them.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use rustc_hash::FxHashSet;

use crate::dataplane::kernel::{GracePeriods, Period};

/// Commands read the tables too, and RCU does not wait for them. While there is other room, a run is left this long.
const FOR_READERS: Duration = Duration::from_secs(1);

struct Retired {
    since: Instant,
    period: Period,
    start: u32,
    length: u32,
}

/// Why a run could not be taken, although enough entries are unused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// Some of them await a grace period.
    Passing,
    Fragmented,
}

/// Entry zero is never handed out, so that zero can mean none.
pub struct Extents {
    capacity: u32,
    /// Everything from here up is free, and need not be mapped.
    top: u32,
    /// The free runs below the top: their lengths by start, and their starts by length.
    by_start: BTreeMap<u32, u32>,
    by_length: BTreeSet<(u32, u32)>,
    /// The runs taken since [`Self::publish`], which no program can have seen.
    unseen: FxHashSet<u32>,
    retired: VecDeque<Retired>,
    periods: Arc<GracePeriods>,
    used: u32,
    shortage: Option<Shortage>,
}

impl Extents {
    pub fn new(capacity: u32, periods: Arc<GracePeriods>) -> Self {
        let (by_start, by_length, unseen, retired) = Default::default();
        Self { capacity, top: 1, by_start, by_length, unseen, retired, periods, used: 0, shortage: None }
    }

    pub fn used(&self) -> u32 {
        self.used
    }

    pub fn free(&self) -> u32 {
        self.capacity - 1 - self.used
    }

    pub fn take(&mut self, length: u32) -> Option<u32> {
        let Some(start) = self.take_free(length).or_else(|| self.take_retired(length)) else {
            let shortage = if self.retired.is_empty() { Shortage::Fragmented } else { Shortage::Passing };
            self.shortage = (length <= self.free()).then_some(shortage);
            return None;
        };
        self.used += length;
        self.unseen.insert(start);
        Some(start)
    }

    /// That of the latest failure, once.
    pub fn take_shortage(&mut self) -> Option<Shortage> {
        self.shortage.take()
    }

    /// From now on programs may see the runs that have been taken.
    pub fn publish(&mut self) {
        self.unseen.clear();
    }

    fn take_retired(&mut self, length: u32) -> Option<u32> {
        self.reclaim_older_than(Duration::ZERO);
        self.take_free(length)
    }

    fn take_free(&mut self, length: u32) -> Option<u32> {
        if let Some(&(found, start)) = self.by_length.range((length, 0)..).next() {
            self.forget(start, found);
            if found > length {
                self.remember(start + length, found - length);
            }
            return Some(start);
        }
        let start = self.top;
        self.top = start.checked_add(length).filter(|&end| end <= self.capacity)?;
        Some(start)
    }

    /// The run is no longer published.
    pub fn retire(&mut self, start: u32, length: u32) {
        self.used -= length;
        if self.unseen.remove(&start) {
            self.release(start, length);
        } else {
            self.retired.push_back(Retired { since: Instant::now(), period: self.periods.next(), start, length });
        }
    }

    pub fn reclaim(&mut self) {
        self.reclaim_older_than(FOR_READERS);
    }

    fn reclaim_older_than(&mut self, age: Duration) {
        let passed = self.periods.passed();
        while let Some(run) = self.retired.pop_front_if(|run| run.period <= passed && run.since.elapsed() >= age) {
            self.release(run.start, run.length);
        }
    }

    fn release(&mut self, mut start: u32, mut length: u32) {
        if let Some((&before, &size)) =
            self.by_start.range(..start).next_back().filter(|(at, size)| *at + *size == start)
        {
            self.forget(before, size);
            (start, length) = (before, length + size);
        }
        if let Some(&size) = self.by_start.get(&(start + length)) {
            self.forget(start + length, size);
            length += size;
        }
        if start + length == self.top { self.top = start } else { self.remember(start, length) }
    }

    fn remember(&mut self, start: u32, length: u32) {
        self.by_start.insert(start, length);
        self.by_length.insert((length, start));
    }

    fn forget(&mut self, start: u32, length: u32) {
        self.by_start.remove(&start);
        self.by_length.remove(&(length, start));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn extents(capacity: u32) -> Extents {
        Extents::new(capacity, Arc::new(GracePeriods::new(|| Ok(())).unwrap()))
    }

    fn pass(periods: &GracePeriods) {
        let period = periods.next();
        periods.end_batch();
        while periods.passed() < period {
            std::thread::yield_now();
        }
    }

    #[test]
    fn a_published_run_is_kept_for_its_grace_period_and_nobody_waits() {
        let (end_period, ended) = mpsc::channel();
        let periods = Arc::new(GracePeriods::new(move || Ok(ended.recv()?)).unwrap());
        let mut extents = Extents::new(5, periods.clone());
        assert_eq!(extents.take(4), Some(1));
        extents.retire(1, 4);
        assert_eq!(extents.take(4), Some(1), "no program has seen it");

        extents.publish();
        extents.retire(1, 4);
        assert_eq!((extents.take(4), extents.take_shortage()), (None, Some(Shortage::Passing)));
        assert_eq!((extents.take(5), extents.take_shortage()), (None, None));
        end_period.send(()).unwrap();
        pass(&periods);
        assert_eq!(extents.take(4), Some(1));
    }

    #[test]
    fn a_retired_run_is_reused_only_when_nothing_else_is_left() {
        let mut extents = extents(9);
        let first = extents.take(4).unwrap();
        extents.publish();
        extents.retire(first, 4);
        pass(&extents.periods);
        extents.reclaim();
        assert_eq!(extents.take(4), Some(5));
        assert_eq!(extents.take(4), Some(first));
        assert_eq!(extents.take(1), None);
    }

    #[test]
    fn neighbours_merge() {
        let mut extents = extents(11);
        let runs = [3, 3, 3, 1].map(|length| extents.take(length).unwrap());
        for run in [0, 2] {
            extents.retire(runs[run], 3);
        }
        assert_eq!((extents.take(6), extents.take_shortage()), (None, Some(Shortage::Fragmented)));
        extents.retire(runs[1], 3);
        assert_eq!(extents.take(9), Some(1));
        assert_eq!(extents.used(), 10);
    }
}
