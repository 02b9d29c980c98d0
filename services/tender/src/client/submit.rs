//! `tender submit`.

use anyhow::Result;

use super::terminal::print;
use super::{JobOptions, connect};

pub async fn run(options: JobOptions) -> Result<()> {
    let spec = options.into_spec().await?;
    print(connect().await?.submit(spec).await?.to_string()).await
}
