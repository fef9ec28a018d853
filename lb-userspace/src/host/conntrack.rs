//! Sizes netfilter's connection table and lengthens one of its timeouts, which was kube-proxy's job.

use std::{fs, io};

use lb_common::flow::HALF_CLOSED_SECONDS;

use crate::config::Conntrack;
use crate::sys::sysctl;

const MAX: &str = "net.netfilter.nf_conntrack_max";
const BUCKETS: &str = "net.netfilter.nf_conntrack_buckets";
pub const CLOSE_WAIT: &str = "net.netfilter.nf_conntrack_tcp_timeout_close_wait";

/// kube-proxy's rule: so many entries for each core, with a floor. `None` leaves the table alone.
pub fn wanted(settings: Conntrack, cores: u32) -> Option<u32> {
    let scaled = settings.max_per_core.saturating_mul(cores).max(settings.min).min(i32::MAX as u32);
    (settings.max_per_core > 0).then_some(scaled)
}

/// Raises the table's limit to what the settings ask, and returns the new limit if it did. It is never lowered.
///
/// Only the machine's first network namespace may; a node that is itself a container gets a permission error.
pub fn raise(settings: Conntrack) -> io::Result<Option<u32>> {
    let Some(wanted) = wanted(settings, cores()) else { return Ok(None) };
    if !below(MAX, wanted)? {
        return Ok(None);
    }
    sysctl::write(MAX, wanted)?;
    if below(BUCKETS, wanted / 4)? {
        sysctl::write(BUCKETS, wanted / 4)?;
    }
    Ok(Some(wanted))
}

/// Keeps a half-closed connection for as long as its flow. The kernel's minute would cut off a slow answer.
pub fn keep_half_closed() -> io::Result<()> {
    if below(CLOSE_WAIT, HALF_CLOSED_SECONDS)? {
        sysctl::write(CLOSE_WAIT, HALF_CLOSED_SECONDS)?;
    }
    Ok(())
}

fn below(name: &str, floor: u32) -> io::Result<bool> {
    sysctl::read(name).map(|value| value.parse().is_ok_and(|value: u32| value < floor))
}

/// The machine's cores, whatever this process is confined to.
fn cores() -> u32 {
    let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
    let is_core = |line: &&str| line.strip_prefix("cpu").is_some_and(|rest| !rest.starts_with(' '));
    stat.lines().filter(is_core).count().max(1) as u32
}
