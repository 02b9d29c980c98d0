use bus_schema::v1::{Accepted, Empty, Reason, RejectedTask, Task, TaskCopy, TaskState, Update};
use bus_schema::{Milli, Resources};

use super::*;

fn shape() -> Resources {
    Resources::new(Milli::ONE, 64)
}

fn want() -> Want {
    Want::new("w".parse().unwrap(), shape())
}

fn task(id: &str) -> Task {
    Task::new(id.parse().unwrap(), vec!["true".into()], shape())
}

fn update(id: &str, launch: Option<&str>, version: u64, state: TaskState) -> Event {
    let mut update = Update::new(id.parse().unwrap(), version, state.clone(), state.is_final());
    update.launch = launch.map(Into::into);
    update.reason = launch.is_none().then_some(Reason::UnknownTask);
    Event::Updates(vec![update])
}

impl Tracker {
    fn with_queued(ids: &[&str]) -> Self {
        let mut tracker = Self::new(&DriverSettings::default());
        tracker.queue(&want(), &ids.iter().map(|id| task(id)).collect::<Vec<_>>(), false);
        tracker.take_chores(true);
        tracker
    }

    fn hear(&mut self, event: Event) {
        self.on_event(Envelope::new(1, self.seq + 1, event));
    }

    fn fail_over(&mut self) {
        self.on_event(Envelope::new(1, self.seq + 1000, Event::Heartbeat(Empty::new())));
    }

    fn offer(&mut self, slots: u32) -> Option<Accept> {
        let (agent, role) = ("a".parse().unwrap(), "r".parse().unwrap());
        let mut offer = Offer::new(format!("o{}", self.seq), agent, role, shape());
        offer.want = Some(want().id);
        offer.slots = Some(slots);
        self.hear(Event::Offers(vec![offer]));
        self.take_chores(true).accept
    }

    fn launch(&mut self, slots: u32) -> Vec<String> {
        let Some(accept) = self.offer(slots) else { return Vec::new() };
        let mut reply = Accepted::new();
        reply.accepted.extend(accept.tasks.iter().map(|task| task.id.clone()));
        let reply = self.on_accept_outcome(&accept, Ok(reply)).unwrap();
        reply.accepted.iter().map(ToString::to_string).collect()
    }

    fn told(&mut self) -> Vec<String> {
        let notices = std::iter::from_fn(|| self.next_notice().unwrap());
        let line = |notice| match notice {
            Notice::Update(update) => Some(format!("{} {}", update.task, update.state)),
            _ => None,
        };
        notices.filter_map(line).collect()
    }
}

#[test]
fn an_end_is_acknowledged_after_it_is_dealt_with_and_behind_the_lower_count() {
    let mut tracker = Tracker::with_queued(&["a", "b"]);
    assert_eq!(tracker.launch(2), ["a", "b"]);
    tracker.hear(update("a", Some("1"), 7, TaskState::Finished));
    assert!(tracker.next_notice().unwrap().is_some());
    assert_eq!((tracker.take_chores(true), tracker.unfinished()), (Chores::default(), 1));
    assert_eq!(tracker.next_notice(), Ok(None));
    let chores = tracker.take_chores(true);
    assert_eq!((chores.demand.unwrap()[0].count, chores.acks[0].version), (Some(1), 7));
}

#[test]
fn what_a_new_server_repeats_is_not_told_again() {
    let mut tracker = Tracker::with_queued(&["a", "b"]);
    tracker.launch(2);
    for (version, expected) in [(1, &["a finished", "b running"][..]), (1000, &[])] {
        tracker.hear(update("a", Some("1"), version, TaskState::Finished));
        tracker.hear(update("b", Some("2"), version, TaskState::Running));
        assert_eq!(tracker.told(), expected);
        tracker.fail_over();
        let chores = tracker.take_chores(true);
        assert_eq!((chores.acks[0].version, chores.asks), (version, vec![task("b").id]));
    }
}

#[test]
fn lower_numbers_are_ignored_while_the_higher_ones_go_on() {
    let mut tracker = Tracker::with_queued(&["a"]);
    tracker.launch(1);
    tracker.fail_over();
    assert!(tracker.take_chores(true).ask_all);
    for seq in 2..6 {
        tracker.on_beat();
        tracker.on_event(Envelope::new(1, seq, update("a", None, seq, TaskState::Lost)));
        tracker.hear(update("a", Some("1"), 1000, TaskState::Running));
        assert_eq!(tracker.take_chores(true), Chores::default());
    }
    assert_eq!(tracker.told(), ["a running"]);
    (0..2).for_each(|_| tracker.on_beat());
    tracker.on_event(Envelope::new(1, 6, update("a", Some("1"), 6, TaskState::Finished)));
    assert!(tracker.take_chores(true).ask_all);
    assert_eq!(tracker.told(), ["a finished"]);
}

#[test]
fn after_an_unknown_outcome_only_what_never_started_is_launched_again() {
    let mut tracker = Tracker::with_queued(&["a", "b"]);
    let accept = tracker.offer(2).unwrap();
    tracker.fail_over();
    let unknown = Problem::new(Code::OutcomeUnknown, "").into();
    tracker.on_accept_outcome(&accept, Err(unknown)).unwrap();
    assert_eq!(tracker.take_chores(true).asks.len(), 2);
    assert!(tracker.launch(2).is_empty());
    tracker.hear(update("a", Some("1"), 1, TaskState::Running));
    tracker.hear(update("b", None, 2, TaskState::Lost));
    assert_eq!(tracker.launch(2), ["b"]);
    // A second answer to the same question says nothing of the new run.
    tracker.hear(update("b", None, 3, TaskState::Lost));
    assert!(tracker.launch(2).is_empty());
    assert_eq!(tracker.told(), ["a running"]);
}

#[test]
fn a_task_that_may_have_run_is_lost_and_not_launched_again() {
    let mut tracker = Tracker::with_queued(&["a", "b"]);
    tracker.launch(2);
    tracker.hear(update("a", Some("1"), 1, TaskState::Running));
    tracker.fail_over();
    tracker.take_chores(true);
    tracker.hear(update("a", None, 2, TaskState::Lost));
    tracker.on_new_session();
    tracker.take_chores(true);
    tracker.hear(update("b", None, 1, TaskState::Lost));
    assert!(tracker.launch(2).is_empty());
    assert_eq!(tracker.told(), ["a running", "a lost", "b lost"]);
}

#[test]
fn a_rejected_task_waits_for_the_next_offer_or_fails() {
    let mut tracker = Tracker::with_queued(&["a", "b", "c"]);
    let (accept, mut reply) = (tracker.offer(3).unwrap(), Accepted::new());
    let codes = [("a", Code::StaleOffer), ("b", Code::BadRequest), ("c", Code::DuplicateTask)];
    reply.rejected.extend(codes.map(|(id, code)| RejectedTask::new(id.into(), code, "".into())));
    tracker.on_accept_outcome(&accept, Ok(reply)).unwrap();
    assert_eq!(tracker.take_chores(true).asks, [task("c").id]);
    assert_eq!((tracker.launch(3), tracker.told()), (vec!["a".into()], vec!["b failed".into()]));
}

#[test]
fn a_task_that_is_too_long_for_a_call_goes_alone() {
    let (mut tracker, mut long) = (Tracker::with_queued(&["a"]), task("long"));
    long.command.push("x".repeat(600_000));
    tracker.queue(&want(), &[long, task("b")], false);
    assert_eq!([3; 3].map(|slots| tracker.launch(slots)), [["a"], ["long"], ["b"]]);
}

#[test]
fn a_kill_is_repeated_to_a_new_server_and_ends_a_queued_task_at_once() {
    let mut tracker = Tracker::with_queued(&["a", "b"]);
    tracker.launch(1);
    let mut kill = Kill::new();
    kill.tasks = vec![task("a").id, task("b").id];
    let sent = tracker.kill(&kill);
    assert_eq!((&sent.tasks[..], tracker.told()), (&kill.tasks[..1], vec!["b killed".into()]));
    tracker.fail_over();
    tracker.hear(update("a", Some("1"), 1000, TaskState::Running));
    assert_eq!(tracker.take_chores(true).kills, [sent]);
    assert!(tracker.launch(1).is_empty());
}

#[test]
fn a_manual_ack_names_the_latest_version() {
    let mut tracker = Tracker::new(&DriverSettings { manual_acks: true, ..Default::default() });
    for version in [1, 1000] {
        tracker.hear(update("a", Some("1"), version, TaskState::Failed));
    }
    assert_eq!(tracker.told(), ["a failed"]);
    tracker.reconcile(Vec::new());
    assert_eq!(tracker.told(), ["a failed"]);
    assert!(tracker.take_chores(true).acks.is_empty());
    tracker.ack(&task("a").id);
    assert_eq!(tracker.take_chores(true).acks, [UpdateRef::new(task("a").id, 1000)]);
}

#[test]
fn a_gang_that_spans_events_is_told_as_one_and_its_copies_are_followed() {
    let settings = DriverSettings { classic_offers: true, ..DriverSettings::default() };
    let mut tracker = Tracker::new(&settings);
    for (id, more) in [("o1", true), ("o2", false)] {
        assert_eq!(tracker.next_notice(), Ok(None));
        let mut offer = Offer::new(id.into(), "a".parse().unwrap(), "r".parse().unwrap(), shape());
        offer.more = more;
        tracker.hear(Event::Offers(vec![offer]));
    }
    assert!(matches!(tracker.next_notice(), Ok(Some(Notice::Offers(all))) if all.len() == 2));
    let mut accept = Accept::new();
    accept.tasks = vec![task("a")];
    accept.copies = vec![TaskCopy::new(task("b").id)];
    tracker.on_accepting(&accept);
    assert_eq!(tracker.unfinished(), 2);
}
