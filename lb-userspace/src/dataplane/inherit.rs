//! What the serving generation knows and the plan does not: its Services' numbers, their room, and DSR's history.
//!
//! Its agent may still be changing it. So it is read when the new generation gets its plan, from which moment both
//! follow the same changes, and the numbers once more just before the hooks move.

use std::{collections::BTreeSet, net::SocketAddr, path::Path, sync::Arc};

use anyhow::Result;
use lb_common::plan::{Blob, Cell, Frontend};
use rustc_hash::FxHashMap;

use super::{PlanView, Reader, services::Legacy, tables::frontends::Key};

#[derive(Default)]
pub(super) struct Inheritance {
    /// By owner.
    pub legacies: FxHashMap<String, Legacy>,
    /// Each DSR frontend's sets, newest first.
    pub histories: FxHashMap<Key, Vec<Vec<Cell>>>,
}

pub(super) fn read(serving: &Path) -> Result<Inheritance> {
    let frontends = Reader::inspect(serving)?.read_frontends(|plan, frontend| {
        let history = frontend.has(Frontend::DSR).then(|| history(plan, frontend));
        (plan.note(frontend, Frontend::NOTE_OWNER), members(plan, frontend), history)
    })?;
    let mut inheritance = Inheritance::default();
    for (frontend, (owner, members, history)) in frontends {
        let legacy = inheritance.legacies.entry(owner).or_default();
        legacy.id = frontend.service;
        // A Service's frontends mostly have the same backends.
        let shared = legacy.room.values().take(8).find(|known| **known == members).cloned();
        legacy.room.insert(Key::of(&frontend), shared.unwrap_or(members));
        inheritance.histories.extend(history.map(|sets| (Key::of(&frontend), sets)));
    }
    Ok(inheritance)
}

/// The number of each owner's counters.
pub(super) fn numbers(serving: &Path) -> Result<FxHashMap<String, u32>> {
    let owners =
        Reader::inspect(serving)?.read_frontends(|plan, frontend| plan.note(frontend, Frontend::NOTE_OWNER))?;
    Ok(owners.into_iter().map(|(frontend, owner)| (owner, frontend.service)).collect())
}

fn members(plan: &mut PlanView, frontend: &Frontend) -> Arc<[SocketAddr]> {
    let sets = BTreeSet::from([frontend.internal.0, frontend.external.0, frontend.serving.0]);
    let all = sets.into_iter().flat_map(|set| plan.members(Blob(set))).map(|cell| SocketAddr::from(cell.endpoint));
    BTreeSet::from_iter(all).into_iter().collect()
}

fn history(plan: &mut PlanView, frontend: &Frontend) -> Vec<Vec<Cell>> {
    let sets = [frontend.external].into_iter().chain(plan.list(frontend.history));
    sets.filter(|&set| set != Blob::NONE).filter_map(|set| Some(plan.set(set)?.1)).collect()
}
