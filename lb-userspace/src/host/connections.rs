//! The TCP connections that conntrack knows.

use std::{io, net::SocketAddr, ops::RangeInclusive};

use crate::sys::netlink::{self, NETFILTER_HEADER};

const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8 | 1) as u16;
/// Established, and the two states in which only one end has closed.
const OPEN: RangeInclusive<u8> = 3..=5;

// Paths of attributes, from `linux/netfilter/nfnetlink_conntrack.h`.
const TCP_STATE: &[u16] = &[4, 1, 1];
const REPLY: u16 = 2;
const ADDRESSES: u16 = 1;
const PORTS: u16 = 2;
/// An end's IPv4 address, IPv6 address and port.
const SOURCE: [u16; 3] = [1, 3, 2];
const DESTINATION: [u16; 3] = [2, 4, 3];

/// The source and destination of each open one, after any NAT, whose source is `wanted`.
pub fn open_from(wanted: impl Fn(SocketAddr) -> bool) -> io::Result<Vec<(SocketAddr, SocketAddr)>> {
    netlink::list_netfilter(GET, |message| parse(message).filter(|(source, _)| wanted(*source)))
}

pub(super) fn parse(message: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    let get = |path: &[u16]| netlink::nested(message.get(NETFILTER_HEADER..)?, path);
    let reply_end = |[v4, v6, port]: [u16; 3]| {
        let address = get(&[REPLY, ADDRESSES, v4]).or_else(|| get(&[REPLY, ADDRESSES, v6]))?;
        let port = netlink::bytes_at(get(&[REPLY, PORTS, port])?, 0)?;
        Some(SocketAddr::new(netlink::address(address)?, u16::from_be_bytes(port)))
    };
    if OPEN.contains(get(TCP_STATE)?.first()?) { reply_end(DESTINATION).zip(reply_end(SOURCE)) } else { None }
}
