//! Jobs of several users over days and weeks: past use, turns, holds and forecasts.

use bus_schema::Seconds;
use bus_schema::v1::{Cause, JobId, JobSpec, TaskState};
use fastrand::Rng;
use tender_sim::replay::{Job, replay};

use crate::support::{Cluster, HOUR, changed, job};

const DAY: u64 = 24 * HOUR;

fn lab(shards: u16, machines: u32) -> Cluster {
    let mut cluster = Cluster::new(shards, 1).agents("gpu", machines, "cpus=64,gpus=8");
    cluster.agent_tick = Seconds::new(5);
    cluster
}

fn array(spec: &str, secs: u64, count: u32) -> JobSpec {
    changed(job(spec, secs), |it| it.array = Some(format!("1-{count}").parse().unwrap()))
}

fn gang(members: u32, secs: u64) -> JobSpec {
    changed(job("gpus=8", secs), |it| it.gang = Some(members))
}

/// A user who always has a few jobs waiting.
struct Busy {
    user: &'static str,
    next_job: fn(&mut Rng) -> JobSpec,
    waiting: Vec<JobId>,
    gpu_hours: f64,
}

fn busy(user: &'static str, next_job: fn(&mut Rng) -> JobSpec) -> Busy {
    Busy { user, next_job, waiting: Vec::new(), gpu_hours: 0.0 }
}

/// Returns the first user's part of what all have used in this time.
fn compete(cluster: &mut Cluster, users: &mut [Busy], hours: u64) -> f64 {
    let rng = &mut Rng::with_seed(hours);
    users.iter_mut().for_each(|it| it.gpu_hours = 0.0);
    for _ in 0..2 * hours {
        for Busy { user, next_job, waiting, .. } in &mut *users {
            waiting.retain(|&job| !cluster.has_started(job));
            while waiting.len() < 8 {
                waiting.push(cluster.queue(user, next_job(rng)));
            }
        }
        cluster.skip(HOUR / 2);
        users.iter_mut().for_each(|it| it.gpu_hours += cluster.gpus_of(it.user) as f64 / 2.0);
    }
    users[0].gpu_hours / users.iter().map(|it| it.gpu_hours).sum::<f64>()
}

#[test]
fn a_newcomer_is_next_however_another_user_varies_a_backlog() {
    for (machines, members) in [(1, None), (2, Some(2))] {
        let mut cluster = lab(2, machines);
        let shaped =
            |mem: u32| changed(job(&format!("gpus=8,mem={mem}G"), 100), |it| it.gang = members);
        (1..=30).for_each(|mem| _ = cluster.queue("ann", shaped(mem)));
        cluster.skip(550);
        let before = cluster.jobs.launches.len();
        let newcomer = cluster.queue("bob", shaped(40));
        cluster.run_for(1000);
        let causes = cluster.why(newcomer).unwrap().standing.unwrap().causes;
        assert!(causes.iter().any(|it| it.code == Cause::NextInLine), "{causes:#?}");
        cluster.skip(100);
        assert!(cluster.has_started(newcomer) && cluster.jobs.launches.len() == before + 1);
    }
}

#[test]
fn whoever_had_the_whole_cluster_last_week_waits_until_the_half_life_has_evened_that_out() {
    let mut cluster = lab(2, 2);
    let like = |rng: &mut Rng| job("gpus=4", rng.u64(HOUR..2 * HOUR));
    compete(&mut cluster, &mut [busy("ann", like)], 7 * 24);
    // A week's use is half of what a half-life of a week can hold. With `x` left of it, Bob has
    // `1 - x`. They are even where that is `x / 2`, so at `x = 2 / 3`, which takes 98 hours.
    let users = &mut [busy("ann", like), busy("bob", like)];
    compete(&mut cluster, users, 2);
    assert_eq!(compete(&mut cluster, users, 90), 0.0);
    compete(&mut cluster, users, 12);
    let part = compete(&mut cluster, users, 48);
    assert!((part - 0.5).abs() < 0.03, "{part}");
}

#[test]
fn weights_hold_over_a_month_whatever_the_sizes_and_lengths_of_the_jobs() {
    let small: fn(&mut Rng) -> JobSpec = |rng| array("gpus=2", rng.u64(HOUR..4 * HOUR), 4);
    let large: fn(&mut Rng) -> JobSpec = |rng| match rng.u8(..3) {
        0 => gang(2, rng.u64(HOUR..12 * HOUR)),
        _ => job(&format!("gpus=8,mem={}G", rng.u8(1..100)), rng.u64(HOUR..DAY)),
    };
    for (of_ann, of_bob) in [(small, large), (large, small)] {
        let mut cluster = lab(2, 4);
        cluster.role("ann", "weight", "2");
        let part = compete(&mut cluster, &mut [busy("ann", of_ann), busy("bob", of_bob)], 30 * 24);
        assert!((part - 2.0 / 3.0).abs() < 0.03, "{part}");
    }
}

#[test]
fn users_of_one_role_take_turns_and_outrank_each_other_only_as_far_as_it_allows() {
    for (most, expected) in [("0", (4, 4)), ("1", (8, 0))] {
        let mut cluster = lab(1, 1);
        cluster.role("lab", "max-priority", most);
        cluster.queue("cy", job("gpus=8", 5));
        cluster.run_for(100);
        for (user, priority) in [("bob", 0), ("ann", 5)] {
            let work = changed(array("gpus=1", 100, 99), |it| {
                it.role = "lab".parse().ok();
                it.priority = priority;
            });
            cluster.queue(user, work);
        }
        cluster.run_for(6000);
        assert_eq!((cluster.gpus_of("ann"), cluster.gpus_of("bob")), expected);
    }
}

#[test]
fn a_users_short_job_passes_their_own_long_array() {
    let mut cluster = lab(1, 1);
    cluster.queue("ann", array("gpus=1", HOUR, 1000));
    cluster.skip(5 * HOUR + 1800);
    let quick = cluster.queue("ann", job("gpus=1,cpus=2", 60));
    cluster.skip(HOUR);
    assert!(cluster.has_started(quick));
}

#[test]
fn a_heavy_users_gang_is_not_passed_for_ever_by_a_light_users_jobs() {
    let mut cluster = lab(2, 2);
    cluster.queue("ann", gang(2, 7 * DAY));
    cluster.skip(7 * DAY + 1);
    let trickle = changed(array("gpus=1", HOUR, 1), |it| it.array = "1-9999%1".parse().ok());
    for _ in 0..2 {
        cluster.queue("bob", trickle.clone());
        cluster.skip(HOUR * 3 / 2);
    }
    let whole = cluster.queue("ann", gang(2, HOUR));
    cluster.skip(6 * HOUR);
    assert!(cluster.has_started(whole), "{:#?}", cluster.why(whole));
}

#[test]
fn a_whole_cluster_gang_among_brief_tasks_starts_soon_even_after_weeks_of_long_jobs() {
    for shards in 1..=3 {
        let mut cluster = lab(shards, 4);
        cluster.queue("ann", gang(4, DAY));
        cluster.skip(DAY + 1);
        for (user, secs) in [("bob", 1), ("cy", 2)] {
            cluster.queue(user, array("gpus=1", secs, 100_000));
        }
        cluster.run_for(5000);
        let whole = cluster.queue("ann", gang(4, 1));
        let started = cluster.run_until(15_000, |world| world.jobs.launches.contains_key(&whole));
        assert!(started, "{:#?}", cluster.why(whole));
    }
}

#[test]
fn so_does_one_among_its_users_own_backlog_of_brief_jobs() {
    let mut cluster = lab(2, 2);
    (0..400).for_each(|at| _ = cluster.queue("ann", job("gpus=1", 1 + at % 2)));
    cluster.run_for(5000);
    let whole = cluster.queue("ann", gang(2, 1));
    assert!(cluster.run_until(15_000, |world| world.jobs.launches.contains_key(&whole)));
}

#[test]
fn work_that_is_forecast_to_end_in_time_uses_a_hold_and_is_not_killed_if_it_does_not() {
    let mut cluster = lab(1, 1);
    let history = [("ann", job("gpus=4", 10 * HOUR)), ("bob", job("gpus=1", 600))];
    history.into_iter().for_each(|(user, job)| _ = cluster.queue(user, job));
    cluster.skip(11 * HOUR);
    cluster.queue("ann", job("gpus=4", 10 * HOUR));
    cluster.skip(1);
    let large = cluster.queue("cy", job("gpus=8", HOUR));
    cluster.skip(8 * HOUR);
    let long = cluster.queue("ann", job("gpus=4", 10 * HOUR));
    let overrunning = cluster.queue("bob", job("gpus=1", 3 * HOUR));
    cluster.skip(60);
    assert_eq!([long, overrunning].map(|job| cluster.has_started(job)), [false, true]);
    cluster.skip(3 * HOUR);
    assert!(cluster.has_started(large));
    assert!(cluster.jobs.ended.iter().all(|(_, attempt)| attempt.state == TaskState::Finished));
}

#[test]
fn a_waiting_job_is_told_a_range_that_holds_its_start() {
    let mut cluster = lab(2, 2);
    let jobs: Vec<_> = (0..40).map(|_| cluster.queue("ann", job("gpus=8", HOUR))).collect();
    cluster.skip(5 * HOUR + 600);
    let asked = cluster.now;
    let ranges = [14, 39].map(|at| (jobs[at], cluster.why(jobs[at]).unwrap().start.unwrap()));
    cluster.skip(DAY);
    for (job, range) in ranges {
        let wait = cluster.jobs.launches[&job][0].0.since(asked);
        assert!((range.earliest_secs..=range.latest_secs).contains(&wait), "{wait} is not {range}");
    }
    assert!(ranges[0].1.earliest_secs < ranges[1].1.earliest_secs);
}

#[test]
fn a_full_cluster_is_blamed_before_an_unused_guarantee() {
    let mut cluster = lab(1, 1);
    cluster.queue("ann", job("gpus=6", HOUR));
    cluster.run_for(100);
    cluster.role("ops", "guarantee", "gpus=2");
    let chiefs = [4, 2].map(|gpus| {
        let job = cluster.queue("bob", job(&format!("gpus={gpus}"), 1));
        cluster.run_for(100);
        cluster.why(job).unwrap().chief.unwrap().code
    });
    assert_eq!(chiefs, [Cause::Busy, Cause::Guarantee]);
}

#[test]
fn a_replay_starts_each_job_once_on_machines_that_have_room() {
    let rng = &mut Rng::with_seed(1);
    let job = |at: u32| Job {
        job: at.to_string(),
        user: format!("User {}", rng.u8(..3)),
        submit_s: f64::from(at / 3 * 900),
        duration_s: rng.u32(..5000).into(),
        gpus: [1, 1, 4, 8, 16][rng.usize(..5)],
    };
    let jobs: Vec<_> = (0..60).map(job).collect();
    let starts = replay(&jobs, 3, 2, 0).unwrap();
    for (job, start) in jobs.iter().zip(&starts) {
        assert!(start.at >= job.submit_s && start.earliest <= start.latest);
        assert_eq!(start.machines.len() as u32, job.gpus.div_ceil(8));
        for machine in &start.machines {
            let running = jobs.iter().zip(&starts).filter(|(other, it)| {
                it.machines.contains(machine)
                    && (it.at..it.at + other.duration_s).contains(&start.at)
            });
            assert!(running.map(|(other, _)| other.gpus.min(8)).sum::<u32>() <= 8);
        }
    }
    assert!(jobs.iter().zip(&starts).any(|(job, start)| start.at > job.submit_s + 600.0));
}
