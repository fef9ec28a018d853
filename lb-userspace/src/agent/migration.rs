//! Moving the flows to a new generation's table, beside the loop, once no hook runs programs that do not know it.

use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};

use super::Agent;
use crate::dataplane::pins::Lock;

/// How far the active generation is with the shared maps.
#[derive(Default)]
pub(super) enum Migrating {
    #[default]
    NotBegun,
    /// The lock keeps any agent from loading a generation meanwhile.
    Running {
        thread: JoinHandle<Result<()>>,
        _generations: Lock,
    },
    Done,
}

impl Agent {
    pub(super) fn is_moving_flows(&self) -> bool {
        self.active.as_ref().is_some_and(|active| matches!(active.migrating, Migrating::Running { .. }))
    }

    /// Begins or ends the move, if it is time to. Returns whether it has just ended.
    pub(super) fn follow_migration(&mut self) -> Result<bool> {
        let Some(active) = self.active.as_mut().filter(|_| self.turn.is_mine()) else { return Ok(false) };
        let outcome = match std::mem::take(&mut active.migrating) {
            Migrating::NotBegun if active.datapath.has_flows_to_move() => {
                let behind = self.devices.behind(&self.pins, active.generation.path());
                let wait = |name| format!("the flow table keeps its size and layout while {name} runs older programs");
                self.report.warn("migration", behind.as_ref().map(wait));
                if behind.is_none()
                    && let Some(generations) = self.pins.try_lock_generations()?
                {
                    let migration = active.datapath.migration();
                    let thread = thread::Builder::new().name("fairlead-move".into()).spawn(|| migration.run());
                    let thread = thread.context("cannot start a thread")?;
                    active.migrating = Migrating::Running { thread, _generations: generations };
                }
                return Ok(false);
            }
            Migrating::NotBegun => match self.pins.try_lock_generations()? {
                Some(_generations) => active.datapath.migration().run(),
                None => return Ok(false),
            },
            Migrating::Running { thread, .. } if thread.is_finished() => {
                thread.join().unwrap_or_else(|_| Err(anyhow!("moving the flows panicked")))
            }
            unchanged => {
                active.migrating = unchanged;
                return Ok(false);
            }
        };
        active.migrating = Migrating::Done;
        active.datapath.end_migration(outcome);
        Ok(true)
    }
}
