//! What a submit costs in a deep queue, beside one of a hundredth of its depth, and what a waiting job takes.

use std::ops::Range;
use std::time::Instant;

use anyhow::Result;
use bus_schema::v1::JobSpec;
use bus_schema::{Milli, Resources};
use futures_util::{StreamExt, TryStreamExt, stream};
use tender_client::Client;

use super::Common;
use super::cluster::Cluster;
use crate::report::{Bound, median, verdict};
use crate::runtime;

const AGENTS: u32 = 100;
const JOBS_OF_A_SHAPE: u64 = 10;
const SUBMITS_AT_ONCE: usize = 200;
/// With 100 bytes each, they make 8 KiB.
const VARIABLES: u32 = 82;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    #[arg(long, value_name = "N", default_value_t = 200_000)]
    #[arg(value_parser = clap::value_parser!(u64).range(1000..))]
    waiting: u64,
    /// Each has a role of their own
    #[arg(long, value_name = "N", default_value_t = 60)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    users: u32,
}

pub fn run(options: &Options) -> Result<()> {
    let cluster = Cluster::start(&options.common.tender()?, 2)?;
    let _fleet = cluster.add_agents(AGENTS, options.common.connections)?;
    runtime()?.block_on(async {
        let clients = cluster.log_in(options.users).await?;
        super::history::occupy(&clients[0], AGENTS).await?;
        // Both depths are the mean over their timed submits.
        let each_run = options.waiting / 1000;
        let timed = each_run * u64::from(options.common.runs);
        let (mut queued, mut figures) = (0, Vec::new());
        for depth in [options.waiting / 100, options.waiting] {
            let filled = depth.saturating_sub(timed / 2).max(queued);
            submit(&clients, queued..filled, SUBMITS_AT_ONCE).await?;
            let mut millis = Vec::new();
            queued = filled;
            for _ in 0..options.common.runs {
                let began = Instant::now();
                submit(&clients, queued..queued + each_run, 1).await?;
                millis.push(began.elapsed().as_secs_f64() * 1e3 / each_run as f64);
                queued += each_run;
            }
            figures.push((median(millis), cluster.server_kib()?, queued as f64));
        }
        let [(short, kib, jobs), (deep, more_kib, more_jobs)] = [figures[0], figures[1]];
        let ratio = verdict("a submit in the deep queue", deep / short, Bound::AtMost(1.5));
        println!("{ratio}, from {short:.2} ms and {deep:.2} ms");
        let each = (more_kib - kib) / (more_jobs - jobs);
        println!("{}", verdict("KiB for a waiting job", each, Bound::Under(3.0)));
        anyhow::Ok(())
    })?;
    cluster.show_warnings()
}

/// Users take turns, and each has a new shape for every tenth job.
async fn submit(clients: &[Client], numbers: Range<u64>, at_once: usize) -> Result<()> {
    let users = clients.len() as u64;
    let one = async |number: u64| {
        let resources = Resources::new(Milli::ONE, 64 + number / users / JOBS_OF_A_SHAPE);
        let mut job = JobSpec::new(vec!["true".into()], resources);
        job.env.extend((0..VARIABLES).map(|it| (format!("VARIABLE_{it:03}"), format!("{it:88}"))));
        job.env.insert("SEED".into(), number.to_string());
        clients[(number % users) as usize].submit(job).await.map(drop)
    };
    Ok(stream::iter(numbers).map(one).buffer_unordered(at_once).try_collect().await?)
}
