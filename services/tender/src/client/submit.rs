//! `tender submit`.

use anyhow::{Result, ensure};

use super::terminal::print;
use super::{JobOptions, connect, traced};

pub async fn run(options: JobOptions) -> Result<()> {
    let spec = options.into_spec().await?;
    ensure!(spec.pty.is_none(), "a queued job has nobody at its terminal: use `tender run --pty`");
    print(traced::submit("tender submit", &connect().await?, spec).await?.to_string()).await
}
