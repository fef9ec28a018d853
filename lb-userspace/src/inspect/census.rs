//! The published frontends in brief. It maps no table whole, since that would count against the agent's memory.

use std::collections::BTreeMap;

use anyhow::Result;
use lb_common::{
    index::Entry,
    plan::{Blob, Cell, Frontend, List},
};
use rustc_hash::FxHashMap;

use crate::dataplane::{
    Reader,
    kernel::{PlainArray, pinned},
    read_text,
};

/// Two names of 253 bytes and a kind take fewer.
const OWNER_CELLS: u32 = 32;

#[derive(Default)]
pub(super) struct Census {
    /// Entries of the index, those for whole addresses among them.
    pub frontends: u32,
    /// The notes of one frontend of each Service, by its number.
    pub services: BTreeMap<u32, Blob>,
    /// Each affinity group's timeout, in ticks.
    pub affinity_groups: FxHashMap<u32, u32>,
}

impl Census {
    pub fn take(reader: &Reader) -> Result<Self> {
        let mut ids = Vec::new();
        pinned::FRONTEND_INDEX.windows(reader.maps(), u32::MAX, |_, buckets| {
            for bucket in buckets {
                let entries = bucket.0.iter().map(|slot| Entry(slot.get())).take_while(|&entry| entry != Entry::UNUSED);
                ids.extend(entries.filter(|entry| !entry.is_free()).map(Entry::value));
            }
        })?;
        ids.sort_unstable();
        let mut census = Self { frontends: ids.len() as u32, ..Self::default() };
        let (end, mut ids) = (ids.last().map_or(0, |last| last + 1), ids.into_iter().peekable());
        pinned::FRONTENDS.windows(reader.maps(), end, |first, records| {
            while let Some(id) = ids.next_if(|id| id - first < records.len() as u32) {
                let record = records[(id - first) as usize];
                if record.service != 0 {
                    census.services.insert(record.service, record.note);
                }
                if record.affinity != 0 {
                    census.affinity_groups.insert(record.affinity_group, record.affinity);
                }
            }
        })?;
        Ok(census)
    }
}

/// Reads the owner's name from a frontend's notes, by system calls.
pub(super) fn owner(arena: &PlainArray<Cell>, notes: Blob) -> Option<String> {
    let text = bytemuck::cast::<Cell, List>(arena.get(&notes.0, 0).ok()?.0)[Frontend::NOTE_OWNER];
    let mut cells = Vec::new();
    for index in text.0..text.0.saturating_add(OWNER_CELLS) {
        cells.push(arena.get(&index, 0).ok()?.0);
        if let Some(name) = read_text(&cells) {
            return Some(name);
        }
    }
    None
}
