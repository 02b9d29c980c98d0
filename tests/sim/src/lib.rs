//! Runs Tender's real allocator, proxy, batch and agent cores on a simulated clock and network.
//!
//! A seed replays a run exactly. A [`Checker`], which shares no logic with the cores, watches each one.

mod agenda;
pub mod batch_wire;
mod checker;
mod client;
pub mod faults;
mod machine;
pub mod pack;
pub mod replay;
mod world;

pub use checker::Checker;
pub use client::{Client, Manner, Work};
pub use machine::{Node, Running, machine};
pub use world::{Jobs, World};
