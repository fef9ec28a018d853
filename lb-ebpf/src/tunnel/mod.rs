//! Direct server return beyond the plain case: the tunnel's far end, and flows that this node never saw open.

pub mod receive;
pub mod second_chance;
