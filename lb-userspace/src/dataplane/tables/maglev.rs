//! The consistent hash of Maglev, with weights.
//!
//! Each backend has its own order of preference over a table's rows, and they take turns at claiming a free one.
//! Every node must build the same table from the same backends, so nothing here may change between versions.

use std::{cmp::Reverse, collections::BinaryHeap};

use lb_common::{
    hash::{CLUSTER_SEED, Hash},
    plan::REFUSED_ROW,
    tuple::{Endpoint, Kind},
};

use crate::plan::Backend;

/// The most backends for each prime size. A change of size moves most flows, so the steps are few.
const SIZES: [(usize, u32); 4] = [(12, 509), (160, 8191), (2000, 65_521), (REFUSED_ROW as usize, 524_287)];

/// A table grows until the smallest share has this many rows, but to no more than the third size.
const LEAST_ROWS: u64 = 4;

struct Claimant {
    value: u16,
    row: u32,
    stride: u32,
    /// The time between its turns.
    interval: u64,
}

pub fn size(backends: &[Backend], refused_weight: u32) -> Option<u32> {
    let weights = backends.iter().map(|backend| backend.weight).chain([refused_weight]).filter(|&weight| weight > 0);
    let (total, smallest) = (weights.clone().map(u64::from).sum::<u64>(), weights.min()?);
    let wanted = (total * LEAST_ROWS / u64::from(smallest)).min(SIZES[2].1.into());
    let fits = |&(most, size): &(usize, u32)| (1..=most).contains(&backends.len()) && u64::from(size) >= wanted;
    SIZES.into_iter().find(fits).map(|(_, size)| size)
}

/// Each row's backend, by position. Empty when there are no backends, or too many to number.
pub fn table(backends: &[Backend], refused_weight: u32) -> Vec<u16> {
    let Some(size) = size(backends, refused_weight) else { return Vec::new() };
    let refused = (refused_weight > 0).then_some((REFUSED_ROW, Endpoint::default(), refused_weight));
    let shares = backends.iter().zip(0..).map(|(backend, value)| (value, backend.address.into(), backend.weight));
    let mut claimants: Vec<_> = (shares.chain(refused))
        .map(|(value, endpoint, weight)| {
            let hash = Hash::frontend(CLUSTER_SEED, &endpoint.address, endpoint.port, Kind::new(true, 0));
            let stride = 1 + hash.with(1, 0).with(0, 0).below(size - 1);
            Claimant { value, row: hash.below(size), stride, interval: (1 << 43) / u64::from(weight.max(1)) }
        })
        .collect();
    // A first turn after half an interval rounds each share to the nearest row.
    let mut turns: BinaryHeap<_> =
        claimants.iter().enumerate().map(|(index, it)| Reverse((it.interval / 2, index))).collect();
    let mut rows = vec![None; size as usize];
    for _ in 0..size {
        let Some(mut turn) = turns.peek_mut() else { break };
        let claimant = &mut claimants[turn.0.1];
        while rows[claimant.row as usize].is_some() {
            claimant.row = (claimant.row + claimant.stride) % size;
        }
        rows[claimant.row as usize] = Some(claimant.value);
        turn.0.0 += claimant.interval;
    }
    rows.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn backends(weights: impl IntoIterator<Item = u32>) -> Vec<Backend> {
        let address = |n: u32| (Ipv4Addr::from_bits(0x0af4_0000 + n), 8080).into();
        (0..)
            .zip(weights)
            .map(|(n, weight)| Backend { address: address(n), local: false, weight, node_address: None })
            .collect()
    }

    fn share(rows: &[u16], value: u16) -> f64 {
        rows.iter().filter(|&&row| row == value).count() as f64 / rows.len() as f64
    }

    #[test]
    fn shares_are_within_five_percent_of_even() {
        for count in [1, 2, 3, 12, 13, 100, 160, 161, 2000, 5000] {
            let rows = table(&backends(vec![1; count]), 0);
            let mut held = vec![0; count];
            rows.iter().for_each(|&row| held[usize::from(row)] += 1);
            let even = rows.len() as f64 / count as f64;
            assert!(held.iter().all(|&held| (f64::from(held) / even - 1.0).abs() < 0.05), "{count} backends");
        }
    }

    #[test]
    fn removing_one_of_a_hundred_moves_under_three_percent_of_the_rest() {
        let all = backends([1; 100]);
        let before = table(&all, 0);
        for removed in (0..100).step_by(7) {
            let mut rest = all.clone();
            let gone = rest.remove(removed);
            let pairs =
                before.iter().zip(table(&rest, 0)).map(|(&old, new)| (all[usize::from(old)], rest[usize::from(new)]));
            let others: Vec<_> = pairs.filter(|(old, _)| *old != gone).collect();
            let moved = others.iter().filter(|(old, new)| old != new).count() as f64 / others.len() as f64;
            assert!(moved < 0.03, "removing backend {removed} moved {moved}");
        }
    }

    #[test]
    fn weights_and_the_refused_share_divide_the_rows() {
        let rows = table(&backends([600, 100, 100]), 200);
        for (value, expected) in [(0, 0.6), (1, 0.1), (2, 0.1), (REFUSED_ROW, 0.2)] {
            assert!((share(&rows, value) - expected).abs() < 0.003, "{value} has {}", share(&rows, value));
        }
    }

    #[test]
    fn a_small_canary_gets_its_share() {
        let rows = table(&backends([[199; 6], [1; 6]].concat()), 0);
        let canary: f64 = (6..12).map(|value| share(&rows, value)).sum();
        assert!((0.0045..0.0055).contains(&canary), "{canary}");
    }

    /// Nodes of different versions must agree.
    #[test]
    fn the_table_is_fixed() {
        assert_eq!(table(&backends([1, 1, 2]), 0)[..12], [2, 0, 2, 1, 0, 1, 0, 1, 2, 2, 2, 0]);
    }
}
