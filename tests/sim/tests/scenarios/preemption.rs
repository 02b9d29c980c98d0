//! Who makes way for ordinary and for urgent jobs.

use bus_schema::Seconds;
use bus_schema::v1::{JobId, JobSpec, TaskState, Verdict};

use crate::support::{Cluster, HOUR, changed, job, running, tasks};

fn lab(shards: u16, machines: u32) -> Cluster {
    let mut cluster = Cluster::new(shards, 1).agents("gpu", machines, "cpus=64,gpus=8");
    cluster.role("boss", "may-preempt", "true");
    cluster
}

fn sweep(preemptible: bool) -> JobSpec {
    changed(job("gpus=1", HOUR), |it| {
        it.array = "1-99".parse().ok();
        it.preemptible = preemptible;
    })
}

fn urgent(spec: &str, gang: Option<u32>) -> JobSpec {
    changed(job(spec, HOUR), |it| {
        it.urgent = true;
        it.gang = gang;
    })
}

/// The job of each task that has ended, all of which must have been preempted for this user, at no cost.
fn victims(cluster: &Cluster, user: &str) -> Vec<JobId> {
    for (_, attempt) in &cluster.jobs.ended {
        assert_eq!(
            (&attempt.state, &attempt.verdict),
            (&TaskState::Preempted, &Some(Verdict::Requeue))
        );
        assert!(attempt.message.contains(&format!("for a job of {user}")), "{}", attempt.message);
    }
    cluster.jobs.ended.iter().map(|&(job, _)| job).collect()
}

#[test]
fn preemptible_work_gives_way_to_any_ordinary_job_that_cannot_otherwise_start() {
    for shards in 1..=3 {
        let mut cluster = lab(shards, 3);
        let filler = cluster.queue("ann", sweep(true));
        cluster.run_for(1000);
        cluster.queue("bob", changed(sweep(true), |it| it.priority = 9));
        cluster.queue("ann", job("gpus=2", HOUR));
        cluster.queue("ann", changed(job("gpus=3", HOUR), |it| it.gang = Some(2)));
        cluster.run_for(3000);
        assert_eq!(victims(&cluster, "ann"), [filler; 8]);
        assert_eq!(cluster.running().filter(|it| !it.allocation.preemptible).count(), 3);
    }
}

#[test]
fn it_also_gives_up_room_under_a_limit() {
    for shards in 1..=3 {
        let mut cluster = lab(shards, 6);
        cluster.role("ann", "limit", "gpus=12");
        cluster.queue("ann", sweep(true));
        cluster.run_for(1000);
        let ordinary = cluster.queue("ann", job("gpus=8", HOUR));
        cluster.run_for(3000);
        assert!(cluster.has_started(ordinary));
        assert_eq!(victims(&cluster, "ann").len(), 8);
        assert_eq!(cluster.gpus_of("ann"), 12);
    }
}

#[test]
fn an_urgent_job_takes_the_place_of_the_fewest_jobs_once_they_have_had_their_time() {
    let mut cluster = lab(1, 2);
    cluster.role("boss", "min-run-time", "20");
    let whole = cluster.queue("ann", job("gpus=8", HOUR));
    cluster.run_for(1000);
    cluster.queue("bob", changed(sweep(false), |it| it.array = "1-8".parse().ok()));
    cluster.run_for(1000);
    let refusal = cluster.submit("bob", urgent("gpus=8", None)).unwrap_err().to_string();
    assert!(refusal.contains("--may-preempt"), "{refusal}");
    let first = cluster.queue("boss", urgent("gpus=8", None));
    cluster.run_for(17_000);
    assert!(!cluster.has_started(first));
    cluster.run_for(2000);
    assert!(cluster.has_started(first));
    assert_eq!(victims(&cluster, "boss"), [whole]);
}

#[test]
fn all_of_a_gang_is_told_at_once_and_a_gang_counts_by_its_members() {
    for shards in 1..=3 {
        let mut cluster = lab(shards, 3);
        let gang = cluster.queue("ann", changed(job("gpus=8", HOUR), |it| it.gang = Some(3)));
        cluster.run_for(1000);
        let small = cluster.queue("boss", urgent("gpus=8", None));
        cluster.run_for(1000);
        assert!(cluster.has_started(small));
        assert_eq!(victims(&cluster, "boss"), [gang; 3]);
    }
}

#[test]
fn urgent_work_spares_other_urgent_work_guarantees_and_the_tasks_of_frameworks() {
    let mut cluster = lab(2, 3);
    cluster.role("ops", "guarantee", "gpus=8");
    cluster.queue("ops", job("gpus=8", HOUR));
    cluster.queue("boss", urgent("gpus=8", None));
    let framework = cluster.declare("service", tasks(1, "gpus=8"));
    cluster.run_for(1000);
    let late = cluster.queue("boss", urgent("gpus=8", None));
    cluster.run_for(5000);
    assert!(!cluster.has_started(late) && cluster.jobs.ended.is_empty());
    assert_eq!(running(&cluster, &framework), 1);
}

#[test]
fn an_urgent_gang_finds_room_beside_an_unused_guarantee() {
    for shards in 1..=3 {
        let mut cluster = lab(shards, 4);
        cluster.role("ops", "guarantee", "gpus=8");
        (0..6).for_each(|_| _ = cluster.queue("ann", job("gpus=8", HOUR)));
        cluster.run_for(1000);
        let gang = cluster.queue("boss", urgent("gpus=8", Some(2)));
        cluster.run_for(3000);
        assert!(cluster.has_started(gang), "{:#?}", cluster.why(gang));
        assert_eq!(victims(&cluster, "boss").len(), 2);
    }
}

#[test]
fn whatever_shard_they_are_on_free_gpus_and_preemptible_tasks_go_before_ordinary_jobs() {
    for (shards, seed) in [(1, 1), (2, 1), (2, 2), (3, 3)] {
        let mut cluster = Cluster::new(shards, seed).agents("gpu", 4, "cpus=64,gpus=8");
        cluster.role("boss", "may-preempt", "true");
        (0..4).for_each(|_| _ = cluster.queue("ann", job("gpus=6", HOUR)));
        cluster.run_for(1000);
        let filler = cluster.queue("bob", changed(sweep(true), |it| it.array = "1-3".parse().ok()));
        cluster.run_for(1000);
        let gang = cluster.queue("boss", urgent("gpus=1", Some(7)));
        cluster.run_for(2000);
        assert!(cluster.has_started(gang));
        assert_eq!(victims(&cluster, "boss"), [filler; 2]);
    }
}

#[test]
fn short_jobs_cannot_keep_an_urgent_one_waiting_by_being_too_young_to_end() {
    let mut cluster = lab(1, 1);
    cluster.role("boss", "min-run-time", "30");
    let limited = |spec, secs| {
        changed(job(spec, secs - 1), |it| it.time_limit_secs = Some(Seconds::new(secs)))
    };
    cluster.queue("ann", limited("gpus=4", HOUR));
    cluster.queue("bob", changed(limited("gpus=4", 10), |it| it.array = "1-99".parse().ok()));
    cluster.run_for(1000);
    let first = cluster.queue("boss", urgent("gpus=8", None));
    cluster.run_for(32_000);
    assert!(cluster.has_started(first));
}
