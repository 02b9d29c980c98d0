//! Clusters that go through a storm of faults and then a quiet phase, which must converge.
//!
//! The allocator, proxy, agent and batch cores are the real ones. NATS, JetStream, the leases, the
//! launcher and the frameworks are models.

mod agents;
mod cluster;
mod framework;
mod jobs;
mod network;
mod proxies;
mod referee;
mod servers;
mod storm;

use std::collections::BTreeMap;

use anyhow::Result;
use bus_schema::Seconds;

use self::cluster::Cluster;

/// How often each kind of thing happened, which shows what the seeds have covered.
pub type Tally = BTreeMap<&'static str, u64>;

/// Fails with the first guarantee that this seed breaks.
pub fn run(seed: u64, trace: bool, tally: &mut Tally) -> Result<()> {
    let mut cluster = Cluster::random(seed, trace)?;
    let outcome = cluster.weather_storm().and_then(|()| cluster.converge());
    cluster.tally.iter().for_each(|(what, count)| *tally.entry(what).or_default() += count);
    outcome
}

fn millis(count: u64) -> Seconds {
    Seconds::from_millis(count)
}
