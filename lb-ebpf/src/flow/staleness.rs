//! Which flow gives way first, wherever room is short: in the table, in a bucket of its index, or among ports.

use lb_common::{
    flow::{Record, Traits, Word},
    internal::flags::FlowFlags,
};

/// How long a proven client's handshake or unanswered datagram is spared, which is time enough to repeat a SYN-ACK.
const SPARED_SECONDS: u32 = 3;

/// How fit a record is to be reused: two more than its ticks without news, or one of the constants.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Staleness(pub u32);

impl Staleness {
    pub const IN_USE: Self = Self(0);
    pub const SPARED: Self = Self(1);
    pub const FREE: Self = Self(u32::MAX);

    #[inline(always)]
    pub fn of(record: &Record, word: Word, now: u64) -> Self {
        if word.busy() {
            Self::IN_USE
        } else if !word.live(now) {
            Self::FREE
        } else if record.may_give_way(word.state(), param!(hz)) {
            // Another CPU may have seen the next tick already.
            let quiet = ((now as u32).wrapping_sub(record.touched.get()) as i32).max(0) as u32;
            let is_spared = Traits(record.traits.get()).flags().contains(FlowFlags::PROVEN)
                && !word.state().closed()
                && !record.is_answered_lookup(word.state(), param!(hz))
                && quiet < SPARED_SECONDS * param!(hz);
            if is_spared { Self::SPARED } else { Self(quiet + 2) }
        } else {
            Self::IN_USE
        }
    }
}
