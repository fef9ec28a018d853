//! Whether a device's driver can transmit the frames that XDP hands it.
//!
//! A frame sent to one that cannot is lost after the program has returned, so the program must know beforehand.

use std::{
    io, mem,
    os::{fd::AsRawFd, unix::net::UnixDatagram},
};

use netlink_sys::protocols::NETLINK_GENERIC;

use super::Link;
use crate::sys::netlink::{Netlink, attribute, bytes_at, encode, text, u16_at};

const GENERIC_HEADER: usize = 4;
const NDO_XMIT: u64 = 1 << 2;
const NDO_XMIT_SG: u64 = 1 << 6;
/// The largest MTU whose frames fit one 4 KiB page, beside XDP's headroom and tail.
pub const SINGLE_BUFFER_MTU: u32 = 3498;

/// Drivers that have `ndo_xdp_xmit` in Linux 6.1, which cannot be asked.
const TRANSMITTING_DRIVERS: [&str; 15] = [
    "bnxt_en",
    "ena",
    "hv_netvsc",
    "i40e",
    "ice",
    "igb",
    "igc",
    "ixgbe",
    "mlx5_core",
    "mvneta",
    "mvpp2",
    "qede",
    "sfc",
    "veth",
    "virtio_net",
];

/// Asks about a device that has an XDP program attached, since most drivers set up their XDP queues only then.
pub fn can_transmit(link: &Link) -> bool {
    let needed = if link.mtu > SINGLE_BUFFER_MTU { NDO_XMIT | NDO_XMIT_SG } else { NDO_XMIT };
    match features(link.index) {
        Some(features) => features & needed == needed,
        None => {
            (link.mtu <= SINGLE_BUFFER_MTU || link.kind == "veth")
                && driver(&link.name).is_ok_and(|driver| TRANSMITTING_DRIVERS.contains(&driver.as_str()))
        }
    }
}

/// The device's `xdp-features`, which Linux reports from 6.3 on. No `netlink-packet-*` crate has the `netdev` family.
fn features(index: u32) -> Option<u64> {
    const DEV_GET: u8 = 1;
    const DEV_IFINDEX: u16 = 1;
    const DEV_XDP_FEATURES: u16 = 3;
    let mut netlink = Netlink::open(NETLINK_GENERIC).ok()?;
    let mut ask = |family, command, attribute: Vec<u8>| {
        netlink.request(family, 0, &[&[command, 1, 0, 0], attribute.as_slice()].concat()).ok()
    };
    let name = encode(libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0");
    let family = ask(libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8, name)?;
    let family = u16_at(attribute(&family, GENERIC_HEADER, libc::CTRL_ATTR_FAMILY_ID as u16)?, 0)?;
    let device = ask(family, DEV_GET, encode(DEV_IFINDEX, &index.to_ne_bytes()))?;
    bytes_at(attribute(&device, GENERIC_HEADER, DEV_XDP_FEATURES)?, 0).map(u64::from_ne_bytes)
}

pub(super) fn driver(device: &str) -> io::Result<String> {
    const ETHTOOL_GDRVINFO: u32 = 3;
    // `struct ethtool_drvinfo`: the command, then the driver's name in 32 bytes.
    let mut info = [0u32; 49];
    info[0] = ETHTOOL_GDRVINFO;
    // SAFETY: `ifreq` is plain data, for which zero is a valid value.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(device.bytes()) {
        *to = from as libc::c_char;
    }
    request.ifr_ifru.ifru_data = info.as_mut_ptr().cast();
    let socket = UnixDatagram::unbound()?;
    // SAFETY: the request points at a buffer as large as the kernel's structure, and both outlive the call.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(text(bytemuck::cast_slice(&info[1..9])))
}
