//! `tender submit`.

use anyhow::Result;

use super::attach::warn_of_unread_stdin;
use super::terminal::print;
use super::{JobOptions, connect, traced};

/// What `run` takes too.
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Your submits with the same token make one job [default: a new one]
    #[arg(long, value_name = "TEXT")]
    pub token: Option<String>,
    #[command(flatten)]
    pub job: JobOptions,
}

pub async fn run(args: Args) -> Result<()> {
    let asked = args.job.into_job().await?;
    let job = traced::submit("tender submit", &connect().await?, asked, args.token).await?;
    print(job.to_string()).await?;
    warn_of_unread_stdin().await
}
