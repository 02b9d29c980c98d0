//! Mesos' JSON, and what it means in Tender's terms. Nothing here does I/O.

pub mod call;
pub mod event;
mod lenient;
pub mod status;
pub mod task;
#[cfg(test)]
mod tests;

/// The release whose API this is. Clients read it as digits and dots.
pub const VERSION: &str = "1.11.0";

pub fn unsupported(what: &str, remedy: &str) -> String {
    format!("{what} not supported by Tender's Mesos gateway: {remedy}")
}
