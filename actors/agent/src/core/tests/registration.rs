use super::*;

/// A shard count, and the shard other than the first that it puts the agent in.
fn elsewhere() -> (u16, ShardRun) {
    let homes = (2..).map(|shards| (shards, ShardId::of(&settings().name, shards)));
    let (shards, shard) = homes.into_iter().find(|&(_, home)| home != ShardId::FIRST).unwrap();
    (shards, ShardRun { shard, ..SHARD })
}

#[test]
fn it_asks_the_first_shard_and_follows_its_redirection() {
    let (mut rig, seen) = Rig::unwelcomed(settings());
    assert_eq!(seen.registered_with(), [ShardId::FIRST]);
    let (shards, home) = elsewhere();
    let from_first = ToAgent::RollCall { from: SHARD, shards };
    assert_eq!(rig.tell(from_first.clone()).registered_with(), [home.shard]);
    assert_eq!(rig.tell(from_first).0, []);
    assert_eq!(rig.pass(2).registered_with(), [home.shard]);
    rig.tell(welcome(home, rig.incarnation));
    assert_eq!(rig.pass(2).reports(), [(home.shard, &AgentNews::Heartbeat(vec![]))]);
    rig.pass(2);
    rig.pass(2);
    assert_eq!(rig.pass(2).registered_with(), [ShardId::FIRST, home.shard]);
}

#[test]
fn it_tells_an_allocator_with_a_lower_epoch_of_the_higher() {
    let mut rig = Rig::new();
    let from = ShardRun { epoch: Epoch(1), ..SHARD };
    let seen = rig.tell(ToAgent::RollCall { from, shards: 1 });
    assert!(matches!(
        seen.reports()[..],
        [(_, AgentNews::Register { highest_epoch: Epoch(2), .. })]
    ));
}

#[test]
fn before_its_welcome_it_starts_nothing_and_answers_no_proxy() {
    let (mut rig, _) = Rig::unwelcomed(settings());
    rig.tell(welcome(SHARD, Time(5)));
    assert_eq!(rig.launch(allocation(1)).started(), []);
    assert_eq!(rig.query(2).0, []);
    let permit = Permit { incarnation: Time(5), until: Time(u64::MAX) };
    assert_eq!(rig.send(&Launch { permit, ..rig.permitted(allocation(3)) }).0, []);
}

#[test]
fn only_the_agent_that_is_refused_exits() {
    let refusal = |identity| ToAgent::Refused { identity, message: "taken".into() };
    let mut rig = Rig::new();
    assert_eq!(rig.tell(refusal(IDENTITY + 1)).0, []);
    assert_eq!(rig.tell(refusal(IDENTITY)).0, [Effect::Exit("taken".into())]);
}

#[test]
fn after_an_outage_it_registers_and_repeats_every_status() {
    let mut rig = Rig::new();
    rig.launch(allocation(1));
    let lost = rig.progress(1, Progress::Started).status();
    assert_eq!(rig.feed(Input::Reconnected).registered_with(), [ShardId::FIRST]);
    assert_eq!(rig.welcome().status(), lost);
}

#[test]
fn a_release_is_repeated_until_a_later_heartbeat_is_welcomed() {
    let mut rig = Rig::new();
    rig.launch(allocation(1));
    rig.end(1, Outcome::Exited(0));
    rig.ack(1);
    assert_eq!(rig.pass(2).released(), [id(1)]);
    rig.feed(Input::Reconnected);
    assert_eq!(rig.welcome().released(), [id(1)]);
    assert_eq!(rig.pass(2).released(), [id(1)]);
    rig.welcome();
    assert_eq!(rig.pass(2).released(), []);
}

#[test]
fn a_release_is_sent_once_if_a_welcomed_heartbeat_listed_its_launch() {
    let mut rig = Rig::new();
    rig.launch(allocation(1));
    rig.pass(2);
    rig.launch(allocation(2));
    rig.welcome();
    rig.end(1, Outcome::Exited(0));
    rig.end(2, Outcome::Exited(0));
    assert_eq!(rig.pass(2).released(), [id(2)]);
}

#[test]
fn it_registers_again_only_when_its_health_changes() {
    let mut rig = Rig::new();
    for health in [Some("a GPU is gone".to_owned()), None] {
        assert_eq!(rig.feed(Input::Health(health.clone())).registered_with(), [ShardId::FIRST]);
        assert_eq!(rig.feed(Input::Health(health)).0, []);
    }
}

/// When it reports in the next two minutes, after a welcome with this pause.
fn beats(identity: u64, pause: u64, is_answered: bool) -> Vec<u64> {
    let settings = Settings { identity, ..settings() };
    let (mut agent, _) = Agent::start(Time(0), settings, Saved::default());
    let welcome = |secs| {
        Input::Message(ToAgent::Welcome {
            proxies: Epoch(0),
            from: SHARD,
            incarnation: Time(0),
            pause: Seconds::new(secs),
        })
    };
    drop(agent.handle(Time(0), welcome(pause)));
    let beats = (1..1200).map(|tenths| Time(100 * tenths)).filter(|&now| {
        let has_reported = !agent.handle(now, Input::Tick).is_empty();
        if has_reported && is_answered {
            drop(agent.handle(now, welcome(pause)));
        }
        has_reported
    });
    beats.map(|at| at.0).collect()
}

#[test]
fn it_pauses_as_it_is_told_within_bounds() {
    for (told, expected) in [(0, 2000), (4, 4000), (900, 5000)] {
        let beats = beats(300, told, true);
        assert!(beats.len() > 10 && beats[0] <= 5000, "{beats:?}");
        assert!(beats.windows(2).all(|pair| pair[1] - pair[0] == expected), "{told:?}: {beats:?}");
    }
}

#[test]
fn agents_that_registered_together_do_not_beat_together() {
    assert_eq!(
        [300, 1100, u64::MAX].map(|identity| beats(identity, 2, true)[1]),
        [3700, 2900, 2400]
    );
}

#[test]
fn it_presses_a_silent_shard_only_if_that_is_small() {
    assert_eq!(beats(0, 2, false), (1..60).map(|beat| 2000 * beat).collect::<Vec<_>>());
    assert_eq!(beats(0, 5, false), [5, 9, 13, 28, 48, 73, 103].map(|secs| 1000 * secs));
}

#[test]
fn a_new_allocator_ends_the_backoff() {
    let mut rig = Rig::new();
    rig.tell(ToAgent::Welcome {
        proxies: Epoch(0),
        from: SHARD,
        incarnation: rig.incarnation,
        pause: Seconds::new(5),
    });
    (0..6).for_each(|_| drop(rig.pass(30)));
    rig.tell(ToAgent::RollCall { from: ShardRun { epoch: Epoch(9), ..SHARD }, shards: 1 });
    assert_eq!(rig.pass(4).registered_with(), [ShardId::FIRST]);
}

#[test]
fn after_a_large_shards_failover_it_waits_to_be_counted_before_it_reports() {
    let fail_over = |pause_before, pause_after| {
        let mut rig = Rig::new();
        let incarnation = rig.incarnation;
        let welcome = |from, pause| ToAgent::Welcome {
            proxies: Epoch(0),
            from,
            incarnation,
            pause: Seconds::new(pause),
        };
        rig.tell(welcome(SHARD, pause_before));
        rig.launch(allocation(1));
        let from = ShardRun { epoch: Epoch(9), ..SHARD };
        rig.tell(ToAgent::RollCall { from, shards: 1 });
        let at_once = rig.tell(welcome(from, pause_after)).statuses().len();
        (rig, at_once)
    };
    assert_eq!([fail_over(2, 2).1, fail_over(2, 5).1], [1, 0]);

    let (mut unasked, at_once) = fail_over(5, 2);
    let later = [29, 31, 60].map(|secs| unasked.pass(secs).statuses().len());
    assert_eq!((at_once, later), (0, [0, 1, 0]));

    let (mut asked, _) = fail_over(5, 5);
    let count = ToAgent::Count { framework: framework(), proxies: Epoch(9), round: asked.now };
    assert_eq!(asked.tell(count).status().allocation, allocation(1));
    assert_eq!(asked.pass(60).statuses(), []);
}
