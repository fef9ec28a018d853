//! The files that users write: reading their documents, and noticing when they change.

pub mod documents;
mod watch;

pub use watch::FileWatch;
pub(crate) use watch::Stamp;
