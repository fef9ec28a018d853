//! The room that an owner has in the tables, and how much of a larger plan fits in it.

use std::{net::SocketAddr, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};

use super::tables::{frontends::Key, stage::key};
use crate::plan::{Choice, Frontend, ServicePlan};

/// Each frontend's backends, sorted.
pub(super) type Room = FxHashMap<Key, Arc<[SocketAddr]>>;

pub(super) fn room_of(plan: &ServicePlan) -> Room {
    plan.frontends.iter().map(|frontend| (key(frontend), frontend.serving.clone())).collect()
}

/// How many frontends there are, and backends in all, given each one's backends.
pub(super) fn size<'a>(frontends: impl Iterator<Item = &'a Arc<[SocketAddr]>>) -> (usize, usize) {
    frontends.fold((0, 0), |sum, backends| (sum.0 + 1, sum.1 + backends.len()))
}

/// The endpoints that a plan counts for: those of each port and family, however many frontends lead to them.
pub(super) fn endpoints(plan: &ServicePlan) -> usize {
    let mut seen = FxHashSet::default();
    let distinct =
        |frontend: &&Frontend| seen.insert((frontend.port_name.clone(), frontend.protocol, frontend.address.is_ipv6()));
    plan.frontends.iter().filter(distinct).map(|frontend| frontend.serving.len()).sum()
}

/// The plan's frontends that exist, with as many backends as before.
pub(super) fn within(room: &Room, plan: &ServicePlan) -> ServicePlan {
    // Frontends share their lists, and must go on doing so.
    let mut narrowed = FxHashMap::default();
    let fitted = |frontend: &Frontend| {
        let before = room.get(&key(frontend))?;
        let lists =
            ([&frontend.internal, &frontend.external].map(Arc::as_ptr), [&frontend.serving, before].map(Arc::as_ptr));
        let Frontend { internal, external, serving, .. } =
            narrowed.entry(lists).or_insert_with(|| narrow(frontend, before)).clone();
        Some(Frontend { internal, external, serving, ..frontend.clone() })
    };
    ServicePlan { frontends: plan.frontends.iter().filter_map(fitted).collect(), ..plan.clone() }
}

/// Keeps a backend for each kind of client first, then those that take new connections, and the old before the new.
fn narrow(frontend: &Frontend, before: &[SocketAddr]) -> Frontend {
    let choices = [&frontend.internal, &frontend.external];
    let is_new = |address: &SocketAddr| before.binary_search(address).is_err();
    let firsts = choices.map(|choice| choice.backends.iter().map(|backend| backend.address).min_by_key(is_new));
    let mut serving = frontend.serving.to_vec();
    serving.sort_by_cached_key(|&address| {
        (!firsts.contains(&Some(address)), !choices.iter().any(|choice| choice.has(address)), is_new(&address))
    });
    serving.truncate(before.len());
    serving.sort_unstable();
    let narrowed = |choice: &Arc<Choice>| {
        let kept = choice.backends.iter().filter(|backend| serving.binary_search(&backend.address).is_ok());
        Arc::new(Choice { backends: kept.copied().collect(), ..Choice::clone(choice) })
    };
    let internal = narrowed(choices[0]);
    let external = if Arc::ptr_eq(choices[0], choices[1]) { internal.clone() } else { narrowed(choices[1]) };
    Frontend { internal, external, serving: serving.into(), ..frontend.clone() }
}
