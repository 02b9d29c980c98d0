//! Confinement by cgroups, on v2, v1 and hybrid hosts. Every step fails closed.

mod file;
mod isolation;
mod layout;
mod scope;

pub(crate) use isolation::remedy;
pub use isolation::{DeviceControl, Isolation, Limits};
pub(crate) use layout::Layout;
pub use scope::Scope;
