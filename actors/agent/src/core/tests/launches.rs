use bus_schema::codec::Encoding;
use bus_schema::limits::MAX_MESSAGE_BYTES;
use bus_schema::v1::TaskState;

use super::*;
use crate::core::{Disk, Ending, Record};

#[test]
fn a_launch_is_journalled_first_and_released_before_its_final_status() {
    let mut rig = Rig::new();
    let seen = rig.launch(allocation(1));
    assert!(matches!(seen.0[..], [Effect::Record(Record::Intent { .. }), Effect::Start(_)]));
    assert_eq!(rig.query(1).status().result.state, TaskState::Staging);
    assert_eq!(rig.progress(1, Progress::Started).status().result.state, TaskState::Running);
    let seen = rig.end(1, Outcome::Exited(0));
    assert!(matches!(
        seen.0[..],
        [
            Effect::Record(Record::Ended { .. }),
            Effect::Forget(_),
            Effect::Post(Post::Shard(..)),
            Effect::Post(Post::Proxy(..)),
        ]
    ));
    assert_eq!((seen.released(), seen.status().result.state), (vec![id(1)], TaskState::Finished));
}

#[test]
fn a_final_status_is_resent_until_acknowledged_also_after_a_restart() {
    let mut rig = Rig::new();
    rig.launch(allocation(1));
    let status = rig.end(1, Outcome::Exited(3)).status();
    assert_eq!(rig.pass(4).statuses(), []);
    assert_eq!(rig.pass(1).status(), status);
    assert_eq!(rig.restart().statuses(), []);
    assert_eq!(rig.welcome().status(), status);
    rig.ack(1);
    assert_eq!(rig.pass(5).statuses(), []);
    rig.restart();
    assert_eq!(rig.welcome().statuses(), []);
}

#[test]
fn a_repeated_launch_never_starts_twice() {
    let mut rig = Rig::new();
    let launch = rig.permitted(allocation(1));
    assert_eq!(rig.send(&launch).started(), [id(1)]);
    assert_eq!(rig.send(&launch).0, []);
    rig.end(1, Outcome::Exited(0));
    assert_eq!(rig.send(&launch).0, []);
    rig.ack(1);
    for _ in 0..60 {
        assert_eq!(rig.send(&launch).started(), []);
        rig.pass(1);
    }
}

#[test]
fn a_launch_with_a_bad_permit_or_an_old_epoch_is_dropped_and_released() {
    let mut rig = Rig::new();
    let (late, of_last_life) = (rig.permitted(allocation(1)), rig.permitted(allocation(2)));
    rig.pass(46);
    let dropped = |seen: Seen, seq| assert_eq!((seen.0.len(), seen.released()), (1, vec![id(seq)]));
    dropped(rig.send(&late), 1);
    rig.restart();
    rig.welcome();
    let permit = Permit { until: rig.now + Seconds::new(9), ..of_last_life.permit };
    dropped(rig.send(&Launch { permit, ..of_last_life }), 2);
    let launch = rig.permitted(allocation(3));
    let from = ShardRun { epoch: Epoch(1), ..SHARD };
    dropped(rig.tell(ToAgent::Launch { from, launches: vec![launch.clone()] }), 3);
    // The allocator has been told that it is released.
    dropped(rig.send(&launch), 3);
}

#[test]
fn a_launch_that_was_disowned_cannot_start_later() {
    let mut rig = Rig::new();
    let launches = [rig.permitted(allocation(1)), rig.permitted(allocation(2))];
    for seen in [rig.query(1), rig.kill(2, order(Reason::KillRequested, None))] {
        assert!(matches!(seen.for_proxies()[..], [ToProxy::NeverStarted { .. }]));
        assert_eq!(seen.released().len(), 1);
    }
    launches.iter().for_each(|launch| assert_eq!(rig.send(launch).started(), []));
}

#[test]
fn what_does_not_fit_is_lost_with_the_numbers() {
    let mut rig = Rig::new();
    rig.launch(on_gpu(1, "a", 600));
    rig.launch(on_port(2, 1));
    let big = Allocation { resources: Resources::new(Milli::whole(3), 1), ..allocation(3) };
    let unnamed = Allocation { gpus: Vec::new(), ..on_gpu(8, "b", 1000) };
    for (allocation, words) in [
        (big, "it needs 3 CPUs, and there is 2 free"),
        (on_gpu(4, "a", 500), "it needs 0.5 of GPU a, and 0.6 of that is in use"),
        (on_gpu(5, "c", 500), "no GPU \"c\""),
        (on_port(6, 1), "port 1 is not free"),
        (on_port(7, 9), "no port \"9\""),
        (unnamed, "do not make 1"),
    ] {
        let seen = rig.launch(allocation);
        let status = seen.status();
        assert_eq!(
            (status.result.state, status.result.reason),
            (TaskState::Lost, Some(Reason::NeverStarted))
        );
        assert!(status.result.message.contains(words), "{}", status.result.message);
        assert_eq!((seen.started().len(), seen.released().len()), (0, 1));
    }
    assert_eq!(rig.launch(on_gpu(9, "a", 400)).started(), [id(9)]);
}

#[test]
fn the_first_kill_gives_the_reason_and_a_later_one_only_shortens_the_grace() {
    let mut rig = Rig::new();
    rig.launch(allocation(1));
    let kill =
        |seconds| Effect::Kill { launch: id(1), grace: Seconds::new(seconds), is_preempted: true };
    assert!(rig.kill(1, order(Reason::Reclaimed, None)).0.contains(&kill(10)));
    assert_eq!(rig.kill(1, order(Reason::KillRequested, Some(10))).0, []);
    assert!(rig.kill(1, order(Reason::KillRequested, Some(1))).0.contains(&kill(1)));
    assert!(rig.restart().0.contains(&Effect::Inquire(id(1))));
    assert_eq!(rig.welcome().statuses(), []);
    assert!(rig.progress(1, Progress::Started).0.contains(&kill(1)));
    let status = rig.end(1, Outcome::Signaled(15)).status();
    assert_eq!(
        (status.result.state, status.result.reason),
        (TaskState::Preempted, Some(Reason::Reclaimed))
    );
}

#[test]
fn another_framework_can_neither_kill_nor_ask_about_a_launch() {
    let mut rig = Rig::new();
    rig.launch(allocation(1));
    let (framework, launches) = (FrameworkId::batch(), rig.refs(1));
    let query = ToAgent::Query {
        framework: framework.clone(),
        launches: launches.clone(),
        proxies: Epoch(0),
    };
    assert_eq!(rig.tell(query).0, []);
    let order = order(Reason::KillRequested, None);
    assert_eq!(
        rig.tell(ToAgent::Kill { framework, launches, are_slots: false, order, proxies: Epoch(0) })
            .0,
        []
    );
}

#[test]
fn a_task_that_ended_in_time_while_its_agent_was_paused_has_finished() {
    let mut rig = Rig::new();
    rig.launch(Allocation { time_limit: Some(Seconds::new(60)), ..allocation(1) });
    rig.pass(3600);
    assert_eq!(rig.end(1, Outcome::Exited(0)).status().result.state, TaskState::Finished);
}

#[test]
fn a_time_limit_runs_on_across_a_restart() {
    let mut rig = Rig::new();
    rig.launch(Allocation { time_limit: Some(Seconds::new(60)), ..allocation(1) });
    let kills = |seen: Seen| seen.0.iter().any(|effect| matches!(effect, Effect::Kill { .. }));
    assert!(!kills(rig.pass(58)));
    rig.restart();
    rig.welcome();
    rig.progress(1, Progress::Started);
    rig.pass(1);
    assert!(kills(rig.pass(1)));
    let status = rig.end(1, Outcome::Exited(0)).status();
    assert_eq!(
        (status.result.state, status.result.reason),
        (TaskState::Failed, Some(Reason::TimeLimit))
    );
    assert!(status.result.message.contains("1m"));
}

#[test]
fn running_out_of_memory_is_a_failure_even_with_exit_code_zero() {
    let mut rig = Rig::new();
    rig.launch(allocation(1));
    let ending = Ending { oom_kills: 1, ..Outcome::Exited(0).into() };
    let status = rig.progress(1, Progress::Ended(ending)).status();
    assert_eq!(
        (status.result.state, status.result.reason),
        (TaskState::Failed, Some(Reason::OutOfMemory))
    );
    assert!(status.result.message.contains("1 GiB"));
}

#[test]
fn a_stuck_task_keeps_its_resources_and_takes_its_gpu_out_of_service() {
    let faults = |seen: &Seen| {
        let machines = seen.reports().into_iter().filter_map(|(_, news)| match news {
            AgentNews::Register { machine, .. } => Some(machine.gpus.clone()),
            _ => None,
        });
        machines.flatten().map(|gpu| gpu.fault.is_some()).collect::<Vec<_>>()
    };
    let mut rig = Rig::new();
    rig.launch(on_gpu(1, "a", 500));
    let seen = rig.progress(1, Progress::Stuck);
    assert_eq!((faults(&seen), seen.released()), (vec![true, false], vec![]));
    assert!(rig.launch(on_gpu(2, "a", 500)).status().result.message.contains("out of service"));
    assert_eq!(faults(&rig.end(1, Outcome::Signaled(9))), [false, false]);
    assert_eq!(rig.launch(on_gpu(3, "a", 1000)).started(), [id(3)]);
}

#[test]
fn a_closing_agent_ends_its_tasks_and_frees_nothing() {
    let mut rig = Rig::new();
    rig.launch(allocation(1));
    rig.feed(Input::Close(order(Reason::KillRequested, Some(0))));
    let seen = rig.end(1, Outcome::Signaled(9));
    assert_eq!((seen.status().result.state, seen.reports().len()), (TaskState::Killed, 0));
    assert_eq!(rig.launch(allocation(2)).0, []);
}

#[test]
fn output_goes_only_for_space_and_then_from_the_user_who_keeps_the_most() {
    let mut rig = Rig::new();
    for (seq, owner) in (1..).zip(["ann", "bob", "bob", "bob"]) {
        rig.launch(Allocation { owner: owner.parse().unwrap(), ..allocation(seq) });
        rig.end(seq, Outcome::Exited(0));
        rig.ack(seq);
        rig.feed(Input::Measured(vec![(id(seq), 1 << 20)]));
    }
    rig.pass(365 * 86_400);
    let mut collect = |free: u64| {
        let seen = rig.feed(Input::Disk(Disk { size: 16 << 20, free }));
        let collected = |seq: &u64| seen.0.contains(&Effect::Collect(id(*seq)));
        (1..=4).filter(collected).collect::<Vec<_>>()
    };
    // The disk is still full while those are being deleted.
    assert_eq!([4 << 20, 0, 0].map(&mut collect), [vec![], vec![2, 3], vec![]]);
    rig.restart();
    assert_eq!([1, 2].map(|seq| rig.agent.removed_at(id(seq)).is_some()), [false, true]);
}

#[test]
fn nothing_of_a_replaced_proxy_is_obeyed() {
    let mut rig = Rig::new();
    rig.launch(allocation(1));
    rig.tell(ToAgent::Count { framework: framework(), round: rig.now, proxies: Epoch(2) });
    assert_eq!(rig.launch(allocation(2)).started(), []);
    assert_eq!(rig.kill(1, order(Reason::KillRequested, None)).0, []);
    rig.end(1, Outcome::Exited(0));
    assert_eq!((rig.query(1).0, rig.ack(1).0), (vec![], vec![]));
}

#[test]
fn every_message_fits_however_much_there_is_to_say() {
    let mut settings = settings();
    settings.machine.total = Resources::new(Milli::whole(9999), 1 << 30);
    let (mut rig, _) = Rig::unwelcomed(settings);
    rig.welcome();
    let awkward = "\u{1}".repeat(256);
    for seq in 0..900 {
        let (task, want) = (awkward.parse().unwrap(), awkward.parse().ok());
        rig.launch(Allocation { task, want, ..allocation(seq) });
    }
    let mut effects = rig.tell(ToAgent::RollCall { from: SHARD, shards: 1 }).0;
    let mut ending = Ending::from(Outcome::Exited(1));
    ending.measured.stderr_tail = awkward.repeat(8);
    let ends = (0..900).map(|seq| (id(seq), Progress::Ended(ending.clone()))).collect();
    effects.extend(rig.feed(Input::Launcher(ends)).0);
    for effect in &effects {
        let json = match effect {
            Effect::Post(Post::Shard(_, message)) => Encoding::Json.encode(message),
            Effect::Post(Post::Proxy(_, message)) => Encoding::Json.encode(message),
            _ => continue,
        };
        assert!(json.unwrap().len() < MAX_MESSAGE_BYTES);
    }
    assert_eq!(Seen(effects).statuses().len(), 900);
}

#[test]
fn a_task_that_ended_in_time_while_its_agent_was_down_has_not_met_its_time_limit() {
    let mut rig = Rig::new();
    for seq in [1, 2] {
        rig.launch(Allocation { time_limit: Some(Seconds::new(60)), ..allocation(seq) });
    }
    rig.restart();
    rig.welcome();
    rig.pass(3600);
    assert_eq!(rig.end(1, Outcome::Exited(0)).status().result.state, TaskState::Finished);
    rig.progress(2, Progress::Started);
    rig.pass(1);
    assert_eq!(rig.end(2, Outcome::Signaled(15)).status().result.reason, Some(Reason::TimeLimit));
}
