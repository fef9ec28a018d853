//! The reasons to refuse before anything is touched.

use std::fs;

use anyhow::{Context, Result, bail, ensure};

use super::{attach::Hooks, pins::PinDir};
use crate::host::{View, sockets};

const CAPABILITIES: [(&str, u32); 2] = [("CAP_NET_ADMIN", 12), ("CAP_SYS_ADMIN", 21)];

/// Fails unless this process may load and attach programs. `purpose` completes "cannot …".
pub fn privileges(purpose: &str) -> Result<()> {
    let status = fs::read_to_string("/proc/self/status").context("cannot read /proc/self/status: mount /proc")?;
    let effective = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let lacks = |&(name, bit): &(&'static str, u32)| (effective.unwrap_or(u64::MAX) >> bit & 1 == 0).then_some(name);
    let missing: Vec<_> = CAPABILITIES.iter().filter_map(lacks).collect();
    ensure!(
        missing.is_empty(),
        "cannot {purpose} without the privileges {}: run it as root (sudo), or in a pod with \
         `securityContext.privileged: true`",
        missing.join(" and ")
    );
    Ok(())
}

/// The hooks of this namespace, or why they are out of reach.
pub fn hooks(opened: std::io::Result<Hooks>) -> Result<Hooks> {
    opened.context(
        "the kernel refuses BPF calls: run as root of the machine (not of a user namespace), in a privileged pod with no \
         seccomp profile, on Linux 6.1 or later",
    )
}

/// Whether the pin directory serves another network namespace than this thread's.
pub fn is_foreign(pins: &PinDir) -> Result<bool> {
    let here =
        sockets::netns_cookie().context("cannot identify the network namespace: Linux 6.1 or later is needed")?;
    Ok(pins.namespace().is_some_and(|cookie| cookie != here))
}

/// Fails if running would put a second Fairlead program on a hook, or take another node's.
pub fn ownership(pins: &PinDir, view: &View) -> Result<()> {
    let mut hooks = hooks(Hooks::open(pins))?;
    let path = pins.path().display();
    if is_foreign(pins)? && (pins.has_agent() || hooks.has_live_links()?) {
        bail!(
            "the pin directory {path} holds the datapath of another network namespace: give each agent its own \
             --pin-dir, or run this one on the host's network"
        );
    }
    // A live agent has made this check, and may be halfway through attaching.
    if pins.has_agent() {
        return Ok(());
    }
    let generations: Vec<_> = pins.generations()?.into_iter().map(|(_, path)| path).collect();
    if let Some(stranger) = hooks.strangers(view, &generations).context("cannot inspect the devices' hooks")?.first() {
        bail!(
            "{} already has a Fairlead program (id {}) on its {} hook, which the pin directory {path} does not hold: \
             pass the --pin-dir of the agent that attached it, and mount the host's bpffs there. If that directory is \
             lost, `fairlead cleanup --orphans` removes the program",
            stranger.device,
            stranger.program,
            stranger.hook
        );
    }
    Ok(())
}
