//! `tender backup` and `tender restore`.

mod file;
pub mod restore;
pub mod take;

use std::path::{Path, PathBuf};

use anyhow::Result;
use tender_client::Connection;

use super::setup::{DEFAULT_DIR, Setup};

#[derive(clap::Args)]
pub struct Options {
    file: PathBuf,
    /// The folder of `tender init`. Without one, NATS is found as for any command
    #[arg(long, value_name = "D", default_value = DEFAULT_DIR)]
    dir: PathBuf,
}

/// The folder's own login, if there is a folder.
fn connection(dir: &Path) -> Result<Connection> {
    Ok(if Setup::exists(dir)? { Setup::open(dir)?.connection()? } else { Connection::from_env()? })
}
