//! Keeps a [`View`] current from the kernel's notifications.

use std::{
    collections::{BTreeMap, BTreeSet},
    io, mem,
    os::fd::{AsRawFd, RawFd},
    time::Instant,
};

use netlink_packet_route::{
    RouteNetlinkMessage::{GetAddress, GetLink, GetNeighbour, GetRoute},
    address::AddressMessage,
};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};
use rustc_hash::FxHashMap;

use super::view::{self, Address, Link, Neighbour, View};
use crate::sys::netlink::{self, DATAGRAM_LEN, Netlink, RTNLGRP_NEXTHOP};

/// Routes are listed again only after this many times as long as the last listing took: a node may hold a million.
const ROUTE_DUMP_PAUSE: u32 = 20;

/// What a [`Watcher::poll`] found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// The view is different.
    pub view: bool,
    /// A next hop found earlier may now be wrong.
    pub next_hops: bool,
}

/// Its descriptor turns readable when there is something to [`poll`](Self::poll).
pub struct Watcher {
    events: Socket,
    requests: Netlink,
    buffer: Vec<u8>,
    view: View,
    neighbours: FxHashMap<Neighbour, [u8; 6]>,
    stale: Stale,
    changes: Changes,
    next_route_dump: Instant,
    overruns: u64,
}

/// What must be listed again.
#[derive(Default)]
struct Stale {
    everything: bool,
    addresses: bool,
    routes: bool,
}

impl Watcher {
    /// Subscribes, and then lists, so that no change falls between the two.
    pub fn start() -> io::Result<Self> {
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
            RTNLGRP_NEXTHOP,
        ];
        let mut watcher = Self {
            events: netlink::subscribe(NETLINK_ROUTE, &groups)?,
            requests: Netlink::route()?,
            buffer: Vec::with_capacity(DATAGRAM_LEN),
            view: View::default(),
            neighbours: FxHashMap::default(),
            stale: Stale { everything: true, ..Stale::default() },
            changes: Changes::default(),
            next_route_dump: Instant::now(),
            overruns: 0,
        };
        watcher.poll()?;
        Ok(watcher)
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// How often the kernel had to drop notifications.
    pub fn overruns(&self) -> u64 {
        self.overruns
    }

    /// Takes in every waiting notification. Call it now and then even if there is none: it also does deferred work,
    /// and whatever an earlier call failed at.
    pub fn poll(&mut self) -> io::Result<Changes> {
        let mut buffer = mem::take(&mut self.buffer);
        let drained = self.drain(&mut buffer);
        self.buffer = buffer;
        drained?;
        self.list_stale()?;
        Ok(mem::take(&mut self.changes))
    }

    fn drain(&mut self, buffer: &mut Vec<u8>) -> io::Result<()> {
        loop {
            buffer.clear();
            match self.events.recv(buffer, libc::MSG_TRUNC) {
                Ok(length) if length > buffer.len() => self.stale.everything = true,
                Ok(_) => {
                    netlink::messages(buffer).for_each(|message| self.note(message.message_type(), message.payload()))
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    self.overruns += 1;
                    self.stale.everything = true;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn note(&mut self, kind: u16, message: &[u8]) {
        match kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => {
                let Some(link) = Link::parse(message) else { return };
                let index = link.index;
                let new = (kind == libc::RTM_NEWLINK).then_some(link);
                if self.view.links.get(&index) == new.as_ref() {
                    return;
                }
                match new {
                    Some(link) => self.view.links.insert(index, link),
                    None => self.view.links.remove(&index),
                };
                // IPv4 routes go with their device or address, unannounced.
                self.stale.routes |= self.view.reach.contains_key(&index);
                self.changes = Changes { view: true, next_hops: true };
            }
            libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                let device = netlink::decode::<AddressMessage>(message, &[]).map(|address| address.header.index);
                self.stale.addresses = true;
                self.stale.routes |= device.is_some_and(|index| self.view.reach.contains_key(&index));
            }
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
                let mut reach = BTreeMap::new();
                view::add_route(&mut reach, message);
                self.stale.routes |= !reach.is_empty();
                self.changes.next_hops = true;
            }
            libc::RTM_NEWNEIGH | libc::RTM_DELNEIGH => {
                let Some((neighbour, mac)) = view::parse_neighbour(message) else { return };
                let new = mac.filter(|_| kind == libc::RTM_NEWNEIGH);
                let old = match new {
                    Some(mac) => self.neighbours.insert(neighbour, mac),
                    None => self.neighbours.remove(&neighbour),
                };
                self.changes.next_hops |= old.is_some() && old != new;
            }
            _ => self.changes.next_hops = true,
        }
    }

    fn list_stale(&mut self) -> io::Result<()> {
        if self.stale.everything {
            self.view.links = self.requests.list(GetLink(<_>::default()), add_link)?;
            self.neighbours = self.requests.list(GetNeighbour(<_>::default()), add_neighbour)?;
            self.stale = Stale { everything: false, addresses: true, routes: true };
            self.next_route_dump = Instant::now();
            self.changes = Changes { view: true, next_hops: true };
        }
        if self.stale.addresses {
            self.list_addresses()?;
            self.stale.addresses = false;
        }
        let start = Instant::now();
        if self.stale.routes && start >= self.next_route_dump {
            let reach = self.requests.list(GetRoute(<_>::default()), view::add_route)?;
            self.changes.view |= reach != self.view.reach;
            self.view.reach = reach;
            self.stale.routes = false;
            self.next_route_dump = start + start.elapsed() * ROUTE_DUMP_PAUSE;
        }
        Ok(())
    }

    fn list_addresses(&mut self) -> io::Result<()> {
        let collect = |all: &mut Vec<_>, message: &[u8]| all.extend(view::parse_address(message));
        let mut all = self.requests.list(GetAddress(<_>::default()), collect)?;
        // The kernel lists IPv6 addresses newest first. The oldest leads here, so a new one never becomes the source.
        let first_v6 = all.partition_point(|address| address.net.addr().is_ipv4());
        all[first_v6..].reverse();
        all.sort_by_key(|address| address.rank);
        let (mut addresses, mut unfit) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        for Address { device, net, fit_source, .. } in all {
            addresses.entry(device).or_default().push(net);
            unfit.extend((!fit_source).then_some((device, net.addr())));
        }
        self.changes.view |= addresses != self.view.addresses || unfit != self.view.unfit_sources;
        (self.view.addresses, self.view.unfit_sources) = (addresses, unfit);
        Ok(())
    }
}

fn add_link(links: &mut BTreeMap<u32, Link>, message: &[u8]) {
    links.extend(Link::parse(message).map(|link| (link.index, link)));
}

fn add_neighbour(neighbours: &mut FxHashMap<Neighbour, [u8; 6]>, message: &[u8]) {
    if let Some((neighbour, Some(mac))) = view::parse_neighbour(message) {
        neighbours.insert(neighbour, mac);
    }
}

impl AsRawFd for Watcher {
    fn as_raw_fd(&self) -> RawFd {
        self.events.as_raw_fd()
    }
}
