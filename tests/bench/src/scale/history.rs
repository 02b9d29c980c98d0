//! What finding a job costs among many, beside what it costs among a tenth of them.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bus_schema::v1::{JobId, JobSpec};
use bus_schema::{Milli, Resources};
use futures_util::{StreamExt, TryStreamExt, stream};
use tender_client::Client;

use super::Common;
use super::cluster::{Cluster, user};
use crate::report::{Bound, median, verdict};
use crate::{Fleet, runtime};

const AGENTS: u32 = 100;
const SUBMITS_AT_ONCE: usize = 400;
const SHAPES: u64 = 4;
const SAMPLES_PER_RUN: u32 = 5;
/// As docs/jobs.md says, so many ended jobs stay out of the archive.
const KEPT: usize = 10_000;
const ARCHIVE_PATIENCE: Duration = Duration::from_secs(1200);

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(10..))]
    ended: u32,
    #[arg(long, value_name = "N", default_value_t = 20_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(10..))]
    waiting: u32,
    /// They have equal parts of the jobs, and the commands run as the first
    #[arg(long, value_name = "N", default_value_t = 50)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    users: u32,
}

struct Lab {
    _fleet: Fleet,
    cluster: Cluster,
    first_ended: JobId,
    first_waiting: JobId,
}

type Arguments = fn(&Lab) -> String;

pub fn run(options: &Options) -> Result<()> {
    let labs = [Lab::fill(options, 10)?, Lab::fill(options, 1)?];
    compare(options, &labs, "just after the jobs have ended")?;
    if options.ended as usize > KEPT {
        labs[1].until_archived(options.waiting as usize + 1)?;
        compare(options, &labs, "once the older jobs are in the archive")?;
    }
    labs.iter().try_for_each(|lab| lab.cluster.show_warnings())
}

fn compare(options: &Options, labs: &[Lab; 2], when: &str) -> Result<()> {
    println!("{} ended and {} waiting jobs beside a tenth, {when}", options.ended, options.waiting);
    let commands: [(&str, Arguments); 4] = [
        ("jobs --me", |_| "jobs --me".into()),
        ("show of an ended job", |lab| format!("show {}", lab.first_ended)),
        ("show of a waiting job", |lab| format!("show {}", lab.first_waiting)),
        ("a month's usage", |_| "usage --since 30d".into()),
    ];
    for (name, arguments) in commands {
        let mut millis = [Vec::new(), Vec::new()];
        for _ in 0..options.common.runs * SAMPLES_PER_RUN {
            for (lab, millis) in labs.iter().zip(&mut millis) {
                millis.push(lab.time(options, &arguments(lab))?.as_secs_f64() * 1e3);
            }
        }
        let [small, large] = millis.map(median);
        let ratio = verdict(name, large / small, Bound::AtMost(2.0));
        println!("  {ratio}, from {small:.1} ms and {large:.1} ms");
    }
    Ok(())
}

/// Takes both slots of each agent for a day.
pub async fn occupy(client: &Client, agents: u32) -> Result<()> {
    let mut all_slots = job(&["sleep", "86400"], 64);
    all_slots.gang = Some(2 * agents);
    let mut follow = bus_schema::v1::Follow::new(client.submit(all_slots).await?);
    follow.wait_ms = 5000;
    ensure!(client.follow(&follow).await?.job.tasks.queued == 0, "the cluster is not full");
    Ok(())
}

fn job(command: &[&str], mem_mib: u64) -> JobSpec {
    JobSpec::new(command.iter().map(|&it| it.into()).collect(), Resources::new(Milli::ONE, mem_mib))
}

impl Lab {
    fn fill(options: &Options, part: u32) -> Result<Self> {
        let cluster = Cluster::start(&options.common.tender()?, 1)?;
        let _fleet = cluster.add_agents(AGENTS, options.common.connections)?;
        let (first_ended, first_waiting) = runtime()?.block_on(async {
            let clients = cluster.log_in(options.users).await?;
            let turns = |count: u32| stream::iter(clients.iter().cycle().zip(0..u64::from(count)));
            let run = async |(client, _): (&Client, u64)| {
                let ended = client.wait(client.submit(job(&["true"], 64)).await?).await?.job;
                ensure!(ended.exit_code == Some(0), "job {} ended as {}", ended.id, ended.state);
                Ok(ended.id)
            };
            let ended = turns(options.ended / part).map(run).buffered(SUBMITS_AT_ONCE);
            let ended: Vec<JobId> = ended.try_collect().await?;

            occupy(&clients[0], AGENTS).await?;
            let queue = async |(client, number): (&Client, u64)| {
                let shape = number / u64::from(options.users) % SHAPES;
                client.submit(job(&["true"], 64 << shape)).await
            };
            let waiting = turns(options.waiting / part).map(queue).buffered(SUBMITS_AT_ONCE);
            let waiting: Vec<JobId> = waiting.try_collect().await?;
            ended.first().copied().zip(waiting.first().copied()).context("there is no job")
        })?;
        eprintln!("a cluster has {} ended jobs", options.ended / part);
        Ok(Self { _fleet, cluster, first_ended, first_waiting })
    }

    fn until_archived(&self, live: usize) -> Result<()> {
        let began = Instant::now();
        let list = async || Client::connect(&self.cluster.connection).await?.jobs().await;
        while runtime()?.block_on(list())?.len() > KEPT + live {
            ensure!(began.elapsed() < ARCHIVE_PATIENCE, "the ended jobs have not been archived");
            std::thread::sleep(Duration::from_secs(30));
        }
        Ok(())
    }

    fn time(&self, options: &Options, arguments: &str) -> Result<Duration> {
        let mut command = Command::new(options.common.tender()?);
        command.args(arguments.split(' ')).env_clear().env("HOME", self.cluster.dir.path());
        command.env("NATS_URL", self.cluster.open_url()?).env("TENDER_USER", user(0));
        let began = Instant::now();
        let output = command.output()?;
        let took = began.elapsed();
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`tender {arguments}` failed: {said}");
        Ok(took)
    }
}
