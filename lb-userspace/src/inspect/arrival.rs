//! Where a packet from some source comes into the node.

use std::net::IpAddr;

use anyhow::{Context, Result};
use lb_common::host::Device;
use nix::net::if_::{if_indextoname, if_nametoindex};

use crate::{
    dataplane::{
        Reader,
        kernel::{Plain, PlainHash},
    },
    sys::netlink::{self, Netlink},
};

const ROUTE_HEADER: usize = 12;
const LINK_HEADER: usize = 16;

pub(super) enum Arrival {
    /// The source is the node, whose sockets meet no device's ingress.
    Host,
    /// `hooked` is the device itself or, for a bridge of pods, one of its ports: they all behave alike.
    Device { name: String, hooked: Option<(u32, Device)> },
}

pub(super) fn device_name(index: u32) -> String {
    let name = if_indextoname(index).ok().filter(|name| !name.is_empty());
    name.map_or_else(|| format!("#{index}"), |name| name.to_string_lossy().into_owned())
}

impl Arrival {
    /// On the device that is named, or else the one that the route to `source` leaves by.
    pub fn find(reader: &Reader, source: IpAddr, named: Option<&str>) -> Result<Self> {
        let mut netlink = Netlink::route().context("cannot open a netlink socket")?;
        let index = match named {
            Some(name) => if_nametoindex(name)
                .ok()
                .with_context(|| format!("--device: this node has no device {name:?}; see `fairlead status --pods`"))?,
            None => match route_to(&mut netlink, source) {
                Ok(None) => return Ok(Self::Host),
                Ok(Some(index)) => index,
                Err(error) => {
                    let advice =
                        format!("this node has no route to {source}: name the device it arrives on with --device");
                    return Err(error).context(advice);
                }
            },
        };
        let devices: PlainHash<u32, Device> = reader.maps().typed("DEVICES")?;
        let hooked = |index| Some((index, devices.get(&Plain(index), 0).ok()?.0));
        let mut ports = ports_of(&mut netlink, index).context("cannot list the node's devices")?.into_iter();
        let hooked = hooked(index).or_else(|| ports.find_map(hooked));
        Ok(Self::Device { name: device_name(index), hooked })
    }
}

/// The device that the route leaves by, or `None` for an address of this node.
fn route_to(netlink: &mut Netlink, address: IpAddr) -> std::io::Result<Option<u32>> {
    let (family, octets) = match address {
        IpAddr::V4(v4) => (libc::AF_INET, v4.octets().to_vec()),
        IpAddr::V6(v6) => (libc::AF_INET6, v6.octets().to_vec()),
    };
    let mut request = vec![0; ROUTE_HEADER];
    (request[0], request[1]) = (family as u8, 8 * octets.len() as u8);
    request.extend(netlink::encode(libc::RTA_DST, &octets));
    let route = netlink.request(libc::RTM_GETROUTE, 0, &request)?;
    if route.get(7) == Some(&libc::RTN_LOCAL) {
        return Ok(None);
    }
    let device = netlink::attribute(&route, ROUTE_HEADER, libc::RTA_OIF).and_then(|value| netlink::u32_at(value, 0));
    device.map(Some).ok_or_else(|| std::io::Error::other("the route names no device"))
}

fn ports_of(netlink: &mut Netlink, master: u32) -> std::io::Result<Vec<u32>> {
    netlink.dump(libc::RTM_GETLINK, &[0; LINK_HEADER], |ports: &mut Vec<u32>, link| {
        if netlink::attribute(link, LINK_HEADER, libc::IFLA_MASTER) == Some(&master.to_ne_bytes()) {
            ports.extend(netlink::u32_at(link, 4));
        }
    })
}
