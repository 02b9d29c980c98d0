//! Several servers, and several NATS servers.

pub mod hosts;
mod jetstream;
pub mod probe;
mod released;
mod servers;
mod storage;
mod upgrade;

use self::hosts::Hosts;
use crate::support::Process;

/// The constraints that ask for each of [`agents`].
const EVERY_AGENT: [&str; 2] = ["host==a", "host==c"];

/// An agent on each of two shards.
fn agents(hosts: &Hosts, cpus: u32) -> [Process; 2] {
    let agents = ["a", "c"].map(|name| hosts.agent(name, cpus));
    let rows = hosts.lab.list("agents");
    assert_ne!(rows[0]["shard"], rows[1]["shard"]);
    agents
}

fn weight_of(hosts: &Hosts, role: &str) -> Option<f64> {
    hosts.lab.list("roles").iter().find(|row| row["name"] == role)?["weight"].as_f64()
}
