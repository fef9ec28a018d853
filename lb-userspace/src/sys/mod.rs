//! The kernel's interfaces, with no knowledge of Fairlead: `bpf()`, netlink and sysctls.

pub(crate) mod bpf;
pub mod netlink;
pub mod sysctl;
