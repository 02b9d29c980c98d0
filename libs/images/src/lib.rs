//! Pulls, verifies, unpacks and caches OCI images, and finds the GPU driver's files for a container.
//!
//! Every call here blocks.

mod archive;
mod cache;
mod compression;
#[cfg(test)]
mod damage;
mod digest;
pub mod driver;
mod error;
mod fetch;
mod manifest;
mod registry;
mod unpack;
mod watch;

pub use cache::{Cache, Image, Owner};
pub use error::{Error, Kind};
pub use fetch::{Fetched, Source, fetch};
pub use manifest::Defaults;
pub use registry::{Login, Registries, RegistryPolicy};
pub use watch::Watch;
