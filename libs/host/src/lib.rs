//! What a Tender agent does to a machine: cgroups, device rules, accounts and NVML.
//!
//! Every call here blocks, and NVML calls can hang, so keep them off an actor's thread.

pub mod cgroup;
#[cfg(test)]
mod damage;
pub mod error;
pub mod gpu;
mod heap;
pub mod machine;
mod output_file;
pub mod process;
pub mod rights;
pub mod timings;
mod tree;

pub use error::{Concern, HostError};
pub use heap::Heap;
pub use output_file::open_for_output;
pub use rights::open_as;
pub use timings::Timing;
pub use tree::remove_tree;
