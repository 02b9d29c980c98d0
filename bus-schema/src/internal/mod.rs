//! What actors say to each other, on the subjects under `tender.internal`. This is no public API.
//!
//! Any of these messages may be lost, doubled or late. So state is sent whole and again, commands
//! are idempotent and expire, and a sender that was replaced is told apart by its epoch or term.

mod agent;
mod backoff;
mod devices;
mod directory;
mod history;
mod ids;
mod image;
pub mod in_job;
mod offers;
mod packing;
mod places;
mod query;
mod route;
mod shape;
mod shard;
pub mod timing;

pub use agent::*;
pub use backoff::Backoff;
pub use devices::*;
pub use directory::*;
pub use history::*;
pub use ids::*;
pub use image::*;
pub use offers::*;
pub use packing::packed_bytes;
pub use places::*;
pub use query::*;
pub use route::*;
pub use shape::Shape;
pub use shard::*;
