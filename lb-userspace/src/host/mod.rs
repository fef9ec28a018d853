//! The node as the kernel reports it: devices, addresses, routes and settings, all watched.

mod classify;
pub mod connections;
pub mod conntrack;
mod drivers;
mod node_ports;
pub(crate) mod objections;
mod ports;
pub mod sockets;
#[cfg(test)]
mod tests;
mod view;
mod watcher;
pub mod xdp;

pub use crate::released::host::*;
pub(crate) use classify::faces_outside;
pub use classify::{Device, Role, Wishes, bridge_netfilter_gaps, classify, node_port_addresses, primary_addresses};
pub(crate) use drivers::{Drivers, XdpWork};
pub(crate) use node_ports::selected_node_port_addresses;
pub use ports::{Ports, SHARED_SNAT_PORTS};
pub(crate) use view::IPVS_DEVICE;
pub use view::{Link, Reach, View};
pub use watcher::{Changes, Watcher};
