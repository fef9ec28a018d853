//! From Kubernetes JSON to the plan's input, reading only the fields that it uses.

mod document;
mod fields;
mod node;
mod service;
mod slice;
mod spelling;

pub(super) use document::{Id, Outcome, decode};
pub(super) use fields::HEADLESS_LABEL;
pub use fields::PROXY_NAME_LABEL;
pub(crate) use node::DecodedNode;
pub(super) use service::DecodedService;
pub(super) use slice::DecodedSlice;
