//! Released names and signatures that Fairlead itself has replaced.

use crate::{
    flow::{State, Traits},
    internal::{
        flags::TcpFlags,
        protocol::{Direction, Protocol},
    },
};

pub mod express {
    pub use crate::express::Translation as Ticket;
}

const fn protocol(tcp: bool) -> Protocol {
    if tcp { Protocol::Tcp } else { Protocol::Udp }
}

impl State {
    /// Whether a packet from `side` would leave the state as it is, for the common cases only.
    pub const fn steady(self, tcp: bool, side: u32, flags: u8) -> bool {
        self.is_steady(protocol(tcp), Direction::of_side(side), TcpFlags::from_bits_retain(flags))
    }

    /// The state after a packet from `side`, which is 0 for the client.
    pub const fn after(self, traits: Traits, side: u32, flags: u8) -> Self {
        let flags = TcpFlags::from_bits_retain(flags);
        self.next(protocol(traits.kind().tcp()), traits.path(), Direction::of_side(side), flags)
    }

    /// How many ticks the flow may now stay idle.
    pub const fn timeout(self, tcp: bool, idle: u32, hz: u32) -> u32 {
        self.idle_limit(protocol(tcp), idle, hz)
    }
}
