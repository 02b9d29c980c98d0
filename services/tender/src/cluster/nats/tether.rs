//! Ties a child's life to its parent's, also when the parent is killed.
//!
//! Only the child can ask the kernel for that, so it starts as this program, asks, and then execs.

use std::os::unix::process::{CommandExt, parent_id};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

#[derive(clap::Args)]
pub struct Tether {
    parent: u32,
    program: PathBuf,
    args: Vec<std::ffi::OsString>,
}

impl Tether {
    /// A command for `program`, which dies with the thread that spawns it.
    pub fn command(program: &Path) -> Command {
        let mut command = Command::new(crate::cluster::own_program());
        command.args(["tether", "--", &std::process::id().to_string()]).arg(program);
        command
    }

    pub fn exec(self) -> Result<()> {
        set_pdeathsig(Signal::SIGKILL).context("cannot tie this process to its parent")?;
        ensure!(parent_id() == self.parent, "the parent has ended already");
        let error = Command::new(&self.program).args(self.args).exec();
        Err(error).with_context(|| format!("cannot execute {}", self.program.display()))
    }
}
