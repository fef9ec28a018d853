//! How full the tables are.

use anyhow::Result;
use lb_common::memory::Affinity;
use serde::Serialize;

use super::census::Census;
use crate::dataplane::{Ledger, Reader, flows, kernel::pinned};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct TableUse {
    pub name: &'static str,
    pub entries: u32,
    pub capacity: u32,
    /// Of the flows: those that would give way to a newcomer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evictable: Option<u32>,
}

impl TableUse {
    fn new(name: &'static str, entries: u32, capacity: u32) -> Self {
        Self { name, entries, capacity, evictable: None }
    }
}

pub fn table_use(reader: &Reader) -> Result<Vec<TableUse>> {
    let census = Census::take(reader)?;
    Ok([&of_traffic(reader, &census)?[..], &of_plan(reader, &census)?].concat())
}

pub(super) fn of_plan(reader: &Reader, census: &Census) -> Result<[TableUse; 4]> {
    let ledger = Ledger::read(reader.maps())?;
    // Entry zero of an array stands for none.
    let (frontends, arena) =
        (pinned::FRONTENDS.capacity(reader.maps())? - 1, pinned::ARENA.capacity(reader.maps())? - 1);
    Ok([
        TableUse::new("services", census.services.len() as u32, ledger.service_limit),
        TableUse::new("endpoints", ledger.endpoints, ledger.endpoint_limit),
        TableUse::new("frontends", census.frontends, frontends),
        TableUse::new("arena", ledger.arena_cells, arena),
    ])
}

/// The tables that the programs fill. Nothing sweeps them, so each entry has to be looked at.
pub(super) fn of_traffic(reader: &Reader, census: &Census) -> Result<[TableUse; 2]> {
    Ok([flows(reader)?, affinities(reader, census)?])
}

pub(super) fn flows(reader: &Reader) -> Result<TableUse> {
    let flows::Census { live, evictable } = flows::census(reader.maps(), reader.now()?)?;
    // The inverse of `records_for`.
    let records = reader.params().flow_records;
    Ok(TableUse { evictable: Some(evictable), ..TableUse::new("flows", live, records - records / 9) })
}

fn affinities(reader: &Reader, census: &Census) -> Result<TableUse> {
    let (now, mut live) = (reader.now()?, 0);
    if !census.affinity_groups.is_empty() {
        pinned::AFFINITIES.entries(reader.maps(), |key, affinity| {
            let timeout = census.affinity_groups.get(&key.group);
            live += u32::from(timeout.is_some_and(|&timeout| holds(affinity, timeout, now)));
        })?;
    }
    Ok(TableUse::new("affinities", live, pinned::AFFINITIES.capacity(reader.maps())?))
}

/// Whether an affinity is still in force. It may have been used since `now` was read.
pub(super) fn holds(affinity: &Affinity, timeout: u32, now: u64) -> bool {
    i64::from((now as u32).wrapping_sub(affinity.used) as i32) < i64::from(timeout)
}

#[cfg(test)]
mod tests {
    use lb_common::table::records_for;

    #[test]
    fn the_size_of_the_flow_table_follows_from_its_records() {
        for flows in (0..100).chain([512_000, 16_000_007]) {
            assert_eq!(records_for(flows) - records_for(flows) / 9, flows);
        }
    }
}
