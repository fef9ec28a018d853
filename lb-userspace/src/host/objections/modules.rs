//! Which parts of the kernel are there to be asked. A question to a missing one would load its module.

use std::{fs, io, path::Path};

use netlink_sys::protocols::{NETLINK_NETFILTER, NETLINK_XFRM};

/// Whether a netlink protocol has sockets here, as it has from the moment that the kernel offers it.
fn offers(protocol: isize) -> io::Result<bool> {
    let sockets = fs::read_to_string("/proc/thread-self/net/netlink")?;
    Ok(sockets.lines().any(|socket| socket.split_whitespace().nth(1).and_then(|n| n.parse().ok()) == Some(protocol)))
}

/// Where nfnetlink is built in, nothing shows whether nftables is too, and it is taken to be.
pub(crate) fn has_nftables() -> io::Result<bool> {
    let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
    let loaded = |name| modules.lines().any(|module| module.split(' ').next() == Some(name));
    Ok(loaded("nf_tables") || (!loaded("nfnetlink") && offers(NETLINK_NETFILTER)?))
}

/// Policies come in by netlink or by PF_KEY.
pub(super) fn has_ipsec() -> io::Result<bool> {
    Ok(offers(NETLINK_XFRM)? || Path::new("/proc/thread-self/net/pfkey").exists())
}
