//! When XDP may use its cache of established flows, [`lb_common::express`], and when an entry must go.

use lb_common::{
    express::{Line, Translation},
    flow::{Path, State, TRANSIENT_SECONDS, Traits, Word},
    hash::Hash,
    internal::{
        flags::{FlowFlags, TcpFlags},
        protocol::{Direction, Protocol},
        record::HopId,
    },
    table::{Found, Table},
    tuple::{Kind, Tuple},
};

use super::{Flow, Handle};
use crate::{kernel::maps, packet::Packet, report::Service};

/// A packet's place in the cache.
#[derive(Clone, Copy)]
pub struct Cached {
    line: &'static Line,
    salt: u64,
}

/// The salt changes every 2^this ticks. Then a packet gets to the record, and renews its deadline.
#[inline(always)]
fn period(protocol: Protocol) -> u32 {
    match protocol {
        Protocol::Tcp => 12,
        Protocol::Udp => 9,
    }
}

#[inline(always)]
fn line(hash: Hash) -> Option<&'static Line> {
    maps::EXPRESS.get(hash.below(param!(express_lines)))
}

impl Cached {
    /// None for a packet that changes its flow's state.
    #[inline(always)]
    pub fn of(packet: &Packet, hash: Hash, now: u64) -> Option<Self> {
        if packet.flags.intersects(TcpFlags::CONTROL) {
            return None;
        }
        // Nothing else in an entry tells the protocols apart. A UDP flow must check its backend when the plan changes.
        let protocol = match packet.protocol {
            Protocol::Tcp => 0,
            Protocol::Udp => 1 << 31 | u64::from(maps::live()?.plan_epoch.get()) << 32,
        };
        Some(Self { line: line(hash)?, salt: hash.0 ^ protocol ^ now >> period(packet.protocol) })
    }

    #[inline(always)]
    pub fn flow(self, tuple: &Tuple) -> Option<Flow> {
        let Translation { to, hop, service, side, tunnelled } = self.line.get(tuple, self.salt)?;
        let traits = Traits::of(tuple.kind, if tunnelled { Path::DSR } else { Path::SNAT }, FlowFlags::empty());
        let handle = Handle::unrecorded(Direction::of_side(side));
        Some(Flow { hop: HopId(hop), handle, ..Flow::new(to, traits, Service(service)) })
    }

    /// Only an established flow, whose deadline can do without renewal for as long as the entry lasts.
    #[inline(always)]
    pub fn remember(self, packet: &Packet, flow: &Flow, found: &Found, now: u64) {
        let lasts = found.word.deadline() >= now + (1 << period(packet.protocol)) + u64::from(found.record.idle.get());
        if found.word.state() != State::OPEN || !lasts {
            return;
        }
        let (side, tunnelled) = (flow.direction() as u32, flow.path() == Path::DSR);
        let translation = Translation { to: flow.to, hop: flow.hop.0, service: flow.service.0, side, tunnelled };
        self.line.put(&packet.tuple, self.salt, &translation);
        if Word(found.record.word.get()) != found.word {
            self.forget(&packet.tuple);
        }
    }

    #[inline(always)]
    pub fn forget(self, tuple: &Tuple) {
        self.line.remove(tuple.ports);
    }
}

/// To be called by whoever has seized a record whose word was `seen`, before it writes the tuples. The CPU that closed
/// the flow a moment ago may not have read them yet.
#[inline(always)]
pub fn seized(handle: Handle, seen: Word) {
    let just_closed = seen.deadline() > maps::now() + u64::from(TRANSIENT_SECONDS * param!(hz));
    if seen.state() == State::OPEN || (seen.state().has(State::ESTABLISHED) && just_closed) {
        cache_forget(handle);
    }
}

global! {
    /// To be called by whoever has changed a record's state from [`State::OPEN`].
    pub fn cache_forget(handle: Handle) -> Option<()> {
        let (table, place, record) = (handle.table(), handle.place(), handle.record()?);
        let traits = Traits(record.traits.get());
        if traits.kind().v6() || !matches!(traits.path(), Path::SNAT | Path::DSR) {
            return None;
        }
        for place in [place, place.other()] {
            let tuple = table.tuple(record, place, Kind::new(false, traits.kind().protocol()))?;
            line(Hash::tuple(param!(seed), &tuple))?.remove(tuple.ports);
        }
        Some(())
    }
}
