//! What a Tender agent does to a machine: cgroups, device rules, NVML and the launcher.
//!
//! Every call here blocks, and NVML calls can hang, so keep them off an actor's thread.

pub mod cgroup;
#[cfg(test)]
mod damage;
pub mod doctor;
mod error;
pub mod gpu;
mod heap;
pub mod launcher;
pub mod machine;
mod process;
mod rights;
mod steps;
mod tree;

pub use error::{Concern, StepError};
pub use heap::Heap;
pub use rights::open_as;
pub use steps::Step;
pub use tree::remove_tree;
