//! Routing rules and encapsulating routes, neither of which a redirect from BPF follows.

use std::{fmt::Write, io};

use netlink_packet_core::{Emitable, Parseable};
use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{GetRoute, GetRule},
    route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage},
    rule::{RuleAction, RuleAttribute, RuleMessage},
};

use super::list::{Objection, Objections, add};
use crate::sys::netlink::{self, Netlink, find};

// `netlink-packet-route` has no types for nexthop objects. These are from `linux/nexthop.h`.
pub(super) const RTM_NEWNEXTHOP: u16 = 104;
const RTM_GETNEXTHOP: u16 = 106;
const NEXTHOP_HEADER: usize = 8;
const NHA_ID: u16 = 1;
const NHA_ENCAP_TYPE: u16 = 7;

fn collect(parse: fn(&[u8]) -> Option<Objection>) -> impl Fn(&mut Vec<Objection>, &[u8]) {
    move |all, message| parse(message).into_iter().for_each(|found| add(all, || found))
}

pub(super) fn rules() -> io::Result<Objections> {
    match Netlink::route()?.list(GetRule(RuleMessage::default()), collect(parse_rule)) {
        // The kernel was built without policy routing.
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Ok(Objections::default()),
        found => found.map(Objections::from_iter),
    }
}

pub(super) fn routes() -> io::Result<Objections> {
    let mut netlink = Netlink::route()?;
    let routes = netlink.list(GetRoute(RouteMessage::default()), collect(parse_route))?;
    let nexthops = netlink.dump(RTM_GETNEXTHOP, &[0; NEXTHOP_HEADER], collect(parse_nexthop))?;
    Ok(routes.into_iter().chain(nexthops).collect())
}

/// `None` for a rule that sends every packet to one of the three standard tables.
pub(super) fn parse_rule(message: &[u8]) -> Option<Objection> {
    let Ok(RuleMessage { header, attributes, .. }) = RuleMessage::parse(message) else {
        return Some(Objection::new("a routing rule of an unknown kind can choose another route".into()));
    };
    let command = match header.family {
        AddressFamily::Inet => "ip rule",
        AddressFamily::Inet6 => "ip -6 rule",
        _ => return None,
    };
    let selects = |attribute: &RuleAttribute| {
        use RuleAttribute::*;
        !matches!(attribute, Priority(_) | Table(_) | Protocol(_) | SuppressPrefixLen(u32::MAX))
    };
    let standard = header.action == RuleAction::ToTable
        && header.table >= libc::RT_TABLE_DEFAULT
        && (header.tos, header.flags.bits()) == (0, 0)
        && !attributes.iter().any(selects);
    let priority = find!(attributes, RuleAttribute::Priority).unwrap_or(&0);
    (!standard).then(|| Objection::new(format!("routing rule {priority} (see `{command}`) can choose another route")))
}

/// `None` for a route that does not encapsulate.
pub(super) fn parse_route(message: &[u8]) -> Option<Objection> {
    let has = |kind| netlink::attribute(message, RouteHeader::default().buffer_len(), kind).is_some();
    const RTA_ENCAP_TYPE: u16 = 21;
    let is_encap = |attribute: &RouteAttribute| matches!(attribute, RouteAttribute::EncapType(_));
    // A hop that the library cannot read may be an encapsulation that it does not know.
    let a_hop_encapsulates = || {
        netlink::decode::<RouteMessage>(message, &[libc::RTA_MULTIPATH]).is_none_or(|route| {
            let mut hops = find!(route.attributes, RouteAttribute::MultiPath).into_iter().flatten();
            hops.any(|hop| hop.attributes.iter().any(is_encap))
        })
    };
    if !(has(RTA_ENCAP_TYPE) || has(libc::RTA_MULTIPATH) && a_hop_encapsulates()) {
        return None;
    }
    let RouteMessage { header, attributes, .. } = netlink::decode(message, &[libc::RTA_DST, libc::RTA_TABLE])?;
    let prefix = header.destination_prefix_length;
    let mut route = match find!(attributes, RouteAttribute::Destination) {
        Some(RouteAddress::Inet(address)) => format!("the route to {address}/{prefix}"),
        Some(RouteAddress::Inet6(address)) => format!("the route to {address}/{prefix}"),
        Some(_) => return None,
        None => "the default route".to_owned(),
    };
    if let Some(table) = find!(attributes, RouteAttribute::Table).filter(|_| header.table != RouteHeader::RT_TABLE_MAIN)
    {
        _ = write!(route, " in table {table}");
    }
    Some(Objection::new(route + " encapsulates"))
}

/// `None` for a nexthop object that does not encapsulate.
pub(super) fn parse_nexthop(message: &[u8]) -> Option<Objection> {
    netlink::attribute(message, NEXTHOP_HEADER, NHA_ENCAP_TYPE)?;
    let id = netlink::u32_at(netlink::attribute(message, NEXTHOP_HEADER, NHA_ID)?, 0)?;
    Some(Objection::new(format!("nexthop {id} encapsulates")))
}
