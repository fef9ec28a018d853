//! The routes that a BGP daemon exports. No rule leads to their table, so they forward nothing, and they outlive us.

use std::{collections::BTreeSet, io, net::IpAddr};

use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};

use crate::sys::netlink::{self, Netlink};

/// With their type and metric, this tells our routes from any others. iproute2 lists no user of the number.
const PROTOCOL: u8 = 251;
const METRIC: u32 = 6091;
const HEADER_LEN: usize = 12;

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
        for family in [libc::AF_INET, libc::AF_INET6] {
            let collect = |all: &mut Vec<_>, message: &[u8]| all.extend(parse(message));
            present.extend(netlink.dump(libc::RTM_GETROUTE, &header(family, 0), collect)?);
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
            let added = self.netlink.request(libc::RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, &message(route));
            outcome = added.map(|_| _ = self.present.insert(route)).and(outcome);
        }
        for route in &self.present - &wanted {
            match self.netlink.request(libc::RTM_DELROUTE, 0, &message(route)) {
                Err(error) if error.raw_os_error() != Some(libc::ESRCH) => outcome = Err(error),
                _ => _ = self.present.remove(&route),
            }
        }
        outcome
    }
}

fn header(family: i32, prefix: u8) -> [u8; HEADER_LEN] {
    [
        family as u8,
        prefix,
        0,
        0,
        libc::RT_TABLE_UNSPEC,
        PROTOCOL,
        libc::RT_SCOPE_UNIVERSE,
        libc::RTN_BLACKHOLE,
        0,
        0,
        0,
        0,
    ]
}

fn message((table, address): Route) -> Vec<u8> {
    let (header, destination) = match address {
        IpAddr::V4(address) => (header(libc::AF_INET, 32), netlink::encode(libc::RTA_DST, &address.octets())),
        IpAddr::V6(address) => (header(libc::AF_INET6, 128), netlink::encode(libc::RTA_DST, &address.octets())),
    };
    let [table, metric] = [(libc::RTA_TABLE, table), (libc::RTA_PRIORITY, METRIC)]
        .map(|(kind, n)| netlink::encode(kind, &n.to_ne_bytes()));
    [&header[..], &destination, &table, &metric].concat()
}

fn parse(message: &[u8]) -> Option<Route> {
    let [_, 32 | 128, _, _, _, PROTOCOL, _, libc::RTN_BLACKHOLE] = netlink::bytes_at(message, 0)? else { return None };
    let get = |kind| netlink::attribute(message, HEADER_LEN, kind);
    let number = |kind| netlink::u32_at(get(kind)?, 0);
    number(libc::RTA_PRIORITY).filter(|metric| *metric == METRIC)?;
    Some((number(libc::RTA_TABLE)?, netlink::address(get(libc::RTA_DST)?)?))
}
