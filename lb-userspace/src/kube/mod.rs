//! Talking to the API server, whatever the kind of object.

mod client;
pub(crate) mod events;
mod health;
mod reflector;
mod split;
mod watch;

pub use client::{API_THREAD_NAME, ApiThread, connect};
pub(crate) use client::{client_config, client_for};
pub(crate) use health::Tracker;
pub use health::{Counts, Health};
pub use watch::{Change, Mirror, Resource, Watch};
