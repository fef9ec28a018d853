//! Filling a shared map from the one that it replaces, when its size or its version has changed.
//!
//! This happens just before the hooks move, and only writes the new map, so an agent that dies here has changed nothing.
//! What the old programs write in the milliseconds between is not carried.

use anyhow::{Context, Result};
use lb_common::{
    host::Params,
    traffic::{Count, Row, counts_for, position},
};

use crate::dataplane::kernel::{Maps, Plain, PlainArray, pinned};

/// Reads the serving generation's map, of whichever version, and writes the new generation's.
type Carrier = fn(&Maps, &Maps) -> Result<()>;

const CARRIERS: [(&str, Carrier); 2] = [(pinned::AFFINITIES.name, affinities), (pinned::TRAFFIC.name, traffic)];

pub fn all(from: &Maps, to: &Maps) -> Result<()> {
    for (name, carry) in CARRIERS {
        let id = |maps: &Maps| Some(maps.data(name).ok()?.info().ok()?.id());
        if id(from).is_some_and(|old| id(to) != Some(old)) {
            carry(from, to).with_context(|| format!("cannot carry {name} over"))?;
        }
    }
    Ok(())
}

fn affinities(from: &Maps, to: &Maps) -> Result<()> {
    let (mut new, mut outcome) = (pinned::AFFINITIES.open(to)?, Ok(()));
    pinned::AFFINITIES.entries(from, |&key, &affinity| {
        if let Err(error) = new.insert(Plain(key), Plain(affinity), 0) {
            outcome = Err(error);
        }
    })?;
    Ok(outcome?)
}

fn traffic(from: &Maps, to: &Maps) -> Result<()> {
    let cpus = |maps: &Maps| anyhow::Ok(maps.typed::<PlainArray<Params>>("PARAMS")?.get(&0, 0)?.0.cpus);
    let (old, new) = (pinned::TRAFFIC.whole(from)?, pinned::TRAFFIC.whole(to)?);
    copy_counts((old.values(), cpus(from)?), (new.values(), cpus(to)?));
    Ok(())
}

/// Each array comes with the CPUs that it has counts for.
fn copy_counts((old, old_cpus): (&[Count], u32), (new, new_cpus): (&[Count], u32)) {
    let has = |service| {
        counts_for(service, old_cpus) as usize <= old.len() && counts_for(service, new_cpus) as usize <= new.len()
    };
    for (service, row) in
        (0..).take_while(|&service| has(service)).flat_map(|service| Row::ALL.map(|row| (service, row)))
    {
        for cpu in 0..new_cpus {
            let merged = (cpu..old_cpus).step_by(new_cpus as usize);
            let merged = merged.map(|cpu| &old[position(service, row, cpu, old_cpus) as usize]);
            let count = &new[position(service, row, cpu, new_cpus) as usize];
            count.events.set(merged.clone().map(|count| count.events.get()).sum());
            count.bytes.set(merged.map(|count| count.bytes.get()).sum());
        }
    }
}

#[cfg(test)]
mod tests {
    use lb_common::{PLAN_LAYOUT, STATE_LAYOUT};

    use super::*;
    use crate::dataplane::kernel::pinned::Scope;

    #[test]
    fn counts_survive_a_change_in_the_number_of_cpus_that_have_their_own() {
        let array = |cpus| Vec::from_iter((0..counts_for(300, cpus)).map(|_| <Count as bytemuck::Zeroable>::zeroed()));
        let (many, few, again) = (array(7), array(3), array(7));
        (0..7).for_each(|cpu| many[position(300, Row::REPLIES, cpu, 7) as usize].bytes.set(1 << cpu));
        copy_counts((&many, 7), (&few, 3));
        copy_counts((&few, 3), (&again, 7));
        for (counts, cpus) in [(few, 3), (again, 7)] {
            let own = (0..cpus).map(|cpu| counts[position(300, Row::REPLIES, cpu, cpus) as usize].bytes.get());
            assert_eq!((own.sum(), counts.iter().map(|count| count.bytes.get()).sum()), (127, 127));
        }
    }

    #[test]
    fn each_version_has_its_layout_and_its_way_over() {
        let newest = |scopes: &[Scope]| {
            pinned::ALL.iter().filter(|map| scopes.contains(&map.scope)).map(|map| map.version).max()
        };
        assert_eq!(newest(&[Scope::Table, Scope::Node]), Some(STATE_LAYOUT));
        assert_eq!(newest(&[Scope::Generation]), Some(PLAN_LAYOUT));
        for map in pinned::in_scope(Scope::Node).filter(|map| map.version > 1) {
            assert!(CARRIERS.iter().any(|carrier| carrier.0 == map.name), "{} has no carrier", map.name);
        }
        for (alias, part) in pinned::in_scope(Scope::OldTable).zip(pinned::in_scope(Scope::Table)) {
            assert_eq!((alias.name.replace("OLD_", "FLOW_"), alias.version), (part.name.into(), part.version));
        }
    }
}
