//! A Kubernetes cluster's network in namespaces, for the tests, the demo and the benchmarks.
//!
//! ```text
//! client ── router ══ lan ══╤═ n1 ─┬─ routed pods
//! API server ─┘             │      └─ cni0 ── bridged pods
//!                           └═ n2 ── …
//! ```
//!
//! Nothing here is linked to the machine's own network, and labs can run side by side. Whatever fails panics with
//! the reason, but for the `try_` functions.
//!
//! ```no_run
//! use lb_tests::{Family::V4, Lab};
//!
//! let lab = Lab::with_nodes(2);
//! let (a, b) = (lab.node(1).pod("a"), lab.node(2).pod("b"));
//! let dns = lab.service("dns").udp(53).backends([&a]).apply();
//! let stream = lab.client().udp(dns.vip(V4));
//! dns.set_backends([&b]);
//! assert_eq!(stream.next_speaker(), "b");
//! ```

mod agent;
mod bystander;
mod cluster;
mod counters;
mod lab;
mod net;
mod system;
pub mod testbed;
mod traffic;

pub use agent::*;
pub use bystander::*;
pub use cluster::*;
pub use counters::*;
pub use lab::*;
pub use net::*;
pub use system::*;
pub use traffic::*;
