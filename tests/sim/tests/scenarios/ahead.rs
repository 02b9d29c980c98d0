//! An array of brief tasks keeps its slots only while nobody else is owed them.

use bus_schema::v1::{JobId, JobSpec};

use crate::support::*;

const TASK_MS: u64 = 20;

/// It has both CPUs of the only agent, and has just had its second offer.
fn busy_array(gives_ahead: bool) -> (Cluster, JobId) {
    let mut cluster = Cluster::new(1, 1).agents("a", 1, "cpus=2,gpus=0");
    let brief = |it: &mut JobSpec| {
        it.command[1] = TASK_MS.to_string();
        it.array = Some("1-2000".parse().unwrap());
        it.no_requeue = !gives_ahead;
    };
    let array = cluster.queue("ann", changed(job("cpus=1", 0), brief));
    cluster.run_for(3 * TASK_MS);
    assert_eq!(cluster.running().any(|it| it.allocation.heir_of.is_some()), gives_ahead);
    (cluster, array)
}

#[test]
fn another_users_job_waits_no_longer_than_if_each_task_had_an_offer() {
    for spec in ["cpus=1", "cpus=2"] {
        let [(plainly, _), (waited, (mut cluster, array))] = [false, true].map(|gives_ahead| {
            let (mut cluster, array) = busy_array(gives_ahead);
            let (asked, other) = (cluster.now, cluster.queue("bob", job(spec, 1)));
            assert!(cluster.run_until(30_000, |world| world.jobs.launches.contains_key(&other)));
            (cluster.now.since(asked).as_millis(), (cluster, array))
        });
        assert!(waited <= plainly + TASK_MS, "{spec}: {waited} ms against {plainly}");

        cluster.run_for(60_000);
        let ends = cluster.jobs.ended.iter().filter(|(job, _)| *job == array);
        let mut ends: Vec<_> = ends.map(|(_, it)| (it.index, it.number, it.exit_code)).collect();
        ends.sort();
        assert_eq!(ends, Vec::from_iter((1..=2000).map(|index| (index, 1, Some(0)))));
    }
}

#[test]
fn a_job_that_could_not_use_the_slots_takes_none_back() {
    let (mut cluster, array) = busy_array(true);
    cluster.add_agent(host("g", "cpus=1,gpus=1")).unwrap();
    cluster.run_for(300);
    (0..3).for_each(|_| _ = cluster.queue("bob", job("cpus=1,gpus=1", HOUR)));
    cluster.run_for(60_000);
    let accepts = cluster.jobs.launches[&array].len();
    assert!(accepts < 400, "{accepts}");
}
