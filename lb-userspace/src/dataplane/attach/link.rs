//! One pinned link. Whatever moment an agent dies at, it is either attached and pinned, or has no effect.

use std::{
    fs, io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use super::programs::Program;
use crate::{
    dataplane::pins::absent_is_fine,
    sys::bpf::{self, LinkInfo},
};

/// Puts `program` on the link pinned at `pin`, if that is `attached` where it should be; else pins a link from `create`.
pub(super) fn ensure(
    pin: &Path,
    program: &Program,
    attached: impl FnOnce(&LinkInfo) -> bool,
    create: impl FnOnce() -> io::Result<OwnedFd>,
) -> io::Result<()> {
    if let Some(link) = bpf::open_pin(pin)? {
        let info = bpf::link_info(&link)?;
        if attached(&info) {
            return if info.program == program.id { Ok(()) } else { bpf::link_update(&link, &program.fd) };
        }
        remove(pin)?;
    }
    bpf::pin(&create()?, pin)
}

/// Moves a TC `program` from the link at `pin` to a new one.
///
/// A hook refuses a program that it has already, and a detach takes a grace period. So both links hold idle programs,
/// and only the microseconds between two swaps go unserved.
pub(super) fn replace(
    pin: &Path,
    program: &Program,
    create: impl FnOnce(BorrowedFd) -> io::Result<OwnedFd>,
) -> io::Result<()> {
    let Some(old) = bpf::open_pin(pin)? else { return Ok(()) };
    let (new, idle) = (create(bpf::idle_classifier()?.as_fd())?, bpf::idle_classifier()?);
    bpf::link_update(&old, &idle)?;
    let moved =
        bpf::link_update(&new, &program.fd).and_then(|()| fs::remove_file(pin)).and_then(|()| bpf::pin(&new, pin));
    if moved.is_err() {
        drop(new);
        bpf::link_update(&old, &program.fd)?;
    }
    moved
}

/// Detaches and unpins. Returns whether there was a link.
pub(super) fn remove(pin: &Path) -> io::Result<bool> {
    let Some(link) = bpf::open_pin(pin)? else { return Ok(false) };
    bpf::link_detach(&link)?;
    absent_is_fine(fs::remove_file(pin))?;
    Ok(true)
}

/// What the link pinned at `pin` says of itself, if it is still attached to something.
pub(super) fn live(pin: &Path) -> Option<LinkInfo> {
    bpf::link_info(&bpf::open_pin(pin).ok()??).ok().filter(|info| info.target != 0)
}
