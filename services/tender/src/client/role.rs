//! `tender role` and `tender fair-share`.

use anyhow::Result;
use bus_schema::v1::{FairShare, RoleSettings, SetRole};
use bus_schema::{Milli, ResourceSpec, RoleName, Seconds};

use super::connect;
use super::job_options::duration;
use super::terminal::{print, say};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set a role's weight, guarantee, limits or rights; what is not named is kept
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
        /// Whether its jobs may be --urgent, and so take the place of ordinary jobs
        #[arg(long, value_name = "BOOL")]
        may_preempt: Option<bool>,
        /// How long an ordinary job must have run before that, such as 30m, or none
        #[arg(long, value_name = "DURATION", value_parser = time)]
        min_run_time: Option<Seconds>,
        /// How far a job's --priority counts against other users' jobs in the role; at first 0
        #[arg(long, value_name = "N", allow_negative_numbers = true)]
        max_priority: Option<i32>,
        /// End a task whose GPUs have been idle for so long if other work needs its place, such as 2h, or none
        #[arg(long, value_name = "DURATION", value_parser = time)]
        idle_gpu_timeout: Option<Seconds>,
    },
}

#[derive(clap::Args)]
pub struct FairShareArgs {
    /// After how long past use counts for half, such as 7d, or none to leave it aside
    #[arg(long, value_name = "DURATION", value_parser = time)]
    half_life: Option<Seconds>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn weight(text: &str) -> Result<Milli> {
    Ok(if text.eq_ignore_ascii_case("none") { Milli::ONE } else { text.parse()? })
}

fn time(text: &str) -> Result<Seconds> {
    if text.eq_ignore_ascii_case("none") || text == "0" {
        Ok(Seconds::new(0))
    } else {
        duration(text)
    }
}

pub async fn run(command: Command) -> Result<()> {
    let Command::Set {
        name,
        weight,
        guarantee,
        limit,
        default_time,
        max_time,
        may_preempt,
        min_run_time,
        max_priority,
        idle_gpu_timeout,
    } = command;
    let mut change = SetRole::new(name);
    change.weight = weight;
    change.guarantee = guarantee;
    change.limit = limit;
    change.default_time_secs = default_time;
    change.max_time_secs = max_time;
    change.may_preempt = may_preempt;
    change.min_run_time_secs = min_run_time;
    change.max_priority = max_priority;
    change.idle_gpu_timeout_secs = idle_gpu_timeout;
    let reply = connect().await?.set_role(&change).await?;
    for warning in reply.warnings {
        say(warning.message).await;
    }
    let rights = [
        reply.body.may_preempt.map(|may| format!(", may preempt {may}")),
        reply.body.min_run_time_secs.map(|least| format!(", min run time {least}")),
        reply.body.max_priority.map(|most| format!(", max priority {most}")),
        reply.body.idle_gpu_timeout_secs.map(|it| format!(", idle GPU timeout {it}")),
    ];
    let rights: String = rights.into_iter().flatten().collect();
    let RoleSettings { weight, guarantee, limit, default_time_secs, max_time_secs, .. } =
        reply.body;
    let weight = weight.unwrap_or(Milli::ONE);
    let [default, max] = [default_time_secs, max_time_secs]
        .map(|time| time.map_or("none".into(), |time| time.to_string()));
    let shares = format!("weight {weight}, guarantee {guarantee}, limit {limit}");
    print(format!("role {}: {shares}, default time {default}, max time {max}{rights}", change.name))
        .await
}

pub async fn fair_share(args: FairShareArgs) -> Result<()> {
    let mut change = FairShare::new();
    change.half_life_secs = args.half_life;
    let reply = connect().await?.fair_share(&change).await?;
    for warning in reply.warnings {
        say(warning.message).await;
    }
    print(match reply.body.half_life_secs.filter(|it| it.as_millis() > 0) {
        _ if args.json => serde_json::to_string(&reply.body)?,
        Some(half_life) => format!("past use counts, with a half-life of {half_life}"),
        None => "past use does not count".into(),
    })
    .await
}
