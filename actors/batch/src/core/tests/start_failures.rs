//! Agents on which a job's tasks fail to start.

use bus_schema::v1::JobState;

use super::*;
use crate::core::avoidance::{FIRST_PAUSE, MAX_MOVES, PATIENCE};
use crate::core::start_failures::SHOWN_FOR;

/// Each agent holds one member of a gang.
fn cluster_of(agents: u32) -> Bench {
    let mut bench = Bench::new();
    bench.script = Box::new(move |call| {
        let Call::Fit(want) = call else { return None };
        let mut standing = Standing::new(String::new());
        standing.never_fits = want.avoid.len() as u32 + want.count.unwrap() > agents;
        Some(Ok(CallReply::Fits(standing.into())))
    });
    bench
}

fn on(agent: &str, mut update: Update) -> Update {
    update.agent = agent.parse().ok();
    update
}

fn no_folder(task: &Task, agent: &str) -> Update {
    let mut end = update(task.id.as_str(), TaskState::Failed, Some(Reason::WorkdirUnusable));
    end.message = "/secret is missing".into();
    on(agent, end)
}

impl Bench {
    /// Offers these agents to the last want, unless that avoids one.
    fn offer_on(&mut self, agents: &[&str], slots: u32) -> Vec<Task> {
        let Some(want) = self.wants.last() else { return Vec::new() };
        if want.avoid.iter().any(|avoided| agents.contains(&avoided.as_str())) {
            return Vec::new();
        }
        let offer = |agent: &&str| {
            let mut offer = offer(want, agent, slots);
            offer.agent = agent.parse().unwrap();
            offer
        };
        launched(&self.event(Event::Offers(agents.iter().map(offer).collect())))
    }

    /// Tells how many tasks the agent was given, which all fail to start.
    fn fail_on(&mut self, agent: &str, slots: u32) -> usize {
        let tasks = self.offer_on(&[agent], slots);
        self.event(Event::Updates(tasks.iter().map(|task| no_folder(task, agent)).collect()));
        tasks.len()
    }

    fn finish_on(&mut self, agent: &str, slots: u32) {
        for task in self.offer_on(&[agent], slots) {
            assert_eq!(task.env["TENDER_ATTEMPT"], "1");
            self.update(on(agent, exited(task.id.as_str(), 0)));
        }
    }
}

#[test]
fn an_array_with_no_retries_leaves_the_bad_agent_whichever_reports_first() {
    for bad_is_first in [true, false] {
        let mut bench = cluster_of(2);
        let job = bench.submit(array("1-40"));
        if !bad_is_first {
            bench.finish_on("good", 4);
        }
        assert_eq!(bench.fail_on("bad", 4), 4);
        assert_eq!(bench.troubles.is_empty(), bad_is_first);
        bench.restart();
        for _ in 0..10 {
            assert_eq!(bench.fail_on("bad", 4), 0);
            bench.finish_on("good", 4);
        }
        assert_eq!(bench.status(job).job.state, JobState::Finished);

        let [trouble] = &bench.troubles.clone()[..] else { panic!("{:?}", bench.troubles) };
        assert_eq!((trouble.agent.as_str(), &trouble.reason), ("bad", &Reason::WorkdirUnusable));
        let (own, others) = (bench.why("ann", job), bench.why("bob", job));
        assert!(own[0].message.contains("on bad 4 times") && own[0].message.contains("/secret"));
        assert!(!others[0].message.contains("/secret") && !trouble.message.contains("/secret"));
        bench.pass(SHOWN_FOR);
        assert_eq!(bench.troubles, []);
    }
}

#[test]
fn other_jobs_of_the_same_shape_still_get_the_agent() {
    let mut bench = cluster_of(2);
    bench.submit(array("1-10"));
    bench.submit(array("1-5"));
    let running = bench.offer_on(&["good"], 2);
    bench.fail_on("bad", 3);
    let avoided: Vec<_> = bench.wants.iter().map(|want| want.avoid.len()).collect();
    assert_eq!((bench.counts(), avoided), (vec![2 + 5, 8], vec![0, 1]));
    let mut offer = offer(&bench.wants[0], "o", 1);
    offer.agent = "bad".parse().unwrap();
    assert_eq!(ids(&launched(&bench.event(Event::Offers(vec![offer])))), ["2.1.1"]);
    bench.update(exited(running[0].id.as_str(), 0));
    assert_eq!(bench.counts(), [1 + 5, 8]);
}

#[test]
fn the_agent_is_tried_again_ever_more_rarely_and_is_cleared_once_it_works() {
    let mut bench = cluster_of(2);
    bench.submit(array("1-10"));
    bench.finish_on("good", 1);
    for pauses in [1, 2, 4] {
        assert_eq!(bench.fail_on("bad", 1), 1);
        for _ in 0..pauses {
            assert_eq!(bench.fail_on("bad", 1), 0);
            bench.pass(FIRST_PAUSE);
        }
    }
    bench.finish_on("bad", 1);
    assert_eq!((bench.status(JobId(1)).job.tasks.finished, bench.troubles.len()), (2, 0));
}

#[test]
fn a_job_that_fails_everywhere_fails_without_waiting() {
    for agents in [1, 2, 1000] {
        let mut bench = cluster_of(agents);
        let job = bench.submit(spec());
        let launches: usize = (0..agents).map(|at| bench.fail_on(&format!("n{at}"), 1)).sum();
        assert_eq!(launches as u32, agents.min(MAX_MOVES + 1));
        assert_eq!((bench.status(job).job.exit_code, bench.troubles.len()), (Some(125), 0));
    }
    let mut bench = cluster_of(2);
    let job = bench.submit(array("1-20"));
    for _ in 0..5 {
        bench.fail_on("a", 4);
        bench.fail_on("b", 4);
    }
    assert_eq!(bench.status(job).job.tasks.failed, 20);
}

#[test]
fn a_job_that_has_started_nowhere_waits_only_briefly_for_a_busy_agent() {
    let mut bench = cluster_of(2);
    let job = bench.submit(spec());
    bench.fail_on("a", 1);
    assert_eq!(bench.why("ann", job)[0].code, Cause::FailedToStart);
    bench.pass(PATIENCE);
    assert_eq!(bench.fail_on("a", 1), 1);
    assert_eq!(bench.status(job).job.state, JobState::Failed);
}

#[test]
fn an_array_waits_for_a_busy_agent_however_long_that_takes() {
    let mut bench = cluster_of(2);
    let job = bench.submit(array("1-8"));
    for _ in 0..200 {
        bench.fail_on("bad", 4);
        bench.pass(FIRST_PAUSE);
    }
    bench.finish_on("good", 8);
    assert_eq!(bench.status(job).job.state, JobState::Finished);
}

#[test]
fn a_gang_that_was_interrupted_still_moves_at_no_cost() {
    let mut bench = cluster_of(3);
    let job = bench.submit(spec_with(|spec| spec.gang = Some(2)));
    for _ in 0..3 {
        let tasks = bench.offer_on(&["a", "b"], 1);
        for state in [TaskState::Running, TaskState::Preempted] {
            for (task, agent) in tasks.iter().zip(["a", "b"]) {
                bench.update(on(agent, update(task.id.as_str(), state.clone(), None)));
            }
        }
    }
    let tasks = bench.offer_on(&["a", "b"], 1);
    bench.update(no_folder(&tasks[1], "b"));
    bench.update(on("a", exited(tasks[0].id.as_str(), 1)));
    assert_eq!(bench.status(job).job.state, JobState::Queued);
}

#[test]
fn an_index_that_fails_where_others_start_is_itself_at_fault() {
    let mut bench = cluster_of(50);
    let job = bench.submit(array("1-6"));
    let agents = ["a", "b", "c", "d", "e"];
    agents.iter().for_each(|agent| bench.finish_on(agent, 1));
    assert_eq!(agents.map(|agent| bench.fail_on(agent, 1)), [1, 1, 1, 0, 0]);
    assert_eq!(bench.status(job).job.tasks.failed, 1);
}

#[test]
fn a_gang_moves_whole_if_the_other_agents_can_hold_it() {
    for (agents, state) in [(3, JobState::Queued), (2, JobState::Failed)] {
        let mut bench = cluster_of(agents);
        let job = bench.submit(spec_with(|spec| spec.gang = Some(2)));
        let tasks = bench.offer_on(&["good", "bad"], 1);
        bench.update(on("good", update("1.0.1", TaskState::Running, None)));
        bench.update(no_folder(&tasks[1], "bad"));
        bench.update(on("good", exited("1.0.1", 1)));
        assert_eq!((bench.status(job).job.state, bench.troubles.len()), (state, 1));
        assert!(bench.offer_on(&["good", "bad"], 1).is_empty());
        assert_eq!(bench.offer_on(&["good", "third"], 1).len(), if agents == 3 { 2 } else { 0 });
    }
}

#[test]
fn an_end_is_neither_judged_nor_acknowledged_while_the_cluster_cannot_be_asked() {
    let mut bench = Bench::new();
    let job = bench.submit(spec());
    let end = no_folder(&bench.offer(&[1])[0], "bad");
    bench.refuse(Code::Unavailable, |call| matches!(call, Call::Fit(_)));
    assert_eq!(outline(&bench.update(end.clone())), ["Fit"]);
    bench.script = Box::new(|_| None);
    assert_eq!(outline(&bench.update(end)), ["Fit", "Store", "Demand", "Ack"]);
    assert_eq!(bench.status(job).job.tasks.queued, 1);
}
