//! What a placement costs in the allocator's core, in small clusters and large ones.
//!
//! Stand-ins for agents and proxies send the real core what they would send it over NATS, on a
//! simulated clock. Only the time inside [`tender_allocator::Allocator::handle`] is counted.

mod agents;
mod case;
mod cluster;
mod frameworks;
mod shards;

use anyhow::{Result, ensure};

use self::case::Case;
use self::cluster::{Cluster, Round};
use crate::nats::Nats;
use crate::report::{Bound, median, verdict};

const ROUND_TRIPS: u32 = 2000;

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Of the large clusters, which have a framework for each 50. The small ones have 500 agents.
    #[arg(long, default_value_t = 50_000, value_parser = clap::value_parser!(u32).range(500..=1_000_000))]
    agents: u32,
    /// Allocators that share the agents. Their times are added up.
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=256))]
    shards: u16,
    /// Tasks that come and go in one round of one case
    #[arg(long, default_value_t = 3333, value_parser = clap::value_parser!(u32).range(100..))]
    tasks: u32,
    /// Each figure is the median of so many rounds
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// Runs only the clusters of this name, such as "full with quotas"
    #[arg(long, value_name = "NAME")]
    only: Option<String>,
}

pub fn run(options: &Options) -> Result<()> {
    let nats = Nats::start()?;
    let mut cases = Case::pairs(options.agents as usize, options.shards);
    cases.retain(|case| options.only.as_ref().is_none_or(|name| name == case.name()));
    ensure!(!cases.is_empty(), "no cluster has that name");
    let mut clusters = Vec::new();
    for &case in &cases {
        let mut cluster = Cluster::start(case)?;
        cluster.warm_up(options.tasks)?;
        clusters.push((cluster, Vec::new()));
    }
    let mut round_trips = Vec::new();
    for _ in 0..options.rounds {
        round_trips.push(nats.round_trip(ROUND_TRIPS)?.as_secs_f64() * 1e6);
        for (cluster, rounds) in &mut clusters {
            rounds.push(cluster.round(options.tasks)?);
        }
    }
    let results: Vec<_> = cases.into_iter().zip(clusters.into_iter().map(|it| it.1)).collect();
    report(&results, median(round_trips));
    Ok(())
}

fn report(results: &[(Case, Vec<Round>)], round_trip: f64) {
    println!(
        "| Cluster | Agents | Frameworks | Roles | CPUs in use | Waiting wants | Placements a round \
         | µs a placement | With periodic work | Periodic work, ms/s | Longest call, ms | Largest message, KiB |"
    );
    println!("{}|", "|---".repeat(12));
    for (case, rounds) in results {
        let of = |figure: fn(&Round) -> f64| median(rounds.iter().map(figure));
        println!(
            "| {} | {} | {} | {} | {:.0}% | {} | {} | {:.1} | {:.1} | {:.2} | {:.2} | {:.0} |",
            case.name(),
            case.agents,
            case.frameworks(),
            case.roles(),
            of(|round| round.in_use * 100.0),
            of(|round| round.waiting as f64),
            of(|round| round.placements as f64),
            of(Round::micros_a_placement),
            of(Round::micros_with_periodic),
            of(|round| round.spent.periodic.as_secs_f64() * 1e3 / round.lasted.as_secs_f64()),
            of(|round| round.spent.longest.as_secs_f64() * 1e3),
            of(|round| round.spent.largest_message as f64 / 1024.0),
        );
    }
    println!("\nA bare NATS round trip takes {round_trip:.0} µs.");
    for [(_, small), (case, large)] in results.as_chunks().0 {
        let cost = |rounds: &[Round]| median(rounds.iter().map(Round::micros_a_placement));
        let what =
            |other| format!("{}: a placement in the large cluster, over {other}", case.name());
        let (small, large) = (cost(small), cost(large));
        println!("{}", verdict(&what("one in the small"), large / small, Bound::AtMost(2.0)));
        println!("{}", verdict(&what("a round trip"), large / round_trip, Bound::Under(0.25)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_case_places_tasks() {
        let shards = 2;
        run(&Options { agents: 500, shards, tasks: 100, rounds: 1, only: None }).unwrap();
    }
}
