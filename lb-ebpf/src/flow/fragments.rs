//! Giving later fragments the ports of their datagram's first.

use lb_common::{
    internal::flags::AddressFlags,
    memory::{FirstFragment, FragmentKey},
    observe::{Hook as Place, Reason},
    tuple::Ports,
};

use crate::{
    balance::frontend::{address_is, whole_address},
    kernel::{Stop, maps},
    packet::{Arrival, Packet, Shape, Via},
};

/// How long after the first fragment the others may come, in seconds.
const WINDOW_SECONDS: u32 = 5;

global! {
    pub fn follow_first_fragment(arrival: &Arrival, packet: &mut Packet) -> Result<(), Stop> {
        let (tuple, tick) = (&packet.tuple, arrival.now as u32);
        let key = FragmentKey { src: tuple.src, dst: tuple.dst, id: packet.fragment_id, protocol: tuple.kind.0 };
        if packet.is(Shape::FIRST_FRAGMENT) {
            // Also when it is not ours, so that the rest is then known not to be.
            if !arrival.is_trace() {
                let _ = maps::FRAGMENTS.insert(key, FirstFragment { ports: tuple.ports.0, seen: tick }, 0);
            }
            return Ok(());
        }
        if let Some(first) = maps::value(maps::FRAGMENTS.get_ptr_mut(key))
            && (tick.wrapping_sub(first.seen) as i32) < (WINDOW_SECONDS * param!(hz)) as i32
        {
            packet.tuple.ports = Ports(first.ports);
            return Ok(());
        }
        // On the node's own addresses it may be the host's, which can put fragments in order.
        let ours = arrival.came(Via::TUNNEL)
            || (arrival.at(Place::TcIngress)
                && whole_address(tuple).is_some()
                && !address_is(&tuple.dst, AddressFlags::LOCAL));
        Err(if ours { Stop::drop(Reason::FragmentUnmatched) } else { Stop::PASS })
    }
}
