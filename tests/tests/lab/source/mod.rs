//! From objects to traffic: the watches, the plan, and how they compare with kube-proxy.

mod cases;
mod command;
mod differential;
mod drift;
mod locality;
mod polite;
mod relay;
mod watches;
