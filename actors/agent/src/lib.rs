//! The actor that owns one machine and has the last word on every launch.
//!
//! [`core`] decides, and the rest carries out what it decided.

pub mod core;
