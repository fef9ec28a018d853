//! Tests that need the lab, as modules of one binary. They need root: run them with `cargo xtask test`.

mod balancer;
mod doctor;
mod drivers;
mod ejection;
mod firewalls;
mod gateway;
mod guests;
mod health;
mod host_changes;
mod inspect;
mod install;
mod layouts;
mod lifecycle;
mod manifests;
mod migration;
mod netfilter;
mod node;
mod old_kernel;
mod packets;
mod restart;
mod rig;
mod slow_listing;
mod soak;
mod source;
mod traffic;
mod weights;
