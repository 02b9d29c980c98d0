//! `tender jobs` and `usage`.

use std::collections::BTreeMap;

use anyhow::Result;
use bus_schema::format_mib;
use bus_schema::v1::{Cause, JobRow, JobState, ListUsage, Usage, UsageRow};
use tender_cli::causes::causes;

use super::{Column, Format, hours, joined, optional};
use crate::client::job_filter::JobFilter;
use crate::client::moments::{self, span};
use crate::client::terminal::say;
use crate::client::{FAILED, connect};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: JobFilter,
    /// Every job of the last year, where the table would show the live ones and the last few that ended
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    format: Format,
}

pub async fn jobs(Args { filter, all, format }: Args) -> Result<u8> {
    let client = connect().await?;
    let mut list = filter.into_request(&client);
    let named = list.ids.clone();
    list.all = all || !named.is_empty() || list.since_ms.is_some();
    list.recent = format.is_table() && !list.all && list.states.is_empty() && list.name.is_none();
    let rows = client.find_jobs(list).await?;
    let causes = if format.is_table() { causes(&client, &rows).await } else { BTreeMap::new() };

    let now = moments::now_ms();
    let ran = |job: &JobRow| Some(span(job.started_at_ms?, job.ended_at_ms.unwrap_or(now)));
    // A first task that is still being set up counts as running before its job does.
    let running = |job: &JobRow| if job.state == JobState::Queued { 0 } else { job.tasks.running };
    let used = |job: &JobRow| {
        Some(job.usage).filter(|it| it.peak_mem_mib > 0 || it.cpu_secs.as_millis() > 0)
    };
    let held = |job: &JobRow| Some(job.usage).filter(|usage| *usage != Usage::new());
    let columns: &[Column<JobRow>] = &[
        ("ID", &|job| job.id.to_string()),
        ("NAME", &|job| job.name.clone()),
        ("USER", &|job| job.user.to_string()),
        ("ROLE", &|job| job.role.to_string()),
        ("STATE", &|job| job.state.to_string()),
        ("FINISHED", &|job| format!("{}/{}", job.tasks.finished, job.tasks.total)),
        ("RUNNING", &|job| running(job).to_string()),
        ("FAILED", &|job| job.tasks.failed.to_string()),
        ("EXIT", &|job| optional(job.exit_code)),
        ("CPUS", &|job| job.resources.cpus.to_string()),
        ("GPUS", &|job| match (&job.mig, job.gpu_mem_mib) {
            (Some(profile), _) => profile.clone(),
            (_, Some(mib)) if job.resources.gpus.0 == 0 => bus_schema::format_mib(mib),
            _ => job.resources.gpus.to_string(),
        }),
        ("MEMORY", &|job| format_mib(job.resources.mem_mib)),
        ("AGE", &|job| span(job.submitted_at_ms, now).to_string()),
        ("RAN", &|job| optional(ran(job))),
        ("PRIORITY", &|job| job.priority.to_string()),
        ("PEAK MEMORY", &|job| optional(used(job).map(|it| format_mib(it.peak_mem_mib)))),
        ("CPU TIME", &|job| optional(used(job).map(|it| it.cpu_secs))),
        ("GPU TIME", &|job| optional(held(job).map(|it| it.gpu_secs))),
        ("LEFT", &|job| optional(job.time_left_secs.map(|left| span(0, left.as_millis())))),
        ("WHERE OR WHY", &|job| where_or_why(job, causes.get(&job.id))),
    ];
    let spare = [
        "GPU TIME",
        "CPU TIME",
        "PEAK MEMORY",
        "PRIORITY",
        "ROLE",
        "RUNNING",
        "FAILED",
        "AGE",
        "MEMORY",
        "EXIT",
        "CPUS",
        "RAN",
        "FINISHED",
    ];
    format.show(&rows, columns, &spare).await?;
    let unlisted = named.into_iter().find(|&id| rows.iter().all(|row| row.id != id));
    let Some(id) = unlisted else { return Ok(0) };
    say(format!("there is no job {id}, or the other options leave it out")).await;
    Ok(FAILED)
}

fn where_or_why(job: &JobRow, in_the_cluster: Option<&Cause>) -> String {
    let standstill = [("stalled", job.stalled_secs), ("GPUs idle", job.idle_secs)];
    if let Some((what, secs)) = standstill.into_iter().find_map(|(what, secs)| Some((what, secs?)))
    {
        return format!("({what} {}) {}", span(0, secs.as_millis()), joined(&job.agents));
    }
    let cause = job.waits_for.as_ref().or(in_the_cluster);
    let words = match cause.filter(|&it| job.tasks.running == 0 || *it == Cause::Unreachable) {
        None if job.tasks.running == 0 && job.tasks.queued > 0 => "waiting",
        None => return joined(&job.agents),
        Some(Cause::JobHeld) => "on hold",
        Some(Cause::Dependency) => "after another job",
        Some(Cause::EarlierJobs) => "behind like jobs",
        Some(Cause::Unreachable) => "agent is silent",
        Some(Cause::Busy | Cause::Gang) => "no room yet",
        Some(Cause::Hold) => "kept for another",
        Some(Cause::Limit) => "role's limit",
        Some(Cause::Fits | Cause::OpenOffer | Cause::Reclaiming) => "about to start",
        Some(other) => return format!("({})", other.as_str().replace('_', " ")),
    };
    format!("({words})")
}

#[derive(clap::Args)]
pub struct UsageArgs {
    /// From this date, or from so long ago, such as 30d [default: the cluster's beginning]
    #[arg(long, value_parser = moments::past, value_name = "TIME")]
    since: Option<u64>,
    /// Up to this moment; a date means its beginning [default: now]
    #[arg(long, value_parser = moments::past, value_name = "TIME")]
    until: Option<u64>,
    #[command(flatten)]
    format: Format,
}

pub async fn usage(UsageArgs { since, until, format }: UsageArgs) -> Result<()> {
    let mut period = ListUsage::new();
    period.since_ms = since;
    period.until_ms = until;
    let rows = connect().await?.usage_in(period).await?;
    let columns: &[Column<UsageRow>] = &[
        ("USER", &|row| row.user.to_string()),
        ("ROLE", &|row| row.role.to_string()),
        ("JOBS", &|row| row.jobs.to_string()),
        ("CPU HOURS", &|row| hours(row.usage.cpu_secs)),
        ("GPU HOURS", &|row| hours(row.usage.gpu_secs)),
        ("PEAK MEMORY", &|row| format_mib(row.usage.peak_mem_mib)),
        ("CPU HOURS HELD", &|row| hours(row.usage.cpu_held_secs)),
        ("GPU HOURS IDLE", &|row| hours(row.usage.gpu_idle_secs)),
    ];
    format.show(&rows, columns, &["PEAK MEMORY"]).await
}
