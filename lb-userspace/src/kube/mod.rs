//! Talking to the API server, whatever the kind of object.

mod client;
mod definition;
pub(crate) mod events;
mod health;
mod pace;
mod reflector;
mod request;
mod split;
#[cfg(test)]
mod tests;
mod transport;
mod watch;
mod wire;

pub use client::{API_THREAD_NAME, ApiThread, connect};
pub(crate) use client::{agent_client, client_config};
pub(crate) use health::Tracker;
pub use health::{Counts, Health};
pub use watch::{Change, Mirror, Resource, Watch};
