//! Replays a trace of real jobs on machines of 8 GPUs, where only GPUs are scarce. No job has a time limit,
//! and the cluster learns how long one runs only when it ends.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bus_schema::internal::Time;
use bus_schema::v1::JobSpec;
use bus_schema::{Milli, Resources, Seconds};
use serde::Deserialize;

use crate::{World, machine};

const GPUS_A_MACHINE: u32 = 8;
/// Long enough for agents to register, and for a job to start or be found to wait.
const START_UP_MS: u64 = 5000;
const PLACING_MS: u64 = 30;
const HEARTBEAT: Seconds = Seconds::new(5);
const LONGEST_SECS: f64 = 1e9;
/// The ranges are judged by the jobs that wait longer than this.
const LONG_WAIT_SECS: f64 = 600.0;

#[derive(Debug, Deserialize)]
pub struct Job {
    pub job: String,
    pub user: String,
    pub submit_s: f64,
    pub duration_s: f64,
    pub gpus: u32,
}

/// In seconds, on the trace's clock.
#[derive(Debug, Clone, Default)]
pub struct Start {
    pub at: f64,
    pub machines: Vec<u32>,
    /// The range that it was given when it was submitted.
    pub earliest: f64,
    pub latest: f64,
}

fn millis(secs: f64) -> Seconds {
    Seconds::from_millis((secs * 1000.0).round() as u64)
}

impl Job {
    fn spec(&self, machines: u32) -> Result<JobSpec> {
        let is_time = |secs: f64| (0.0..LONGEST_SECS).contains(&secs);
        ensure!(
            is_time(self.submit_s) && is_time(self.duration_s),
            "its times must be from 0 to {LONGEST_SECS}"
        );
        let most = machines * GPUS_A_MACHINE;
        ensure!(
            (1..=most).contains(&self.gpus),
            "it must have 1 to {most} GPUs, and has {}",
            self.gpus
        );
        let gpus = Milli::whole(self.gpus.min(GPUS_A_MACHINE).into());
        let command = vec!["sleep".into(), millis(self.duration_s).as_millis().to_string()];
        let mut spec = JobSpec::new(command, Resources::new(Milli::ONE, 1).with_gpus(gpus));
        spec.gang = Some(self.gpus.div_ceil(GPUS_A_MACHINE)).filter(|&members| members > 1);
        Ok(spec)
    }
}

/// Returns each job's start, in the order of `jobs`.
pub fn replay(jobs: &[Job], machines: u32, shards: u16, seed: u64) -> Result<Vec<Start>> {
    let mut world = World::new(shards, seed);
    world.agent_tick = HEARTBEAT;
    let total =
        Resources::new(Milli::whole(128), 1 << 20).with_gpus(Milli::whole(GPUS_A_MACHINE.into()));
    for number in 0..machines {
        world.add_agent(machine(&number.to_string(), total.clone(), "GPU"))?;
    }
    world.run_for(START_UP_MS);
    let zero = world.now;
    let secs = |time: Time| time.since(zero).as_millis() as f64 / 1000.0;

    let mut arrivals: Vec<_> = jobs.iter().enumerate().collect();
    arrivals.sort_by(|a, b| a.1.submit_s.total_cmp(&b.1.submit_s));
    let mut users = BTreeMap::new();
    let mut starts = vec![Start::default(); jobs.len()];
    let mut ids = Vec::new();
    for together in arrivals.chunk_by(|a, b| a.1.submit_s == b.1.submit_s) {
        let first = ids.len();
        for &(at, job) in together {
            let spec = job.spec(machines).with_context(|| format!("job {}", job.job))?;
            world.run_skipping_until(zero + millis(job.submit_s));
            // A trace's names need not be valid ones.
            let number = users.len();
            let user = users.entry(&job.user).or_insert_with(|| format!("u{number}"));
            ids.push((at, world.submit(user, spec)?));
        }
        world.run_for(PLACING_MS);
        for &(at, id) in &ids[first..] {
            let range = match world.jobs.launches.contains_key(&id) {
                true => None,
                false => world.why(id)?.start,
            };
            starts[at].earliest =
                range.map_or(jobs[at].submit_s, |it| secs(world.now + it.earliest_secs));
            starts[at].latest =
                secs(world.now + range.map(|it| it.latest_secs).unwrap_or_default());
        }
    }
    while world.jobs.launches.len() < jobs.len() {
        let before = (world.jobs.launches.len(), world.running().next().is_some());
        world.run_skipping_until(world.now + Seconds::new(86_400));
        let waiting = jobs.len() - world.jobs.launches.len();
        ensure!(
            before != (world.jobs.launches.len(), false),
            "{waiting} jobs wait on an idle cluster"
        );
    }
    ensure!(world.checker.violations.is_empty(), "{:?}", world.checker.violations.first());
    for (at, id) in ids {
        let launches = &world.jobs.launches[&id];
        ensure!(launches.len() == 1, "job {} was launched {} times", jobs[at].job, launches.len());
        starts[at].at = secs(launches[0].0);
        let numbers = launches[0].1.iter().map(|name| name.as_str().parse());
        starts[at].machines = numbers.collect::<Result<_, _>>()?;
    }
    Ok(starts)
}

/// The mean and longest waits, and how good the ranges were.
pub fn summary(jobs: &[Job], starts: &[Start]) -> String {
    let all = || jobs.iter().zip(starts).map(|(job, start)| (start.at - job.submit_s, job, start));
    let mean = all().map(|it| it.0).sum::<f64>() / jobs.len().max(1) as f64;
    let longest = all().map(|it| it.0).fold(0.0, f64::max);
    let mut text =
        format!("{} jobs waited {mean:.0} s on average, and {longest:.0} s at most", jobs.len());
    let long: Vec<_> = all().filter(|it| it.0 > LONG_WAIT_SECS).collect();
    let within =
        long.iter().filter(|(_, _, it)| (it.earliest..=it.latest).contains(&it.at)).count();
    let mut widths: Vec<_> =
        long.iter().map(|(wait, _, it)| (it.latest - it.earliest) / wait).collect();
    widths.sort_by(f64::total_cmp);
    if let Some(median) = widths.get(widths.len() / 2) {
        let (count, percent) = (long.len(), within as f64 * 100.0 / long.len() as f64);
        text += &format!(
            "\n{count} waited over ten minutes, and {percent:.1}% of those started within their range, \
             whose median width was {median:.1} times the wait"
        );
    }
    text
}
