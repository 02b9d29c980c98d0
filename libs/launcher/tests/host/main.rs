//! The launcher against real cgroups and real processes. Most of this needs root.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod bursts;
mod devices;
mod discovery;
mod doctor;
mod endings;
mod environment;
mod folders;
mod limits;
mod memory;
mod programs;
mod pure_v2;
mod recovery;
mod relays;
mod roles;
mod scratch;
mod signals;
mod slots;
mod speed;
mod support;
mod unisolated;
