//! Finishing a change of the shared maps, once every hook runs the generation that knows both the old and the new.
//!
//! Each step can be repeated, and an agent that finds `flows-next` in use resumes from there.

use std::{fs, io};

use anyhow::{Context, Result};
use lb_common::host::resize;
use tracing::info;

use super::{FLOWS, FLOWS_NEXT, LAYOUT, Shape, State, notes};
use crate::dataplane::{
    flows::{self, FlowTable},
    kernel::{
        Clock, Maps, Rcu,
        pinned::{self, Scope},
    },
    resize::move_flows,
};

/// The work, which may be done on another thread. Only the agent that has the hooks may run it.
pub struct Migration {
    state: State,
    generation: std::path::PathBuf,
}

impl State {
    pub fn migration(&self, generation: &std::path::Path) -> Migration {
        Migration { state: self.clone(), generation: generation.into() }
    }
}

impl Migration {
    pub fn run(self) -> Result<()> {
        let State { folder, table, source, .. } = &self.state;
        if let Some(source) = source {
            // From here on, an agent that knows only one of the two layouts must keep out.
            notes::write(&folder.join(LAYOUT), table.layout.max(source.table.layout))?;
            notes::write(&folder.join(FLOWS_NEXT), table)?;
            self.move_flows(source.table)?;
            notes::write(&folder.join(FLOWS), table)?;
        }
        self.prune().context("cannot remove the maps that were replaced")?;
        notes::write(&folder.join(LAYOUT), table.layout)
    }

    fn move_flows(&self, source: Shape) -> Result<()> {
        let State { table, seed, .. } = self.state;
        // Through the state's own pin: were the table not recorded there, it must not come into use.
        let phase = pinned::FLOW_RESIZE.whole(&self.state.maps_of(table))?;
        let phase = &phase.values()[0];
        if phase.get() == resize::DONE {
            return Ok(());
        }
        let maps = Maps::of(&self.generation);
        let (from, to) = (FlowTable::open(&maps, flows::OLD, seed)?, FlowTable::open(&maps, flows::MAIN, seed)?);
        let (mut rcu, clock) = (Rcu::open(&maps)?, Clock::open(&self.generation)?);
        phase.set(resize::COPYING);
        // No program is still opening a flow in the old table.
        rcu.synchronize()?;
        let lost = move_flows(&from, &to, clock.now()?);
        phase.set(resize::DONE);
        info!(from = source.flows, to = table.flows, layout = table.layout, lost, "resized the flow table");
        Ok(())
    }

    fn prune(&self) -> io::Result<()> {
        let mut kept: Vec<_> = pinned::in_scope(Scope::Node).map(|map| self.state.pin_name(map)).collect();
        kept.push(self.state.table.folder());
        for entry in fs::read_dir(&self.state.folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let is_replaced = name.contains('-') || pinned::ALL.iter().any(|map| map.name == name);
            if is_replaced && !kept.contains(&name) {
                if entry.file_type()?.is_dir() {
                    fs::remove_dir_all(entry.path())
                } else {
                    fs::remove_file(entry.path())
                }?;
            }
        }
        Ok(())
    }
}
