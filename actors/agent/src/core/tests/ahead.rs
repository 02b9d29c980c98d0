use bus_schema::v1::TaskState;

use super::*;

fn nth(index: u32) -> LaunchId {
    LaunchId { index, ..id(1) }
}

/// One launch of the first offer runs, and three wait behind it.
fn lined_up() -> (Rig, Vec<Launch>) {
    let mut rig = Rig::new();
    let launch = |index| Launch {
        is_ahead: index > 0,
        ..rig.permitted(Allocation { launch: nth(index), ..allocation(index.into()) })
    };
    let launches: Vec<_> = (0..4).map(launch).collect();
    let seen = rig.tell(ToAgent::Launch { from: SHARD, launches: launches.clone() });
    assert_eq!(seen.started(), [nth(0)]);
    (rig, launches)
}

fn end(rig: &mut Rig, index: u32, outcome: Outcome) -> Seen {
    rig.feed(Input::Launcher(vec![(nth(index), Progress::Ended(outcome.into()))]))
}

fn kill(rig: &mut Rig, index: u32, are_slots: bool) -> Seen {
    let (launches, order) = (
        vec![LaunchRef { launch: nth(index), until: Time(0) }],
        order(Reason::KillRequested, None),
    );
    rig.tell(ToAgent::Kill {
        framework: framework(),
        launches,
        are_slots,
        order,
        proxies: Epoch(0),
    })
}

fn killed(seen: &Seen) -> Vec<LaunchId> {
    let of = |it: &Effect| if let Effect::Kill { launch, .. } = it { Some(*launch) } else { None };
    seen.0.iter().filter_map(of).collect()
}

#[test]
fn each_starts_when_the_last_has_ended_and_the_slot_is_released_once() {
    let (mut rig, _) = lined_up();
    for index in 0..3 {
        let seen = end(&mut rig, index, Outcome::Exited(index as i32));
        assert_eq!((seen.started(), seen.released()), (vec![nth(index + 1)], vec![]));
    }
    let last = end(&mut rig, 3, Outcome::Exited(3));
    assert_eq!(last.released(), [nth(0)]);
    let codes: Vec<_> =
        last.statuses().iter().map(|it| (it.allocation.launch, it.result.exit_code)).collect();
    assert!([0, 1, 3].iter().all(|&it| codes.contains(&(nth(it), Some(it as i32)))), "{codes:?}");
}

#[test]
fn a_tick_tells_who_has_the_slot_and_hands_back_those_that_have_waited_too_long() {
    let (mut rig, _) = lined_up();
    assert_eq!(end(&mut rig, 0, Outcome::Exited(0)).statuses(), []);
    let told = rig.pass(1).statuses().into_iter();
    let told: Vec<_> = told.map(|it| (it.allocation.launch.index, it.result.state)).collect();
    use TaskState::{Finished, Lost, Staging};
    assert_eq!(told, [(2, Lost), (3, Lost), (0, Finished), (1, Staging)]);
}

#[test]
fn an_heir_keeps_the_slot_through_a_restart_and_through_late_words_about_its_first_holder() {
    let (mut rig, launches) = lined_up();
    end(&mut rig, 0, Outcome::Exited(0));
    assert_eq!(killed(&kill(&mut rig, 0, false)), []);
    rig.ack(1);
    assert_eq!((rig.query(1).released(), rig.send(&launches[0]).released()), (vec![], vec![]));

    let restarted = rig.restart();
    let [(_, AgentNews::Register { launches, .. })] = restarted.reports()[..] else { panic!() };
    assert_eq!(Vec::from_iter(launches.iter().map(|it| it.0.launch)), [nth(0)]);
    rig.welcome();
    assert_eq!(killed(&kill(&mut rig, 0, true)), [nth(1)]);
    let seen = end(&mut rig, 1, Outcome::Signaled(15));
    assert_eq!((seen.started(), seen.released()), (vec![], vec![nth(0)]));
}

#[test]
fn none_starts_once_the_slot_is_due_elsewhere_and_all_come_back() {
    let causes: [fn(&mut Rig) -> Seen; 7] = [
        |rig| rig.tell(ToAgent::Recall(id(1).offer)),
        |rig| kill(rig, 0, false),
        |rig| {
            rig.feed(Input::Launcher(vec![(nth(0), Progress::Over)]));
            kill(rig, 0, true)
        },
        |rig| rig.feed(Input::Health(Some("sick".into()))),
        |rig| rig.tell(ToAgent::Ack { launches: vec![], proxies: Epoch(5) }),
        |rig| {
            rig.tell(ToAgent::Count { framework: framework(), round: Time(1), proxies: Epoch(0) })
        },
        |rig| {
            rig.now = rig.now + Seconds::from_millis(501);
            Seen::default()
        },
    ];
    for (number, cause) in causes.into_iter().enumerate() {
        let (mut rig, _) = lined_up();
        let (caused, ended) = (cause(&mut rig), end(&mut rig, 0, Outcome::Exited(0)));
        assert_eq!((ended.started(), ended.released()), (vec![], vec![nth(0)]), "{number}");
        let mut back = [caused.statuses(), ended.statuses()].concat();
        back.retain(|it| {
            (&it.result.state, &it.result.reason) == (&TaskState::Lost, &Some(Reason::NotReached))
        });
        let back: std::collections::BTreeSet<_> =
            back.iter().map(|it| it.allocation.launch).collect();
        assert_eq!(back, [nth(1), nth(2), nth(3)].into(), "{number}");
    }
}

#[test]
fn one_that_is_killed_while_it_waits_is_passed_over_and_a_failure_to_start_passes_nothing_on() {
    let (mut rig, _) = lined_up();
    let result = kill(&mut rig, 1, false).status().result;
    assert_eq!((result.state, result.reason), (TaskState::Killed, Some(Reason::NotReached)));
    assert_eq!(end(&mut rig, 0, Outcome::Exited(0)).started(), [nth(2)]);
    let seen =
        end(&mut rig, 2, Outcome::NotRun { reason: Reason::ExecFailed, message: String::new() });
    assert_eq!((seen.started(), seen.released()), (vec![], vec![nth(0)]));
}
