//! A gang that loses a machine keeps its others.

use std::collections::BTreeSet;

use bus_schema::AgentName;
use bus_schema::internal::{Maintenance, ShardQuery};
use bus_schema::v1::{JobId, JobSpec};

use crate::racks::{gang, racks, within};
use crate::support::{Cluster, HOUR, changed, job};

/// The gang runs on three of four machines, and another user with no past use waits for any machine.
/// One of the gang's goes silent, and then its other members crash. Returns their machines, and the silent one.
fn after_a_crash(seed: u64, spec: JobSpec) -> (Cluster, JobId, Vec<AgentName>, AgentName) {
    let mut cluster = racks(1 + seed as u16 % 3, seed, 1, 4);
    if seed % 2 == 1 {
        cluster.role("ann", "limit", "gpus=24");
    }
    let id = cluster.queue("ann", spec);
    cluster.run_for(1000);
    (0..8).for_each(|_| _ = cluster.queue("bob", job("gpus=8", 100)));
    cluster.run_for(5000);
    let mut others = cluster.jobs.launches[&id][0].1.clone();
    let silent = others.remove(1);
    cluster.cut_off.insert(silent.clone());
    cluster.run_for(40_000);
    let first = *cluster.nodes[&others[0]].running.keys().next().unwrap();
    cluster.end_task(first, 1).unwrap();
    cluster.run_for(20_000);
    (cluster, id, others, silent)
}

fn are_idle(cluster: &Cluster, agents: &[AgentName]) -> bool {
    agents.iter().all(|agent| cluster.nodes[agent].running.is_empty())
}

#[test]
fn it_restarts_on_them_once_the_member_is_known_to_be_dead_and_one_more_is_free() {
    for seed in 0..12 {
        let spec = gang(3, "gpus=8", 10 * HOUR);
        let (mut cluster, id, others, silent) =
            after_a_crash(seed, if seed < 6 { spec } else { within(spec) });
        assert!(are_idle(&cluster, &others), "seed {seed}");
        assert_eq!(cluster.jobs.launches[&id].len(), 1, "attempts never overlap");
        let unheard = *cluster.nodes[&silent].running.keys().next().unwrap();
        cluster.end_task(unheard, 1).unwrap();
        cluster.ask_every_shard(&ShardQuery::Maintain(silent, Maintenance::Forget));
        // The fourth machine's job ends 101 s after it began.
        assert!(
            cluster.run_until(40_000, |world| world.jobs.launches[&id].len() == 2),
            "seed {seed}: {:#?}",
            cluster.why(id)
        );
        let again = BTreeSet::from_iter(&cluster.jobs.launches[&id][1].1);
        assert!(others.iter().all(|agent| again.contains(agent)), "seed {seed}");
    }
}

#[test]
fn it_lets_go_of_them_after_half_an_hour() {
    let (mut cluster, _, others, _) = after_a_crash(2, gang(3, "gpus=8", 10 * HOUR));
    (0..40).for_each(|_| _ = cluster.queue("bob", job("gpus=8", HOUR)));
    cluster.run_for(1_700_000);
    assert!(are_idle(&cluster, &others));
    cluster.run_for(100_000);
    assert!(others.iter().all(|agent| !cluster.nodes[agent].running.is_empty()));
}

#[test]
fn it_keeps_them_when_the_silent_machine_returns() {
    for seed in 0..6 {
        let (mut cluster, id, others, silent) = after_a_crash(seed, gang(3, "gpus=8", 10 * HOUR));
        cluster.cut_off.remove(&silent);
        let has_restarted = cluster.run_until(35_000, |world| world.jobs.launches[&id].len() == 2);
        assert!(has_restarted, "seed {seed}: {:?}", cluster.why(id).unwrap().standing);
        assert!(
            others.iter().all(|it| cluster.jobs.launches[&id][1].1.contains(it)),
            "seed {seed}"
        );
    }
}

#[test]
fn one_that_cannot_run_again_keeps_none() {
    let spec = changed(gang(3, "gpus=8", 10 * HOUR), |job| job.no_requeue = true);
    let (cluster, _, others, _) = after_a_crash(2, spec);
    assert!(others.iter().all(|agent| !cluster.nodes[agent].running.is_empty()));
}

#[test]
fn a_short_silence_preempts_nothing_under_its_limit() {
    let mut cluster = racks(1, 1, 1, 5);
    cluster.role("ann", "limit", "gpus=32");
    let id = cluster.queue("ann", gang(2, "gpus=8", HOUR));
    (0..2).for_each(|_| {
        _ = cluster.queue("ann", changed(job("gpus=8", HOUR), |it| it.preemptible = true))
    });
    cluster.run_for(2000);
    let silent = cluster.jobs.launches[&id][0].1[0].clone();
    cluster.cut_off.insert(silent);
    cluster.run_for(50_000);
    cluster.cut_off.clear();
    cluster.run_for(40_000);
    assert_eq!((cluster.running().count(), cluster.jobs.ended.len()), (4, 0));
}

#[test]
fn it_gets_a_forgotten_machine_that_joins_again_when_there_is_no_other() {
    for seed in 0..6 {
        let mut cluster = racks(1 + seed as u16 % 3, seed, 1, 3);
        let id = cluster.queue("ann", gang(3, "gpus=8", HOUR));
        cluster.run_for(1000);
        cluster.queue("bob", job("gpus=8", HOUR));
        let silent = cluster.jobs.launches[&id][0].1[1].clone();
        cluster.cut_off.insert(silent.clone());
        cluster.run_for(40_000);
        cluster.ask_every_shard(&ShardQuery::Maintain(silent, Maintenance::Forget));
        cluster.run_for(20_000);
        cluster.cut_off.clear();
        let has_restarted = cluster.run_until(60_000, |world| world.jobs.launches[&id].len() == 2);
        assert!(has_restarted, "seed {seed}: {:?}", cluster.why(id).unwrap().standing);
    }
}
