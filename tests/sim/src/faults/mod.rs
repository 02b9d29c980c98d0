//! Clusters that go through a storm of faults and then a quiet phase, which must converge.
//!
//! The allocator, proxy, agent and batch cores are the real ones. NATS, JetStream, the leases, the
//! launcher and the frameworks are models.

mod agents;
mod calm;
mod changes;
mod cluster;
mod framework;
mod jobs;
mod liveness;
mod network;
mod proxies;
mod referee;
mod servers;
mod storm;
mod workload;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Result, anyhow};
use bus_schema::Seconds;

use self::cluster::Cluster;

/// How often each kind of thing happened, which shows what the seeds have covered.
pub type Tally = BTreeMap<&'static str, u64>;

/// Fails with the first guarantee that this seed breaks.
pub fn run(seed: u64, trace: bool, tally: &mut Tally) -> Result<()> {
    let mut cluster = Cluster::random(seed, trace)?;
    let whole_run = AssertUnwindSafe(|| cluster.weather_storm().and_then(|()| cluster.converge()));
    let outcome = catch_unwind(whole_run).unwrap_or_else(|_| Err(anyhow!("a core has panicked")));
    cluster.tally.iter().for_each(|(what, count)| *tally.entry(what).or_default() += count);
    outcome
}

fn millis(count: u64) -> Seconds {
    Seconds::from_millis(count)
}
