//! The one task model: what to run, where it may go, and how it ended. This is no public API.
//!
//! Each is defined here, checked here, and carried whole. The public messages have the same fields flat,
//! which `message!` writes for them from these definitions.

#[macro_use]
mod placement;
#[macro_use]
mod process;
#[macro_use]
mod result;

pub use placement::Placement;
pub use process::ProcessSpec;
pub use result::TaskResult;
