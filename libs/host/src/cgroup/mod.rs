//! Confinement by cgroups, on v2, v1 and hybrid hosts. Everything here fails closed.

mod bpf;
mod cores;
mod cpusets;
mod devices;
mod dirs;
mod extra_devices;
pub(crate) mod file;
mod isolation;
mod layout;
mod limits;
mod root;
mod scope;
mod step;
mod task;

pub use extra_devices::{USUAL_DEVICES, check_extra_device};
pub use isolation::remedy;
pub use isolation::{Confinement, DeviceControl, Isolation, Limits};
pub use layout::Layout;
pub use root::Root;
pub(crate) use root::TASK_PREFIX;
#[cfg(test)]
pub(crate) use root::read_record;
pub use scope::Scope;
pub use step::StepCgroup;
pub use task::{TaskCgroup, Usage, holds_process};
