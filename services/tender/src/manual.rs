//! The manual pages and the commented configuration files, for Tender's package.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::Command;

use crate::config;

pub fn write(program: Command, folder: &Path) -> Result<()> {
    let write = || {
        fs::create_dir_all(folder)?;
        for daemon in config::DAEMONS.iter().filter_map(|name| program.find_subcommand(name)) {
            fs::write(folder.join(format!("{}.toml", daemon.get_name())), config::example(daemon))?;
        }
        clap_mangen::generate_to(program, folder)
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))
}
