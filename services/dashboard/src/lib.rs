//! The read-only web dashboard. It is an ordinary client, and reads only the public API.
//!
//! [`view`] keeps one shared picture of the cluster. `overview` works out what the first page says
//! about it, `web` serves that as JSON, and the scripts in `assets` draw it.

mod overview;
pub mod view;
mod web;

pub use web::{is_loopback, router};
