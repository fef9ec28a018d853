//! The plans that did not fit, and what has to happen before each is worth another try.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::tables::Capacity;
use crate::plan::ServicePlan;

/// How soon a write that the kernel failed is tried again.
pub(super) const AFTER_FAILURE: Duration = Duration::from_secs(1);

pub(super) struct Waiting {
    pub plan: Arc<ServicePlan>,
    pub need: Need,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// Only its turn, or the end of a grace period. It has not been refused.
    Turn,
    Time(Instant),
    Service,
    Endpoints(usize),
    /// So much `room`, of which it would keep `taken`.
    Room {
        room: Capacity,
        taken: Capacity,
    },
    /// The arena in one piece, which a new generation has. Until then it keeps backends that have gone.
    Compaction {
        room: Capacity,
    },
}

/// What is free.
#[derive(Clone, Copy)]
pub(super) struct Supply {
    pub services: usize,
    pub endpoints: usize,
    pub room: Capacity,
    pub now: Instant,
}

impl Need {
    pub fn is_met_by(self, supply: Supply) -> bool {
        match self {
            Self::Turn => true,
            Self::Time(time) => supply.now >= time,
            Self::Service => supply.services > 0,
            Self::Endpoints(endpoints) => supply.endpoints >= endpoints,
            Self::Room { room, .. } | Self::Compaction { room } => supply.room.covers(room),
        }
    }
}
