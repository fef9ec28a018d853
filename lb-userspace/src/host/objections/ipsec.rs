//! IPsec policies. Four fields of one structure are read, by their offsets in `linux/xfrm.h`.

use std::io;

use netlink_sys::protocols::NETLINK_XFRM;

use super::{
    list::{Objection, Objections, add},
    modules,
};
use crate::sys::netlink::{self, Netlink};

const GET_POLICY: u16 = 0x15;
const GET_DEFAULT: u16 = 0x28;
/// The groups that hear of policies as they expire and change.
pub(super) const GROUPS: [u32; 2] = [2, 4];

pub(super) fn survey() -> io::Result<Objections> {
    const BLOCK: u8 = 1;
    if !modules::has_ipsec()? {
        return Ok(Objections::default());
    }
    let mut netlink = Netlink::open(NETLINK_XFRM)?;
    let collect = |all: &mut Vec<_>, message: &[u8]| parse(message).into_iter().for_each(|found| add(all, || found));
    let mut all = netlink.dump(GET_POLICY, &[], collect)?;
    // What happens to a packet that no policy matches, for each of the three directions.
    if netlink.request(GET_DEFAULT, 0, &[0; 4])?.iter().take(3).any(|&action| action == BLOCK) {
        all.push(Objection::new("the default IPsec policy blocks".into()));
    }
    Ok(Objections::from_iter(all))
}

/// A `struct xfrm_userpolicy_info`. `None` for one socket's own policy, such as a key daemon's.
pub(super) fn parse(policy: &[u8]) -> Option<Objection> {
    let direction = ["in", "out", "fwd"].get(usize::from(*policy.get(160)?))?;
    let length = if netlink::u16_at(policy, 40)? == libc::AF_INET6 as u16 { 16 } else { 4 };
    let network =
        |at: usize, prefix: usize| Some(format!("{}/{}", netlink::address(&policy[at..at + length])?, policy[prefix]));
    let (source, destination) = (network(16, 43)?, network(0, 42)?);
    Some(Objection::new(format!("the IPsec policy `src {source} dst {destination} dir {direction}` must see packets")))
}
