//! Submit jobs to a Tender cluster, follow them, and write frameworks.

mod connection;

pub use connection::{Connection, SettingsError, default_dev_dir};
