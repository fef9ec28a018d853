//! Gateway API at layer 4: the objects, and what they mean together.
//!
//! The agent's planner and the controller share this one resolution, so that status tells what nodes forward.
//! It does no I/O and reads no clock.
#![forbid(unsafe_code)]

mod backends;
mod condition;
mod listeners;
mod objects;
mod resolve;
mod store;
mod validate;

#[cfg(test)]
mod tests;

pub use backends::{Backends, ServicePorts, Share};
pub use condition::Condition;
pub use objects::*;
pub use resolve::{ResolvedGateway, ResolvedListener, class_accepted};
pub use store::{Affected, Store};

/// The `controllerName` of the GatewayClasses that Fairlead serves.
pub const CONTROLLER_NAME: &str = "fairlead.dev/gateway";

/// Gateway API's group.
pub const GROUP: &str = "gateway.networking.k8s.io";
