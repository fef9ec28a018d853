//! Connections that are no Service's, but could be taken for one's. A flow holds such a connection's tuple, or moves its
//! source port if a Service's flow has the tuple already.

use lb_common::{
    flow::{Path, Traits},
    internal::{
        flags::{AddressFlags, FlowFlags},
        lookup::Lookup,
        protocol::Direction,
    },
    observe::Hook as Place,
    tuple::Tuple,
};

use super::{Flow, source_port, table};
use crate::{
    balance::frontend::{Plan, address_is},
    kernel::maps,
    packet::{Arrival, Packet, Via},
    report::Service,
};

/// Whether the tuple may be addressed to an endpoint of some Service.
#[inline(always)]
pub fn may_be_to_endpoint(tuple: &Tuple) -> bool {
    maps::policy().is_some_and(|policy| policy.endpoints.may_hold(&tuple.destination(), tuple.kind))
}

/// Whether a reply to this source, were it this node's, could be taken for ours.
#[inline(always)]
pub fn is_from_contested_port(plan: &impl Lookup, tuple: &Tuple) -> bool {
    source_port::is_contested(tuple.ports.src())
        || (maps::live().is_some_and(|live| live.destinations.may_hold(&tuple.src))
            && plan.entry(&tuple.src, tuple.ports.src(), tuple.kind).is_some())
}

global! {
    /// Makes the flow, if the packet opens such a connection.
    ///
    /// At egress that is one from a port of this node's that a frontend or SNAT uses too. At ingress it is one straight
    /// to an endpoint, which its client may also reach through the Service, and from the same port.
    pub fn foreign_flow(arrival: &Arrival, packet: &Packet, flow: &mut Flow) -> Option<()> {
        let tuple = &packet.tuple;
        let path = if !packet.opens() || arrival.came(Via::OTHER_HOST) {
            None
        } else if arrival.at(Place::TcEgress) {
            (is_from_contested_port(&Plan, tuple) && address_is(&tuple.src, AddressFlags::LOCAL)).then_some(Path::FOREIGN)
        } else {
            (may_be_to_endpoint(tuple) || reply_is_translated(arrival.now, &tuple.reversed())).then_some(Path::DNAT)
        }?;
        *flow = Flow::new(*tuple, Traits::of(tuple.kind, path, FlowFlags::empty()), Service::NONE);
        Some(())
    }
}

/// Whether egress would take a packet with this tuple for a Service's reply. Its backend may have left the plan.
#[inline(always)]
fn reply_is_translated(now: u64, reply: &Tuple) -> bool {
    table::find(reply, now).is_some_and(|holder| {
        holder.direction() == Direction::Reply
            && holder.record().is_some_and(|record| Traits(record.traits.get()).path() == Path::DNAT)
    })
}
