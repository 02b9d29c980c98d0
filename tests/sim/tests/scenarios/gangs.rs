//! Big requests: holds, backfill and gangs.

use bus_schema::Seconds;
use bus_schema::v1::{Reason, TaskState};
use tender_sim::{Manner, Work};

use crate::support::{Cluster, Options, running, tasks};

fn stream() -> Work {
    tasks(1000, "gpus=1").lasting(500..=3000)
}

fn gang(size: u32, spec: &str) -> Work {
    tasks(size, spec).with(|want| want.gang = true).in_all(size)
}

#[test]
fn two_gangs_that_each_need_most_of_the_cluster_run_in_turn_under_a_stream() {
    for (seed, manner) in (0..24).zip([Manner::Declared, Manner::Classic].into_iter().cycle()) {
        let mut cluster =
            Cluster::new(2 + seed as u16 % 3, seed).agents("gpu", 5, "cpus=32,gpus=8");
        let small = cluster.join("stream", manner, vec![stream()]);
        cluster.run_for(2000);
        let gangs = ["a", "b"]
            .map(|role| cluster.declare(role, gang(3, "gpus=8,cpus=8").lasting(2000..=2000)));
        let both_done = cluster.run_until(14_000, |world| {
            gangs.iter().all(|gang| world.client(gang).count_ended(&TaskState::Finished) == 3)
        });
        assert!(both_done, "seed {seed}: {:#?}", gangs.map(|gang| cluster.explain(&gang)));
        assert!(cluster.run_until(3000, |world| running(world, &small) == 40), "seed {seed}");
    }
}

#[test]
fn gangs_and_a_stream_of_one_framework_take_turns_too() {
    let mut cluster = Cluster::new(3, 1).agents("gpu", 5, "cpus=32,gpus=8");
    let user = cluster.declare("user", stream());
    cluster.run_for(2000);
    let gangs = ["gpus=8,cpus=8", "gpus=8,cpus=9"].map(|spec| gang(3, spec).lasting(2000..=2000));
    cluster.change_work(&user, |client| client.work.extend(gangs));
    assert!(cluster.run_until(14_000, |world| {
        world.client(&user).work[1..].iter().all(|gang| gang.ended == 3)
    }));
}

#[test]
fn a_lone_big_task_waits_no_longer_than_the_tasks_on_its_held_agent() {
    for seed in 0..8 {
        let mut cluster = Cluster::new(3, seed).agents("gpu", 5, "cpus=32,gpus=8");
        cluster.declare("stream", stream());
        cluster.run_for(4000);
        let big = cluster.declare("big", tasks(1, "gpus=8"));
        cluster.run_for(20);
        let drained = |node: &tender_sim::Node| {
            node.running.values().filter_map(|task| Some(task.end.as_ref()?.0)).max()
        };
        let drained: Vec<_> = cluster
            .nodes
            .iter()
            .map(|(name, node)| (name.clone(), drained(node).unwrap()))
            .collect();
        cluster.expect_running(&big, 1, 3100);
        let (launched, offer) = &cluster.client(&big).work[0].launches[0];
        let (_, due) = drained.iter().find(|(name, _)| *name == offer.agent).unwrap();
        assert!(
            launched.since(*due) <= Seconds::from_millis(10),
            "seed {seed}: {} late",
            launched.since(*due)
        );
    }
}

fn held_agent() -> (Cluster, bus_schema::FrameworkId) {
    let mut cluster = Cluster::new(2, 1).agents("gpu", 1, "cpus=32,gpus=8");
    let old = tasks(1, "gpus=4")
        .lasting(50_000..=50_000)
        .in_all(1)
        .with(|want| want.time_limit_secs = Some(Seconds::new(60)));
    cluster.declare("old", old);
    cluster.run_for(100);
    let big = cluster.declare("big", tasks(1, "gpus=8"));
    cluster.run_for(100);
    (cluster, big)
}

#[test]
fn only_work_that_ends_in_time_backfills_a_hold() {
    let (mut cluster, big) = held_agent();
    let limited = |secs| {
        tasks(1, "gpus=1").in_all(1).with(|want| want.time_limit_secs = Some(Seconds::new(secs)))
    };
    let [short, long] =
        [("short", 30), ("long", 90)].map(|(role, secs)| cluster.declare(role, limited(secs)));
    let endless = cluster.declare("endless", tasks(1, "gpus=1"));
    cluster.run_for(1000);
    assert_eq!([&short, &long, &endless].map(|framework| running(&cluster, framework)), [1, 0, 0]);
    cluster.expect_running(&big, 1, 50_000);
    assert_eq!(cluster.client(&short).finals[0].reason, Some(Reason::TimeLimit));
}

#[test]
fn preemptible_work_backfills_a_hold_and_makes_way_only_when_that_is_enough() {
    let (mut cluster, big) = held_agent();
    let filler = cluster.join_preemptible("filler", Manner::Declared, tasks(9, "gpus=1"));
    cluster.expect_running(&filler, 4, 100);
    cluster.run_for(45_000);
    assert!(cluster.client(&filler).finals.is_empty());
    cluster.expect_running(&big, 1, 6500);
}

#[test]
fn when_one_member_fails_the_rest_are_killed() {
    let mut cluster = Cluster::new(3, 1).agents("gpu", 4, "cpus=32,gpus=8");
    let job = cluster.declare("job", gang(3, "gpus=8"));
    cluster.expect_running(&job, 3, 100);
    let member = cluster.running().next().unwrap().allocation.launch;
    cluster.end_task(member, 1).unwrap();
    cluster.run_for(200);
    let reasons: Vec<_> =
        cluster.client(&job).finals.iter().filter_map(|update| update.reason.clone()).collect();
    assert_eq!(reasons, [Reason::ExitCode, Reason::GangFailed, Reason::GangFailed]);
}

#[test]
fn a_gang_is_offered_again_only_when_no_member_lives() {
    let mut cluster = Cluster::new(2, 1).agents("node", 4, "cpus=4");
    let job = cluster.declare("job", gang(2, "cpus=4").in_all(4));
    cluster.expect_running(&job, 2, 100);
    for left in [1, 2] {
        let member = cluster.running().next().unwrap().allocation.launch;
        cluster.end_task(member, 0).unwrap();
        cluster.run_for(2000);
        assert_eq!(running(&cluster, &job), left);
    }
}

#[test]
fn a_gang_that_can_never_fit_holds_nothing() {
    let mut cluster = Cluster::new(2, 1).agents("gpu", 2, "cpus=32,gpus=8");
    let job = cluster.declare("job", gang(3, "gpus=8"));
    cluster.run_for(1000);
    let small = cluster.declare("stream", tasks(16, "gpus=1"));
    cluster.expect_running(&small, 16, 100);
    assert!(cluster.explain(&job).unwrap().wants[0].never_fits);
}

#[test]
fn a_gang_takes_back_headroom_across_shards() {
    let mut cluster = Cluster::new(3, 1).agents("gpu", 4, "cpus=16,gpus=2");
    let filler = cluster.join_preemptible("filler", Manner::Declared, tasks(99, "cpus=1"));
    cluster.expect_running(&filler, 64, 500);
    let job = cluster.declare("job", gang(3, "gpus=2,cpus=4"));
    cluster.expect_running(&job, 3, 2000);
    assert_eq!(cluster.client(&filler).count_ended(&TaskState::Preempted), 12);
}

#[test]
fn a_hold_on_an_agent_that_never_drains_does_not_starve_its_holder() {
    for seed in 0..6 {
        let mut cluster =
            Cluster::new(1 + seed as u16 % 3, seed).agents("gpu", 2, "cpus=32,gpus=8");
        cluster.declare("service", tasks(1, "gpus=1"));
        cluster.declare("stream", stream());
        cluster.run_for(2000);
        let big = cluster.declare("big", tasks(1, "gpus=8"));
        cluster.expect_running(&big, 1, 36_000);
    }
}

#[test]
fn short_work_backfills_the_agents_that_wait_for_the_rest_of_a_gang() {
    for shards in 1..=4 {
        let mut cluster = Cluster::new(shards, 1).agents("gpu", 2, "cpus=32,gpus=8");
        let limited = |spec, secs| {
            tasks(1, spec).in_all(1).with(|want| want.time_limit_secs = Some(Seconds::new(secs)))
        };
        cluster.declare("old", limited("gpus=8", 3600));
        cluster.run_for(100);
        cluster.declare("gang", gang(2, "gpus=8"));
        cluster.run_for(500);
        let [short, long] = [("short", 10), ("long", 7200)]
            .map(|(role, secs)| cluster.declare(role, limited("gpus=1", secs)));
        cluster.run_for(1000);
        assert_eq!([&short, &long].map(|id| running(&cluster, id)), [1, 0], "{shards} shards");
    }
}
