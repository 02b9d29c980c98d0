//! Allocation, shown on the real cores in simulated time.
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a test fails by panicking, in its helpers too"
)]

mod ahead;
mod counts;
mod crowds;
mod explanations;
mod fair_share;
mod faults;
mod gangs;
mod gpu_sizes;
mod headroom;
mod late_messages;
mod order;
mod peers;
mod placement;
mod preemption;
mod properties;
mod quotas;
mod racks;
mod regrouping;
mod sharing;
mod silence;
mod starvation;
mod support;
mod takeovers;
