//! Fairlead's agent. Data flows one way: source → plan → dataplane.

pub mod agent;
pub mod announce;
pub mod cli;
pub mod config;
pub mod controller;
pub mod dataplane;
pub mod doctor;
pub mod gateway;
pub mod host;
pub mod inspect;
pub mod logging;
pub mod plan;
pub mod pools;
pub mod serve;
pub mod source;
mod sys;
