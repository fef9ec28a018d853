//! The programs and maps themselves: loading them, and reaching them through their pins.

mod clock;
mod load;
mod mapped;
mod maps;
pub(crate) mod pinned;
mod rcu;
mod scan;

#[cfg(test)]
pub(super) use self::mapped::faults;
pub use self::{
    clock::Clock,
    load::{OBJECT, PROGRAMS},
    mapped::Mapped,
    maps::{Maps, Plain, PlainArray, PlainHash, PlainPerCpu},
};
pub(super) use self::{
    load::{DatapathLog, Recipe, load},
    maps::PlainTrie,
    rcu::{GracePeriods, Period, Rcu},
};
