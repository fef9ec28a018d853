//! A flow table's size and layout.

use std::{fmt, num::ParseIntError, str::FromStr};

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
