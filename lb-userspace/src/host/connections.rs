//! The TCP connections that conntrack knows.

use std::{io, net::SocketAddr, ops::RangeInclusive};

use netlink_packet_core::ParseableParametrized;
use netlink_packet_netfilter::conntrack::{
    ConntrackAttribute, ConntrackMessage, ConntrackMessageType, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Tuple,
};

use crate::sys::netlink::{self, NETFILTER_HEADER, find};

const GET: u16 = (libc::NFNL_SUBSYS_CTNETLINK << 8 | 1) as u16;
/// Established, and the two states in which only one end has closed.
const OPEN: RangeInclusive<u8> = 3..=5;

/// The source and destination of each open one, after any NAT, whose source is `wanted`.
pub fn open_from(wanted: impl Fn(SocketAddr) -> bool) -> io::Result<Vec<(SocketAddr, SocketAddr)>> {
    open_between(|source, _| wanted(source))
}

pub(crate) fn open_between(
    wanted: impl Fn(SocketAddr, SocketAddr) -> bool,
) -> io::Result<Vec<(SocketAddr, SocketAddr)>> {
    netlink::list_netfilter(GET, |message| parse(message).filter(|&(source, destination)| wanted(source, destination)))
}

pub(super) fn parse(message: &[u8]) -> Option<(SocketAddr, SocketAddr)> {
    let entry = ConntrackMessage::parse_with_param(message.get(NETFILTER_HEADER..)?, ConntrackMessageType::New.into());
    let ConntrackMessage::New(attributes) = entry.ok()? else { return None };
    let tcp = find!(find!(attributes, ConntrackAttribute::CtaProtoInfo)?, ProtoInfo::TCP)?;
    let [answerer, asker] = ends(find!(attributes, ConntrackAttribute::CtaTupleReply)?)?;
    OPEN.contains(find!(tcp, ProtoInfoTCP::State)?).then_some((asker, answerer))
}

/// The source and the destination.
pub(crate) fn ends(tuple: &[Tuple]) -> Option<[SocketAddr; 2]> {
    let (addresses, ports) = (find!(tuple, Tuple::Ip)?, find!(tuple, Tuple::Proto)?);
    Some([
        SocketAddr::new(*find!(addresses, IPTuple::SourceAddress)?, *find!(ports, ProtoTuple::SourcePort)?),
        SocketAddr::new(*find!(addresses, IPTuple::DestinationAddress)?, *find!(ports, ProtoTuple::DestinationPort)?),
    ])
}
