//! Kubernetes objects, and the two places that agents read them from.

mod api;
mod api_server;
mod bulk;
mod endpoint;
mod service;
mod store;
mod sync;

pub use api::*;
pub use api_server::*;
pub use bulk::*;
pub use endpoint::*;
pub use service::*;
pub(crate) use store::*;
