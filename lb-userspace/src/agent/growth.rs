//! Replacing full plan tables with larger ones, by a new generation.

use std::time::{Duration, Instant};

use anyhow::Result;
use tracing::info;

use super::Agent;
use crate::dataplane::Capacity;

/// How long after a load has failed, for lack of memory say, the tables stay as they are.
const PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Growth {
    /// What the next load asks for.
    pub capacity: Capacity,
    pub failed: Option<Instant>,
}

impl Agent {
    /// Starts a load if the newest generation's tables are too small, and may be larger.
    pub(super) fn grow_if_full(&mut self) -> Result<()> {
        let may_load = !self.gave_way && self.growth.failed.is_none_or(|failed| failed.elapsed() >= PAUSE);
        let Some(newest) = self.next.as_ref().or(self.active.as_ref()).filter(|_| may_load) else { return Ok(()) };
        let Some(better) = newest.datapath.better_capacity() else {
            self.active
                .iter_mut()
                .filter(|_| self.next.is_some())
                .for_each(|active| active.datapath.forget_lack_of_room());
            return Ok(());
        };
        let grows = better != newest.datapath.capacity();
        self.generations().filter(|_| grows).for_each(|loaded| loaded.datapath.forget_lack_of_room());
        if self.loading.is_none() {
            info!(frontends = better.records, arena = better.cells, "the plan needs more room; loading new tables");
            self.growth.capacity = better;
            self.start_loading()?;
        }
        Ok(())
    }
}
