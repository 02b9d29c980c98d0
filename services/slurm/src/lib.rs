//! Slurm's commands, as an ordinary client of Tender's API. They are links to the `tender` program.
//!
//! A Slurm job is a Tender job, and one on several nodes is a gang that runs its command `once`. Its
//! command is [`batch`], which sets `SLURM_*` and becomes the script. `srun` starts steps.

mod allocation;
mod batch;
mod control;
mod getopt;
mod hostlist;
mod ids;
mod listings;
mod pattern;
mod request;
mod sbatch;
mod site;
mod srun;
#[cfg(test)]
mod tests;
mod units;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail};
use bus_schema::v1::JobRow;
use tender_cli::terminal::{PipeClosed, SPEAKER, print, say};

pub use request::header::has_header;

#[rustfmt::skip]
const COMMANDS: [&str; 10] =
    ["sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun", "sshare"];
/// Programs choose their options by it, so it is a release of Slurm whose commands these follow.
const VERSION: &str = "24.11.0-tender";

pub fn has_submitted(job: &JobRow) -> bool {
    job.labels.contains_key(request::PARTITION_LABEL)
}

/// Does nothing unless the program was called as one of Slurm's commands, or to start a batch script.
pub fn run_if_called(arguments: &[OsString]) -> Option<ExitCode> {
    let (program, rest) = arguments.split_first()?;
    if rest.first().is_some_and(|word| word == batch::COMMAND) {
        return Some(run(batch::COMMAND, &rest[1..]));
    }
    let called = Path::new(program).file_name()?;
    COMMANDS.into_iter().find(|name| called == *name).map(|name| run(name, rest))
}

fn run(name: &'static str, arguments: &[OsString]) -> ExitCode {
    SPEAKER.get_or_init(|| name);
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => {
            eprintln!("{name}: error: cannot start: {error}");
            return ExitCode::FAILURE;
        }
    };
    let code = runtime.block_on(async {
        match carry_out(name, arguments).await {
            Ok(code) => code,
            Err(error) if error.is::<PipeClosed>() => 128 + nix::libc::SIGPIPE as u8,
            Err(error) if error.is::<getopt::Help>() => {
                print(error.to_string()).await.map_or(1, |()| 0)
            }
            Err(error) => {
                say(format!("error: {error:#}")).await;
                1
            }
        }
    });
    // A read of stdin would hold up an orderly shutdown for ever.
    runtime.shutdown_background();
    code.into()
}

async fn carry_out(name: &str, arguments: &[OsString]) -> Result<u8> {
    let text =
        |word: &OsString| word.to_str().map(String::from).ok_or(anyhow!("{word:?} is not UTF-8"));
    let words = arguments.iter().map(text).collect::<Result<Vec<_>>>()?;
    match name {
        "sbatch" => return sbatch::run(&words).await,
        "srun" => return srun::run(&words).await,
        "salloc" => return allocation::salloc(&words).await,
        "scancel" => return control::scancel(&words).await,
        "scontrol" => control::scontrol(&words).await,
        "squeue" => listings::squeue::run(&words).await,
        "sacct" => listings::sacct::run(&words).await,
        "sinfo" => listings::sinfo::run(&words).await,
        "sacctmgr" => listings::accounts::sacctmgr(&words).await,
        "sshare" => listings::accounts::sshare(&words).await,
        _ => return batch::run(&words).await,
    }
    .map(|()| 0)
}

/// `tender slurm link DIR`. It replaces nothing but links to a `tender`, since a real Slurm may be there.
pub fn link(dir: &Path) -> Result<()> {
    let program = std::env::current_exe().context("cannot find this program")?;
    let is_ours = |link: &Path| {
        std::fs::read_link(link).is_ok_and(|target| target.ends_with("tender") || target == program)
    };
    let links = COMMANDS.map(|name| dir.join(name));
    if let Some(other) = links.iter().find(|it| it.symlink_metadata().is_ok() && !is_ours(it)) {
        bail!("{} is another program, so no link was made: choose another folder", other.display());
    }
    std::fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))?;
    links.iter().try_for_each(|link| {
        let removed = if is_ours(link) { std::fs::remove_file(link) } else { Ok(()) };
        let made = removed.and_then(|()| std::os::unix::fs::symlink(&program, link));
        made.with_context(|| format!("cannot make the link {}", link.display()))
    })
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
