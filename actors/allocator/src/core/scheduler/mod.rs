//! Carries out what the policies decide, and keeps the state and the index in step.
//!
//! After each input, [`schedule`] hands out what has become possible, and [`review`] does what can be
//! done for the requests that still wait.

pub mod agents;
pub mod ahead;
pub mod capacity;
pub mod evictions;
pub mod holding;
pub mod next_request;
pub mod offers;
pub mod placement;
pub mod quota_lines;
pub mod requests;
pub mod review;
pub mod schedule;
pub mod withdrawal;
