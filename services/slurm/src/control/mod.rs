//! The commands that change jobs and nodes, and `scontrol show`.

mod scancel;
mod scontrol;
mod show;

pub use scancel::run as scancel;
pub use scontrol::run as scontrol;
