//! Submit jobs to a Tender cluster, follow them, and write frameworks.
//!
//! ```no_run
//! use tender_client::schema::v1::JobSpec;
//! use tender_client::schema::{Milli, Resources};
//! use tender_client::{Client, Connection};
//!
//! # async fn example() -> Result<(), tender_client::Error> {
//! let client = Client::connect(&Connection::from_env()?).await?;
//! let job = JobSpec::new(vec!["hostname".into()], Resources::new(Milli::ONE, 512));
//! let id = client.submit(job).await?;
//! println!("job {id} {}", client.wait(id).await?.job.state);
//! # Ok(())
//! # }
//! ```
//!
//! For a framework, start at [`Client::driver`]; `examples/sweep.rs` is a whole one. [`Framework`] has the
//! bare verbs.

mod attach;
mod client;
mod cluster;
mod connection;
mod dial;
mod driver;
mod env_file;
mod error;
mod framework;
mod job_socket;
mod jobs;
mod origin;
mod output;
#[doc(hidden)]
pub mod site;
mod trust;

pub use bus_schema as schema;
pub use client::{Client, UNTRUSTED};
pub use connection::{Connection, SettingsError, default_dev_dir};
#[doc(hidden)]
pub use dial::dial;
pub use driver::{Driver, DriverSettings, Notice};
pub use error::Error;
pub use framework::{Events, Framework};
pub use output::{JobOutput, Output};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
