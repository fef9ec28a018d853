//! Where each CPU counts each Service's traffic.
//!
//! The kernel's per-CPU array reaches a value through a pointer, which with thousands of Services is a second cache miss
//! on every packet. This is a plain array of pages, each holding one CPU's counts of one [`Row`] for 256 Services.

use bytemuck::Zeroable;

use crate::shared::Shared64;

/// The most CPUs that get counts of their own. Any more share them, or the array would take a MiB for each.
#[doc(hidden)]
pub const MAX_CPUS: u32 = 64;

const PAGE: u32 = 256;
const ROWS: u32 = 3;

#[derive(Zeroable)]
#[repr(C)]
pub struct Count {
    pub events: Shared64,
    pub bytes: Shared64,
}

/// What is counted. The first two are the sides of a flow.
#[derive(Clone, Copy)]
pub struct Row(pub u32);

impl Row {
    pub const REQUESTS: Self = Self(0);
    pub const REPLIES: Self = Self(1);
    pub const FLOWS: Self = Self(2);
    pub const ALL: [Self; ROWS as usize] = [Self::REQUESTS, Self::REPLIES, Self::FLOWS];
}

/// The length of an array for the Services numbered up to `last`.
pub const fn counts_for(last: u32, cpus: u32) -> u32 {
    (last / PAGE + 1).saturating_mul(cpus * ROWS * PAGE)
}

#[inline(always)]
pub const fn position(service: u32, row: Row, cpu: u32, cpus: u32) -> u32 {
    ((service / PAGE * cpus + cpu) * ROWS + row.0) * PAGE + service % PAGE
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::collections::HashMap;

    use super::*;

    #[test]
    fn every_count_has_its_own_place_in_a_cache_line_of_one_cpu() {
        for (last, cpus) in [(1, 1), (255, 2), (256, 3), (1000, 7)] {
            let (mut places, mut lines) = (HashMap::new(), HashMap::new());
            for (service, cpu) in (0..=last).flat_map(|service| (0..cpus).map(move |cpu| (service, cpu))) {
                for at in Row::ALL.map(|row| position(service, row, cpu, cpus)) {
                    assert!(at < counts_for(last, cpus));
                    assert_eq!(places.insert(at, service), None);
                    assert_eq!(*lines.entry(at as usize * size_of::<Count>() / 64).or_insert(cpu), cpu);
                }
            }
        }
    }
}
