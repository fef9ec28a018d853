//! The routes that a BGP daemon exports. No rule leads to their table, so they forward nothing, and they outlive us.

use std::{collections::BTreeSet, io, net::IpAddr};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::{
    AddressFamily,
    RouteNetlinkMessage::{DelRoute, GetRoute, NewRoute},
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteProtocol, RouteType},
};

use crate::sys::netlink::{self, Netlink, find};

/// With their type and metric, this tells our routes from any others. iproute2 lists no user of the number.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(251);
const METRIC: u32 = 6091;

/// A table, and the address that is routed in it.
type Route = (u32, IpAddr);

pub struct Routes {
    netlink: Netlink,
    present: BTreeSet<Route>,
}

impl Routes {
    /// Adopts what the kernel holds.
    pub fn read() -> io::Result<Self> {
        let mut netlink = Netlink::route()?;
        // The kernel then does the sifting, which matters on a node with a full Internet table.
        netlink.filter_dumps()?;
        let mut present = BTreeSet::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let collect = |all: &mut Vec<_>, message: &[u8]| all.extend(parse(message));
            present.extend(netlink.list(GetRoute(blackhole(family, 0)), collect)?);
        }
        Ok(Self { netlink, present })
    }

    pub fn withdraw_all() -> io::Result<usize> {
        let mut routes = Self::read()?;
        let count = routes.present.len();
        routes.set(0, &BTreeSet::new())?;
        Ok(count)
    }

    /// Leaves exactly `addresses` in `table`, and none of ours elsewhere. One failure does not stop the rest.
    pub fn set(&mut self, table: u32, addresses: &BTreeSet<IpAddr>) -> io::Result<()> {
        let wanted: BTreeSet<_> = addresses.iter().map(|address| (table, *address)).collect();
        let mut outcome = Ok(());
        for route in &wanted - &self.present {
            let added = self.netlink.ask(NewRoute(message(route)), NLM_F_CREATE | NLM_F_REPLACE);
            outcome = added.map(|_| _ = self.present.insert(route)).and(outcome);
        }
        for route in &self.present - &wanted {
            match self.netlink.ask(DelRoute(message(route)), 0) {
                Err(error) if error.raw_os_error() != Some(libc::ESRCH) => outcome = Err(error),
                _ => _ = self.present.remove(&route),
            }
        }
        outcome
    }
}

fn blackhole(family: AddressFamily, prefix: u8) -> RouteMessage {
    let mut route = RouteMessage::default();
    (route.header.address_family, route.header.destination_prefix_length) = (family, prefix);
    (route.header.protocol, route.header.kind) = (PROTOCOL, RouteType::BlackHole);
    route
}

fn message((table, address): Route) -> RouteMessage {
    let mut route = match address {
        IpAddr::V4(_) => blackhole(AddressFamily::Inet, 32),
        IpAddr::V6(_) => blackhole(AddressFamily::Inet6, 128),
    };
    route.attributes = vec![
        RouteAttribute::Destination(address.into()),
        RouteAttribute::Table(table),
        RouteAttribute::Priority(METRIC),
    ];
    route
}

fn parse(message: &[u8]) -> Option<Route> {
    let RouteMessage { header, attributes, .. } =
        netlink::decode(message, &[libc::RTA_DST, libc::RTA_TABLE, libc::RTA_PRIORITY])?;
    let address = match (find!(attributes, RouteAttribute::Destination)?, header.destination_prefix_length) {
        (RouteAddress::Inet(address), 32) => IpAddr::from(*address),
        (RouteAddress::Inet6(address), 128) => IpAddr::from(*address),
        _ => return None,
    };
    let ours = (header.protocol, header.kind) == (PROTOCOL, RouteType::BlackHole)
        && attributes.contains(&RouteAttribute::Priority(METRIC));
    ours.then_some((*find!(attributes, RouteAttribute::Table)?, address))
}
