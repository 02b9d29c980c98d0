//! `tender completions`.

use anyhow::Result;
use bus_schema::v1::Stream;
use clap::CommandFactory;
use clap_complete::Shell;

use super::terminal::write;

pub async fn run(shell: Shell) -> Result<()> {
    // Into memory first, since the generator panics when a pipe closes.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Command::command(), "tender", &mut script);
    write(Stream::Stdout, &script).await
}
