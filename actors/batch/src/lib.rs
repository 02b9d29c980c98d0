//! The framework behind `tender run` and `tender submit`.
//!
//! It uses the public protocol like any other framework, and is trusted to launch tasks for other users.

mod actor;
mod archive;
pub mod core;
#[cfg(test)]
mod damage;
mod effects;
mod in_job;
mod log;
mod spans;
mod wire;

pub use actor::start;
pub use archive::{STREAM as ARCHIVE_STREAM, make as make_archive};
pub use log::restore::mark as mark_restored;
pub use log::{STREAM as JOB_STREAM, make as make_log};
