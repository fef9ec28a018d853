//! The clients that have completed a handshake, which a forged source cannot. A flood of SYNs evicts theirs last.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use lb_common::{
    flow::{Path, Record, Traits},
    internal::protocol::Protocol,
    shared::Shared32,
};

const SLOT_BITS: u32 = 12;

/// The last word of a client's address. A newer client takes an older one's slot.
#[btf_map]
static PROVEN: Array<Shared32, { 1 << SLOT_BITS }> = Array::new();

#[inline(always)]
fn slot(client: u32) -> Option<&'static Shared32> {
    PROVEN.get(client.swap_bytes().wrapping_mul(0x9e37_79b1) >> (32 - SLOT_BITS))
}

#[inline(always)]
pub fn has(client: u32) -> bool {
    slot(client).is_some_and(|slot| slot.get() == client)
}

/// For a flow that has just become established.
#[inline(always)]
pub fn note(record: &Record) {
    let (traits, client) = (Traits(record.traits.get()), record.sides[0].src.get());
    let is_proof = match traits.kind().transport() {
        // Under DSR anyone can make a flow look established.
        Some(Protocol::Tcp) => traits.path() != Path::DSR,
        Some(Protocol::Udp) | None => false,
    };
    // Reading first keeps a busy client's slot in every CPU's cache.
    if is_proof && let Some(slot) = slot(client).filter(|slot| slot.get() != client) {
        slot.set(client);
    }
}
