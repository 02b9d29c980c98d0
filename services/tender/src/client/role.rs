//! `tender role`.

use anyhow::Result;
use bus_schema::v1::{RoleSettings, SetRole};
use bus_schema::{Milli, ResourceSpec, RoleName, Seconds};

use super::connect;
use super::job_options::duration;
use super::terminal::{print, say};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set a role's weight, guarantee, limit or time limits; what is not named is kept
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
        /// The time limit of tasks that name none, such as 4h, or none
        #[arg(long, value_name = "DURATION", value_parser = time)]
        default_time: Option<Seconds>,
        /// The longest time limit that a task may have, such as 2d, or none
        #[arg(long, value_name = "DURATION", value_parser = time)]
        max_time: Option<Seconds>,
    },
}

fn weight(text: &str) -> Result<Milli> {
    Ok(if text.eq_ignore_ascii_case("none") { Milli::ONE } else { text.parse()? })
}

fn time(text: &str) -> Result<Seconds> {
    if text.eq_ignore_ascii_case("none") { Ok(Seconds::new(0)) } else { duration(text) }
}

pub async fn run(command: Command) -> Result<()> {
    let Command::Set { name, weight, guarantee, limit, default_time, max_time } = command;
    let mut change = SetRole::new(name);
    change.weight = weight;
    change.guarantee = guarantee;
    change.limit = limit;
    change.default_time_secs = default_time;
    change.max_time_secs = max_time;
    let reply = connect().await?.set_role(&change).await?;
    for warning in reply.warnings {
        say(warning.message).await;
    }
    let RoleSettings { weight, guarantee, limit, default_time_secs, max_time_secs, .. } =
        reply.body;
    let weight = weight.unwrap_or(Milli::ONE);
    let [default, max] = [default_time_secs, max_time_secs]
        .map(|time| time.map_or("none".into(), |time| time.to_string()));
    let shares = format!("weight {weight}, guarantee {guarantee}, limit {limit}");
    print(format!("role {}: {shares}, default time {default}, max time {max}", change.name)).await
}
