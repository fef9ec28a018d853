//! What the programs are told of their node.

use bytemuck::{Pod, Zeroable};

use crate::{shared::Shared32, tuple::Addr};

/// Fixed when the programs are loaded, so the verifier removes what they switch off.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// The key of this node's hashes.
    pub seed: u64,
    /// In a test run's `cb`, it asks for a trace in place of any effect.
    pub secret: u64,
    /// Clock ticks a second.
    pub hz: u32,
    pub flow_records: u32,
    pub flow_buckets: u32,
    /// The table that flows are moving out of. Zero when there is none.
    pub old_records: u32,
    pub old_buckets: u32,
    pub express_lines: u32,
    pub frontend_buckets: u32,
    /// In network order.
    pub tunnel_port: u32,
    /// Whether pods' TCP is balanced at `connect`.
    pub pod_sockets: u32,
    /// The CPUs that have counters of their own: as many as could ever be online, up to a limit.
    pub cpus: u32,
}

/// What the object holds until the loader overwrites it.
pub const NO_PARAMS: Params = bytemuck::zeroed();

/// How far a change of the flow table's size has got.
pub mod resize {
    /// Some hooks may know only the old table, so new flows go there.
    pub const ATTACHING: u32 = 0;
    /// New flows go to the new table, and the agent moves the rest.
    pub const COPYING: u32 = 1;
    pub const DONE: u32 = 2;
}

/// What changes under running programs. Each word stands by itself.
#[derive(Zeroable)]
#[repr(C)]
pub struct Live {
    /// Changes whenever a UDP flow may have lost its backend.
    pub plan_epoch: Shared32,
    /// Changes with the routes.
    pub route_epoch: Shared32,
    /// The interval set that gives an address its [`address`] flags.
    pub addresses: Shared32,
    /// Whether any frontend uses DSR.
    pub tunnel_open: Shared32,
    /// The cookie of the node's network namespace, low word first.
    pub namespace: [Shared32; 2],
    /// [`PortRange`]s.
    pub snat_ports: [Shared32; 4],
    pub node_ports: Shared32,
    /// Whether any hooked device has been a bridge.
    pub bridges: Shared32,
    /// The node's primary address in IPv4, then in IPv6.
    pub primary: [[Shared32; 4]; 2],
    pub destinations: Destinations,
}

impl Live {
    #[inline(always)]
    pub fn snat_ranges(&self) -> [PortRange; 4] {
        self.snat_ports.each_ref().map(|range| PortRange(range.get()))
    }
}

/// A Bloom filter of the frontends' addresses and the node's own. XDP looks up no packet to any other, which spares the
/// rest of the node's traffic its cache misses. TC does not rely on it.
#[derive(Zeroable)]
#[repr(C)]
pub struct Destinations([Shared32; 4096]);

impl Destinations {
    #[inline(always)]
    fn place(&self, address: &Addr) -> (&Shared32, u32) {
        let [a, b, c, d] = address.0;
        // Hosts differ in their last bytes, which the swap moves to where a multiplication spreads them.
        let hash = (a ^ b ^ c ^ d).swap_bytes().wrapping_mul(0x9e37_79b1);
        (&self.0[(hash >> 20) as usize], 1 << (hash >> 15 & 31))
    }

    #[inline(always)]
    pub fn may_hold(&self, address: &Addr) -> bool {
        let (word, bit) = self.place(address);
        word.get() & bit != 0
    }

    pub fn insert(&self, address: &Addr) {
        let (word, bit) = self.place(address);
        word.set(word.get() | bit);
    }

    /// Drops every other address.
    pub fn keep(&self, addresses: impl Iterator<Item = Addr>) {
        let fresh = Self::zeroed();
        addresses.for_each(|address| fresh.insert(&address));
        self.0.iter().zip(&fresh.0).for_each(|(word, fresh)| word.set(fresh.get()));
    }
}

impl Live {
    #[inline(always)]
    pub fn primary(&self, v6: bool) -> Addr {
        let words = &self.primary[usize::from(v6)];
        Addr([words[0].get(), words[1].get(), words[2].get(), words[3].get()])
    }
}

/// What an address is to this node.
pub mod address {
    pub const LOCAL: u16 = 1;
    pub const NODE_PORT: u16 = 1 << 1;
    /// Inside a cluster CIDR.
    pub const POD: u16 = 1 << 2;
    /// A Node's, so it may use the DSR tunnel.
    pub const NODE: u16 = 1 << 3;
}

/// A first port, and above it the number of ports.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PortRange(pub u32);

impl PortRange {
    pub const fn new(first: u16, last: u16) -> Self {
        Self(first as u32 | (last as u32 + 1).saturating_sub(first as u32) << 16)
    }

    #[inline(always)]
    pub const fn first(self) -> u32 {
        self.0 & 0xffff
    }

    #[inline(always)]
    pub const fn count(self) -> u32 {
        self.0 >> 16
    }

    #[inline(always)]
    pub const fn contains(self, port: u16) -> bool {
        (port as u32).wrapping_sub(self.first()) < self.count()
    }
}

/// A device that the programs are attached to, by its index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Device {
    /// Its address for SNAT in IPv4, then in IPv6; all zero for none.
    pub addresses: [Addr; 2],
    pub mtu: u32,
    pub mac: [u16; 3],
    pub flags: u16,
}

impl Device {
    pub const OUTSIDE: u16 = 1;
    pub const OVERLAY: u16 = 1 << 1;
    pub const POD: u16 = 1 << 2;
    pub const ETHERNET: u16 = 1 << 3;
    pub const XDP_TRANSMIT: u16 = 1 << 4;
    pub const BRIDGE: u16 = 1 << 5;
    /// A tunnel that may take its far end from the packet's route, which a plain redirect does not attach.
    pub const NEEDS_ROUTE: u16 = 1 << 6;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_thousand_destinations_let_few_others_through() {
        let hosts = |first: u32| (first..first + 10_000).map(|host| Addr::v4(host.to_be()));
        let filter = Destinations::zeroed();
        hosts(0x0af4_0000).for_each(|address| filter.insert(&address));
        filter.keep(hosts(0x0a60_0000));
        assert!(hosts(0x0a60_0000).all(|address| filter.may_hold(&address)));
        assert!(hosts(0x0af4_0000).filter(|address| filter.may_hold(address)).count() < 1000);
    }
}
