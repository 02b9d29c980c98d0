//! `tender role`.

use anyhow::Result;
use bus_schema::v1::{RoleSettings, SetRole};
use bus_schema::{Milli, ResourceSpec, RoleName};

use super::connect;
use super::terminal::{print, say};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set a role's weight, guarantee or limit; what is not named is kept
    Set {
        /// Such as research or research/vision
        name: RoleName,
        /// Its share relative to its siblings', or none for the usual 1
        #[arg(long, value_name = "W", value_parser = weight)]
        weight: Option<Milli>,
        /// Kept for it, such as cpus=32,gpus=4, or none
        #[arg(long, value_name = "SPEC")]
        guarantee: Option<ResourceSpec>,
        /// The most that it may use, such as gpus=8, or none
        #[arg(long, value_name = "SPEC")]
        limit: Option<ResourceSpec>,
    },
}

fn weight(text: &str) -> Result<Milli> {
    Ok(if text.eq_ignore_ascii_case("none") { Milli::ONE } else { text.parse()? })
}

pub async fn run(Command::Set { name, weight, guarantee, limit }: Command) -> Result<()> {
    let mut change = SetRole::new(name);
    (change.weight, change.guarantee, change.limit) = (weight, guarantee, limit);
    let reply = connect().await?.set_role(&change).await?;
    for warning in reply.warnings {
        say(warning.message).await;
    }
    let RoleSettings { weight, guarantee, limit, .. } = reply.body;
    let weight = weight.unwrap_or(Milli::ONE);
    print(format!("role {}: weight {weight}, guarantee {guarantee}, limit {limit}", change.name))
        .await
}
