//! DSR's earlier sets. They expire, and the oldest give way whenever the arena runs short.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use lb_common::plan::{Blob, Frontend as Record, List};
use rustc_hash::FxHashMap;

use super::{
    Refusal, Tables,
    frontends::{Key, blobs},
};

const LIFETIME: Duration = Duration::from_hours(24);

/// When each earlier set was replaced.
#[derive(Default)]
pub(super) struct Ages {
    /// By a rising number.
    all: BTreeMap<u64, (Instant, Key)>,
    /// Each frontend's numbers, newest first, and the cells of its sets.
    by_frontend: FxHashMap<Key, (VecDeque<u64>, u64)>,
    latest: u64,
    cells: u64,
}

impl Ages {
    /// At most this many would be free without any history. Some sets may be shared.
    pub fn cells(&self) -> u64 {
        self.cells
    }
}

impl Tables {
    /// For a frontend whose record has just changed from `old` to `new`.
    pub(super) fn note_history(&mut self, key: Key, old: Option<&Record>, new: Option<&Record>) {
        let list = |record: Option<&Record>| record.map_or(Blob::NONE, |record| record.history);
        if list(old) == list(new) {
            return;
        }
        let sets = Vec::from_iter(self.arena.list(list(new)).into_iter().filter(|&set| set != Blob::NONE));
        let ages = &mut self.ages;
        let (mut numbers, cells_before) = ages.by_frontend.remove(&key).unwrap_or_default();
        let has_new_set = old.map(|old| old.external) != new.map(|new| new.external);
        for _ in 0..sets.len().saturating_sub(numbers.len()).max(has_new_set.into()) {
            ages.latest += 1;
            ages.all.insert(ages.latest, (Instant::now(), key));
            numbers.push_front(ages.latest);
        }
        numbers.drain(sets.len()..).for_each(|number| _ = ages.all.remove(&number));
        let cells = sets.iter().map(|&set| u64::from(self.arena.length(set))).sum();
        ages.cells = ages.cells - cells_before + cells;
        if !sets.is_empty() {
            ages.by_frontend.insert(key, (numbers, cells));
        }
    }

    /// Drops the oldest sets until so many cells are free, or none is left.
    pub(super) fn shed_history(&mut self, cells: u64) {
        while u64::from(self.arena.free()) < cells && self.drop_oldest(|_| true) {}
    }

    /// Drops what has expired by `now`, a tick's worth at most.
    pub fn expire_history(&mut self, now: Instant) {
        (0..1000).all(|_| self.drop_oldest(|replaced| now.saturating_duration_since(replaced) >= LIFETIME));
    }

    fn drop_oldest(&mut self, is_due: impl Fn(Instant) -> bool) -> bool {
        let oldest = self.ages.all.first_key_value().map(|(_, &oldest)| oldest);
        oldest.is_some_and(|(replaced, key)| is_due(replaced) && self.shorten_history(key).is_ok())
    }

    fn shorten_history(&mut self, key: Key) -> Result<(), Refusal> {
        let record = *self.frontends.get(key).expect("a frontend's ages go with it");
        let mut sets: List = self.arena.list(record.history);
        sets.iter_mut().rev().find(|set| **set != Blob::NONE).into_iter().for_each(|last| *last = Blob::NONE);
        // With no cell for a shorter list, all of it goes.
        let shorter = Record { history: self.arena.put_list(sets).unwrap_or(Blob::NONE), ..record };
        let drafted = self.frontends.draft(shorter, &mut FxHashMap::default());
        if let Ok(id) = drafted {
            blobs(&shorter).into_iter().for_each(|blob| _ = self.arena.share(blob));
            self.expose();
            self.publish(id);
        }
        self.arena.release(shorter.history);
        drafted.map(drop)
    }
}
