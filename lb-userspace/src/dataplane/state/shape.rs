//! A flow table's size and layout.

use std::{fmt, num::ParseIntError, str::FromStr};

use lb_common::table::buckets_for;

use crate::dataplane::kernel::pinned::{self, Scope};

/// Written as `512000` in layout 1, and as `512000-v2` in a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub flows: u32,
    pub layout: u32,
}

impl Shape {
    pub fn folder(self) -> String {
        format!("flows-{self}")
    }

    /// The names of the maps that it has.
    pub fn parts(self) -> impl Iterator<Item = &'static str> {
        pinned::in_scope(Scope::Table).filter(move |part| part.version <= self.layout).map(|part| part.name)
    }

    /// The buckets of a new table that `established` flows are to move into.
    ///
    /// Layout 2 pays for half of its details with a smaller index: 5.3 entries of a bucket's 16 when it is full, not 4.
    /// A flow that is moved into a full bucket finds no place, which even then is one in 7,000, and at half of that load
    /// one in 30 million. A move must lose none, so a table that starts fuller keeps the larger index.
    pub fn buckets(self, established: u32) -> u32 {
        if self.layout == 1 || established > self.flows / 2 {
            buckets_for(self.flows)
        } else {
            (self.flows * 3).div_ceil(8)
        }
    }
}

impl fmt::Display for Shape {
    /// The alternate form is for people.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { flows, layout } if f.alternate() => write!(f, "a table of {flows} flows in layout {layout}"),
            Self { flows, layout: 1 } => write!(f, "{flows}"),
            Self { flows, layout } => write!(f, "{flows}-v{layout}"),
        }
    }
}

impl FromStr for Shape {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        let (flows, layout) = text.split_once("-v").unwrap_or((text, "1"));
        Ok(Self { flows: flows.parse()?, layout: layout.parse()? })
    }
}
