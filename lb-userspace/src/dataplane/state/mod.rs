//! The `state` folder: the maps that all generations share, and carrying them over to another size or layout.
//!
//! | Entry | Holds |
//! |---|---|
//! | `layout`, `seed` | Notes: the oldest layout that an agent must know to use all this, and the key of the node's hashes. |
//! | `flows`, `flows-next` | Notes: the [`Shape`] of the flow table, and of the one that its flows are moving to. |
//! | `flows-SHAPE/` | A flow table. |
//! | `NAME`, `NAME-SIZE`, `NAME-vN` | Any other map. Its size is named if that is a setting, and its version if above 1. |

mod carry;
mod migration;
mod notes;
mod shape;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use lb_common::{
    STATE_LAYOUT,
    express::lines_for,
    host::{Params, resize},
    table::{buckets_for, records_for},
    traffic::{MAX_CPUS, counts_for},
};
use tracing::warn;

pub use self::migration::Migration;
use self::shape::Shape;
use super::{
    flows,
    kernel::{
        Clock, Maps, Recipe,
        pinned::{self, Declaration, Scope},
    },
    pins::absent_is_fine,
};
use crate::config::{Settings, Tables};

const LAYOUT: &str = "layout";
const FLOWS: &str = "flows";
const FLOWS_NEXT: &str = "flows-next";

#[derive(Clone)]
pub(super) struct State {
    folder: PathBuf,
    seed: u64,
    /// This generation's flow table.
    table: Shape,
    source: Option<Source>,
    tables: Tables,
    cpus: u32,
}

/// The table that flows are to move from.
#[derive(Clone, Copy)]
struct Source {
    table: Shape,
    /// The move has begun already: an earlier agent ended during it.
    resumed: bool,
}

impl State {
    pub fn open(folder: &Path, settings: &Settings, serving: Option<&Path>) -> Result<Self> {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let wanted = Shape { flows: settings.tables.flows, layout: settings.state_layout };
        let layout: u32 = notes::settle(&folder.join(LAYOUT), wanted.layout)?;
        if !(1..=STATE_LAYOUT).contains(&layout) {
            bail!(
                "the maps pinned in {} have layout {layout}, and this version reads layouts up to {STATE_LAYOUT}. They \
                 are untouched and still serving. Run the version that made them with --state-layout={STATE_LAYOUT} \
                 first, or accept the loss of open connections and run `fairlead cleanup`",
                folder.display()
            );
        }
        let cpus = aya::util::nr_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))? as u32;
        let mut state = Self {
            folder: folder.into(),
            seed: notes::settle(&folder.join("seed"), rand::random())?,
            table: notes::settle(&folder.join(FLOWS), wanted)?,
            source: None,
            tables: settings.tables,
            // The release that layout 1 goes back to has counters for every CPU.
            cpus: if wanted.layout == 1 { cpus } else { cpus.min(MAX_CPUS) },
        };
        state.choose_table(wanted, serving)?;
        Ok(state)
    }

    /// Settles `table` and `source`.
    fn choose_table(&mut self, wanted: Shape, serving: Option<&Path>) -> Result<()> {
        let present = self.table;
        if let Some(next) = self.unfinished(present)? {
            if next != wanted {
                warn!("finishing the move to {next:#} first; restart the agent for {wanted:#}");
            }
            (self.table, self.source) = (next, Some(Source { table: present, resumed: true }));
            return Ok(());
        }
        if present == wanted {
            return Ok(());
        }
        if !self.maps_of(present).path(pinned::FLOW_RESIZE.name).exists() {
            notes::write(&self.folder.join(FLOWS), wanted)?;
            self.table = wanted;
            return Ok(());
        }
        let established = serving.and_then(|serving| self.established(present, serving).ok()).unwrap_or(0);
        self.table = wanted;
        if wanted.flows < present.flows && established > wanted.flows {
            let (kept, asked) = (present.flows, wanted.flows);
            warn!("keeping the table of {kept} flows: {established} are established, more than the {asked} asked for");
            self.table.flows = kept;
        }
        self.source = (self.table != present).then_some(Source { table: present, resumed: false });
        Ok(())
    }

    /// The table that flows have begun to move to from `present`.
    fn unfinished(&self, present: Shape) -> Result<Option<Shape>> {
        let has_begun = |&next: &Shape| {
            let phase = pinned::FLOW_RESIZE.whole(&self.maps_of(next));
            next != present && phase.is_ok_and(|phase| phase.values()[0].get() != resize::ATTACHING)
        };
        Ok(notes::read(&self.folder.join(FLOWS_NEXT))?.filter(has_begun))
    }

    /// Whether flows have moved, or begun to, in a way that this generation does not know of.
    pub fn is_outdated(&self) -> bool {
        let expected = match self.source {
            Some(Source { table, resumed }) => (table, resumed.then_some(self.table)),
            None => (self.table, None),
        };
        let found = |present| Some((present, self.unfinished(present).ok()?));
        notes::read(&self.folder.join(FLOWS)).ok().flatten().and_then(found) != Some(expected)
    }

    pub fn has_flows_to_move(&self) -> bool {
        self.source.is_some()
    }

    pub fn forget_source(&mut self) {
        self.source = None;
    }

    /// A table that is to replace another gets its folder only once its generation is being attached.
    fn is_recorded(&self) -> bool {
        self.source.is_none_or(|source| source.resumed)
    }

    fn maps_of(&self, table: Shape) -> Maps {
        Maps::at(self.folder.join(table.folder()))
    }

    fn established(&self, table: Shape, serving: &Path) -> Result<u32> {
        let census = flows::census(&self.maps_of(table), Clock::open(serving)?.now()?)?;
        Ok(census.live - census.evictable)
    }

    /// The maps whose size is a setting.
    fn sizes(&self) -> [(&'static str, u32); 2] {
        let counts = counts_for(self.tables.services, self.cpus);
        [(pinned::AFFINITIES.name, self.tables.affinities), (pinned::TRAFFIC.name, counts)]
    }

    /// A map that differs in size or version has another pin, so the serving programs keep theirs.
    fn pin_name(&self, map: &Declaration) -> String {
        let size = self.sizes().into_iter().find(|size| size.0 == map.name).map(|(_, size)| format!("-{size}"));
        let version = (map.version > 1).then(|| format!("-v{}", map.version));
        [map.name.to_string()].into_iter().chain(size).chain(version).collect()
    }

    /// Adds the shared maps to a recipe.
    pub fn contribute(&self, recipe: &mut Recipe) -> Result<()> {
        let (records, lines) = (records_for(self.table.flows), lines_for(self.table.flows));
        recipe.params = Params {
            seed: self.seed,
            cpus: self.cpus,
            flow_records: records,
            flow_buckets: buckets_for(self.table.flows),
            express_lines: lines,
            ..recipe.params
        };
        let table_sizes = [
            (pinned::FLOW_INDEX.name, buckets_for(self.table.flows)),
            (pinned::FLOW_RECORDS.name, records),
            (pinned::FLOW_UPPER.name, records),
            (pinned::FLOW_DETAILS.name, records),
            (pinned::EXPRESS.name, lines),
        ];
        // A part that the layout lacks keeps its one entry, so the programs find nothing in it.
        let in_layout = |&(name, _): &(&str, u32)| self.table.parts().any(|part| part == name);
        recipe.sizes.extend(table_sizes.into_iter().filter(in_layout).chain(self.sizes()));
        let online = aya::util::online_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))?;
        recipe.sizes.extend(small_lru_sizes(online.len() as u32));
        recipe.shared.extend(pinned::in_scope(Scope::Node).map(|map| (map.name, self.folder.join(self.pin_name(map)))));
        if self.is_recorded() {
            let table = self.maps_of(self.table);
            fs::create_dir_all(table.folder())?;
            recipe.shared.extend(self.table.parts().map(|name| (name, table.path(name))));
        }
        if let Some(Source { table, .. }) = self.source {
            let old = self.maps_of(table);
            recipe.params.old_records = pinned::FLOW_RECORDS.capacity(&old)?;
            recipe.params.old_buckets = pinned::FLOW_INDEX.capacity(&old)?;
            // The old table's parts are declared in the same order as the table's own.
            let parts = pinned::in_scope(Scope::OldTable).zip(pinned::in_scope(Scope::Table));
            let parts = parts.filter(|(_, part)| part.version <= table.layout);
            recipe.shared.extend(parts.map(|(alias, part)| (alias.name, old.path(part.name))));
        }
        Ok(())
    }

    /// Nothing here keeps an agent of the older layout from carrying on, should this one die.
    pub fn before_attach(&self, maps: &Maps, serving: Option<&Maps>) -> Result<()> {
        if !self.is_recorded() {
            let table = self.maps_of(self.table);
            absent_is_fine(fs::remove_dir_all(table.folder()))?;
            fs::create_dir(table.folder())?;
            for name in self.table.parts() {
                maps.data(name)?.pin(table.path(name))?;
            }
        }
        serving.map_or(Ok(()), |serving| carry::all(serving, maps))
    }
}

/// On Linux 6.1 each CPU sets 128 of an LRU map's entries aside, and a map with none left evicts live ones.
fn small_lru_sizes(cpus: u32) -> [(&'static str, u32); 5] {
    [
        pinned::FRAGMENTS.declared(),
        pinned::UDP_SOCKETS.declared(),
        pinned::POD_SOCKETS.declared(),
        pinned::EXEMPT_SOCKETS.declared(),
        pinned::TRACES.declared(),
    ]
    .map(|(name, entries)| (name, entries.max(entries / 2 + 128 * cpus)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_lru_maps_grow_with_the_cpus() {
        assert_eq!(small_lru_sizes(2).map(|size| size.1), [8192, 16_384, 4096, 1024, 1024]);
        assert_eq!(small_lru_sizes(256).map(|size| size.1 - 256 * 128), [4096, 8192, 2048, 512, 512]);
    }
}
