//! Why a stage takes a packet no further.

use lb_common::observe::Reason;

use super::global::Outcome;

/// An [`Ending`] as one integer, which a stage hands up through global functions at no cost.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stop(u32);

pub enum Ending {
    /// Not ours, or not this hook's business.
    Pass,
    /// Mid-flow TCP for a frontend, with no flow. Conntrack may know it.
    Stray,
    /// Mid-flow DSR with no flow.
    SecondChance,
    /// For the agent's packet socket only.
    Hide,
    Drop(Reason),
    /// A drop that the sender is told of.
    Refuse(Reason),
}

impl Stop {
    pub const PASS: Self = Self(0);
    pub const STRAY: Self = Self(1);
    pub const SECOND_CHANCE: Self = Self(2);
    pub const HIDE: Self = Self(3);

    const DROP: u32 = 0x100;
    const REFUSE: u32 = 0x200;
    /// In a packed `Result`: the rest is the value.
    const OK: u32 = 1 << 30;

    #[inline(always)]
    pub const fn drop(reason: Reason) -> Self {
        Self(Self::DROP | reason as u32)
    }

    #[inline(always)]
    pub const fn refuse(reason: Reason) -> Self {
        Self(Self::DROP | Self::REFUSE | reason as u32)
    }

    /// None when this is no drop.
    #[inline(always)]
    pub const fn reason(self) -> Option<Reason> {
        if self.0 & Self::DROP != 0 { Reason::from_code(self.0 & 0xff) } else { None }
    }

    #[inline(always)]
    pub const fn ending(self) -> Ending {
        match (self, self.reason()) {
            (_, Some(reason)) if self.0 & Self::REFUSE != 0 => Ending::Refuse(reason),
            (_, Some(reason)) => Ending::Drop(reason),
            (Self::STRAY, None) => Ending::Stray,
            (Self::SECOND_CHANCE, None) => Ending::SecondChance,
            (Self::HIDE, None) => Ending::Hide,
            (_, None) => Ending::Pass,
        }
    }
}

argument!(Stop as u32, |stop| stop.0, |raw| Some(Stop(raw)));
argument!(Reason as u32, |reason| reason as u32, |raw| Reason::from_code(raw));
outcome!(Stop, |stop| stop.0, |raw| Stop(raw));

/// The value must pack into 30 bits.
impl<T: Outcome> Outcome for Result<T, Stop> {
    #[inline(always)]
    fn pack(self) -> u32 {
        match self {
            Ok(value) => Stop::OK | value.pack(),
            Err(stop) => stop.0,
        }
    }

    #[inline(always)]
    fn unpack(raw: u32) -> Self {
        if raw & Stop::OK != 0 { Ok(T::unpack(raw & !Stop::OK)) } else { Err(Stop(raw)) }
    }
}
