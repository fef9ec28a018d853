//! Filling a shared map from the one that it replaces, when its size or its version has changed.
//!
//! This happens just before the hooks move, and only writes the new map, so an agent that dies here has changed nothing.
//! What the old programs write in the milliseconds between is not carried.

use anyhow::{Context, Result};

use crate::dataplane::kernel::{Maps, Plain, pinned};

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

/// A count's position does not depend on the array's size.
fn traffic(from: &Maps, to: &Maps) -> Result<()> {
    let (old, new) = (pinned::TRAFFIC.whole(from)?, pinned::TRAFFIC.whole(to)?);
    for (old, new) in old.values().iter().zip(new.values()) {
        new.events.set(old.events.get());
        new.bytes.set(old.bytes.get());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use lb_common::{PLAN_LAYOUT, STATE_LAYOUT};

    use super::*;
    use crate::dataplane::kernel::pinned::Scope;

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
