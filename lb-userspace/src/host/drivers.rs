//! The drivers on which `xdp: auto` uses XDP.
//!
//! A driver qualifies if it swaps one program for the next with its queues running, since every agent start does that,
//! and if XDP costs the rest of the node's traffic nothing.

use std::collections::{BTreeMap, HashMap, hash_map::Entry};

use super::{
    Device,
    xdp::{self, SINGLE_BUFFER_MTU},
};
use crate::config::XdpMode;

/// Why `auto` keeps XDP off a driver's device. `None` if it is safe there.
pub(super) fn hazard(driver: &str, mtu: u32) -> Option<&'static str> {
    match driver {
        "mlx5_core" if mtu > SINGLE_BUFFER_MTU => Some("which may show XDP no headers at this MTU"),
        "ena" | "i40e" | "ice" | "igb" | "ixgbe" | "mlx5_core" => None,
        "virtio_net" => Some("where XDP turns the hypervisor's segmentation and checksum offloads off"),
        "bnxt_en" | "gve" | "igc" | "qede" => Some("which stops its queues whenever the program is replaced"),
        "vmxnet3" => Some("which leaks memory under XDP unless it has the fix for CVE-2025-37799"),
        _ => Some("which is not known to be safe"),
    }
}

/// Each device's driver, by interface index. It is asked once, since some drivers consult their firmware to answer.
#[derive(Default)]
pub(crate) struct Drivers(HashMap<u32, String>);

impl Drivers {
    /// Under `auto`, withdraws XDP from the devices whose driver is not safe with it.
    pub fn vet(&mut self, devices: &mut BTreeMap<u32, Device>, mode: XdpMode) {
        self.0.retain(|index, _| devices.contains_key(index));
        for device in devices.values_mut().filter(|device| mode == XdpMode::Auto && device.no_xdp.is_none()) {
            let driver = match self.0.entry(device.link.index) {
                Entry::Occupied(known) => Ok(known.into_mut()),
                Entry::Vacant(new) => xdp::driver(&device.link.name).map(|driver| new.insert(driver)),
            };
            device.no_xdp = match driver {
                Ok(driver) => {
                    hazard(driver, device.link.mtu).map(|why| format!("auto skips {}, {why}", driver.escape_debug()))
                }
                Err(error) => Some(format!("auto skips a device that does not name its driver: {error}")),
            };
        }
    }
}
