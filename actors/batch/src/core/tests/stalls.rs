//! Jobs whose tasks stand still.

use bus_schema::v1::{JobState, Posture, Standstill};

use super::*;

fn with_gpus(gang: Option<u32>, timeout: Option<u64>) -> (Bench, JobId) {
    let mut bench = Bench::new();
    let job = bench.submit(spec_with(|spec| {
        (spec.gang, spec.resources.gpus) = (gang, Milli::ONE);
        spec.stall_timeout_secs = timeout.map(Seconds::new);
    }));
    bench.offer(&[gang.unwrap_or(1)]);
    (bench, job)
}

fn on_own_agent(task: &str, state: TaskState, reason: Option<Reason>) -> Update {
    let mut update = update(task, state, reason);
    update.agent = format!("n{}", &task[2..3]).parse().ok();
    update
}

fn still(task: &str, posture: Option<Posture>, secs: u64) -> Update {
    let mut update = on_own_agent(task, TaskState::Running, None);
    update.standstill = posture.map(|it| Standstill::new(it, Seconds::new(secs)));
    update
}

fn stall_told(bench: &mut Bench, job: JobId) -> Option<String> {
    let user = bench.status(job).job.user;
    bench
        .why(user.as_str(), job)
        .into_iter()
        .find(|it| it.code == Cause::Stalled)
        .map(|it| it.message)
}

#[test]
fn a_gang_is_stalled_only_when_all_its_members_have_stood_still_for_long_enough() {
    use Posture::{Asleep, Blocked, Spinning, Stopped};
    let names_it = Some("the others wait for rank 1 on n1");
    for (first, second, secs, told) in [
        (Some(Spinning), Stopped, 30, names_it),
        (Some(Asleep), Stopped, 30, names_it),
        (None, Stopped, 9000, None),
        (Some(Spinning), Asleep, 80, None),
        (Some(Spinning), Asleep, 90, names_it),
        (Some(Spinning), Blocked, 590, None),
        (Some(Spinning), Blocked, 600, names_it),
        (Some(Spinning), Spinning, 90, Some("each of its ranks")),
        (Some(Asleep), Asleep, 9000, None),
    ] {
        let (mut bench, job) = with_gpus(Some(2), None);
        let news = vec![still("1.0.1", first, secs), still("1.1.1", Some(second), 9000)];
        assert!(
            !outline(&bench.event(Event::Updates(news))).iter().any(|it| it.starts_with("Kill"))
        );
        let message = stall_told(&mut bench, job);
        assert_eq!(message.is_some(), told.is_some(), "{message:?}");
        assert!(message.zip(told).is_none_or(|(message, told)| message.contains(told)));
    }
}

#[test]
fn a_stalled_gang_is_tried_again_away_from_its_culprit_also_after_a_failover_but_not_for_ever() {
    for order in [[0, 1], [1, 0]] {
        let (mut bench, job) = with_gpus(Some(2), Some(60));
        for launch in 1..=3 {
            let [first, second] = [0, 1].map(|index| format!("1.{index}.{launch}"));
            bench.update(still(&first, Some(Posture::Spinning), 59));
            let killed = format!("Kill {:?}", [&first, &second]);
            assert!(
                !outline(&bench.update(still(&second, Some(Posture::Stopped), 70)))
                    .contains(&killed)
            );
            assert!(
                outline(&bench.update(still(&first, Some(Posture::Spinning), 60)))
                    .contains(&killed)
            );
            assert!(outline(&bench.restart()).contains(&killed));
            for index in order {
                bench.update(on_own_agent(
                    [&first, &second][index],
                    TaskState::Killed,
                    Some(Reason::KillRequested),
                ));
            }
            if launch < 3 {
                assert_eq!(bench.wants[0].avoid, ["n1".parse().unwrap()]);
                assert_eq!(bench.offer(&[2]).len(), 2);
            }
        }
        let status = bench.status(job);
        assert_eq!(
            (status.job.state, status.job.failure),
            (JobState::Failed, Some(Reason::Stalled))
        );
        assert_eq!(status.failures[0].example.index, 1);
    }
}

#[test]
fn a_lone_task_that_sleeps_is_idle_and_its_idle_time_outlasts_its_agent() {
    let (mut bench, job) = with_gpus(None, None);
    bench.update(still("1.0.1", None, 0));
    bench.pass(Seconds::new(100));
    let mut asleep = still("1.0.1", Some(Posture::Asleep), 100);
    (asleep.idle_secs, asleep.gpu_idle_secs) = (Some(Seconds::new(100)), Some(Seconds::new(100)));
    bench.update(asleep);
    bench.pass(Seconds::new(5));
    let row = bench.status(job).job;
    assert_eq!((row.idle_secs, row.stalled_secs), (Some(Seconds::new(105)), None));
    bench.update(on_own_agent("1.0.1", TaskState::Unreachable, None));
    bench.update(on_own_agent("1.0.1", TaskState::Lost, Some(Reason::AgentLost)));
    bench.restart();
    let row = bench.status(job).job;
    assert_eq!((row.idle_secs, row.usage.gpu_idle_secs), (None, Seconds::new(100)));
}

#[test]
fn waiting_for_a_member_that_worked_to_its_end_is_no_stall() {
    let kills = |effects: &[String]| effects.iter().any(|it| it.starts_with("Kill"));
    let (mut bench, _) = with_gpus(Some(2), Some(100));
    let waiting = |secs| still("1.1.1", Some(Posture::Spinning), secs);
    bench.event(Event::Updates(vec![still("1.0.1", None, 0), waiting(900)]));
    assert!(!kills(&outline(&bench.update(on_own_agent("1.0.1", TaskState::Finished, None)))));
    for (pause, secs, is_ended) in [(99, 999, false), (1, 1000, true)] {
        bench.pass(Seconds::new(pause));
        assert_eq!(kills(&outline(&bench.update(waiting(secs)))), is_ended);
    }

    let (mut bench, job) = with_gpus(Some(2), Some(100));
    bench.event(Event::Updates(vec![still("1.0.1", None, 0), waiting(900)]));
    bench.update(on_own_agent("1.0.1", TaskState::Failed, Some(Reason::ExitCode)));
    bench.pass(Seconds::new(100));
    bench.update(waiting(1000));
    bench.update(on_own_agent("1.1.1", TaskState::Killed, Some(Reason::KillRequested)));
    assert_eq!(bench.status(job).job.failure, Some(Reason::ExitCode));
}
