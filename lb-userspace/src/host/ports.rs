//! Which source ports SNAT may use.

use std::{io, ops::RangeInclusive};

use crate::sys::sysctl;

/// Used when the node leaves no port free. The datapath then keeps clear of the host's own connections tuple by tuple.
pub const SHARED_SNAT_PORTS: RangeInclusive<u16> = 57344..=65535;
/// The datapath has room for this many ranges.
const MAX_RANGES: usize = 4;
/// Fewer free ports than this count as none: `1024 65000` would otherwise cap each backend at 535 connections.
const MIN_PORTS: usize = 1024;

/// How the node hands out local ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ports {
    pub ephemeral: RangeInclusive<u16>,
    pub reserved: Vec<RangeInclusive<u16>>,
}

impl Ports {
    pub fn read() -> io::Result<Self> {
        let (range, reserved) = ("net.ipv4.ip_local_port_range", "net.ipv4.ip_local_reserved_ports");
        Self::parse(&sysctl::read(range)?, &sysctl::read(reserved)?)
            .ok_or_else(|| io::Error::other(format!("{range} or {reserved} does not hold ports")))
    }

    pub(super) fn parse(range: &str, reserved: &str) -> Option<Self> {
        let span = |(first, last): (&str, &str)| Some(first.trim().parse().ok()?..=last.trim().parse().ok()?);
        let reserved = reserved.split(',').filter(|item| !item.is_empty());
        Some(Self {
            ephemeral: span(range.split_once(char::is_whitespace)?)?,
            reserved: reserved.map(|item| span(item.split_once('-').unwrap_or((item, item)))).collect::<Option<_>>()?,
        })
    }

    /// The largest runs of ports that neither the node nor a NodePort can take, in order. `None` if too few are left.
    pub fn free(&self, node_ports: &RangeInclusive<u16>) -> Option<Vec<RangeInclusive<u16>>> {
        let mut free = vec![true; 1 << 16];
        let mut mark =
            |ports: &RangeInclusive<u16>, value| ports.clone().for_each(|port| free[usize::from(port)] = value);
        mark(&self.ephemeral, false);
        self.reserved.iter().for_each(|ports| mark(ports, true));
        mark(node_ports, false);

        let mut runs: Vec<RangeInclusive<u16>> = Vec::new();
        for port in (1024..=u16::MAX).filter(|&port| free[usize::from(port)]) {
            match runs.last_mut() {
                Some(run) if *run.end() == port - 1 => *run = *run.start()..=port,
                _ => runs.push(port..=port),
            }
        }
        runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
        runs.truncate(MAX_RANGES);
        runs.sort_by_key(|run| *run.start());
        (runs.iter().map(ExactSizeIterator::len).sum::<usize>() >= MIN_PORTS).then_some(runs)
    }
}
