//! Holds what really happens against what was promised. It shares no logic with the cores.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{
    AgentNews, Epoch, KillOrder, Launch, LaunchId, Machine, Post, ShardId, Time, ToAgent, ToShard,
};
use bus_schema::v1::{Event, Reason, TaskState, Update};
use bus_schema::{AgentName, FrameworkId, Seconds, TaskId};
use tender_agent::core::{Effect, Outcome, Record};
use tender_allocator::RosterRecord;

use super::workload::{GANG_MARK, REQUEUE_MARK, SPREAD_MARK};
use crate::Checker;

pub const TRY_LABEL: &str = "try";
const LOST_AFTER: Seconds = Seconds::new(600);
const AHEAD_AT_MOST: Seconds = Seconds::from_millis(500);

struct Run {
    agent: AgentName,
    /// The launch for which its resources were set aside.
    slot: LaunchId,
    framework: FrameworkId,
    /// A framework's label, or a job and index.
    work: String,
    outcome: Option<Outcome>,
    preemptible: bool,
    has_time_limit: bool,
    in_gang_job: bool,
    /// Its job would rather run twice than wait.
    may_overlap: bool,
    /// What may have only one attempt at a time, which is a gang or an index, and which attempt this is.
    attempt: (String, String),
}

#[derive(Default)]
pub struct Referee {
    resources: Checker,
    violations: Vec<String>,
    runs: BTreeMap<LaunchId, Run>,
    running: BTreeSet<LaunchId>,
    by_work: BTreeMap<String, LaunchId>,
    /// Tries of which a framework was told that nothing ran, and how.
    denied: BTreeMap<String, String>,
    kill_requests: BTreeSet<String>,
    torn_down: BTreeSet<FrameworkId>,
    versions: BTreeMap<(FrameworkId, TaskId), u64>,
    /// The highest that each agent's present life has been sent by each shard.
    epochs: BTreeMap<(AgentName, ShardId), Epoch>,
    /// Launches in the last command, if that came from an allocator that was replaced.
    stale: Vec<LaunchId>,
    /// When those that were given ahead first came to their agents.
    lined_up: BTreeMap<LaunchId, Time>,
    /// Agents that are in a long outage or were forgotten, and from when they may be given up.
    pub may_be_given_up: BTreeMap<AgentName, Time>,
    given_up: BTreeSet<AgentName>,
    forgotten: BTreeSet<AgentName>,
    /// Forgotten by their allocators, which the roster has yet to show.
    pub being_forgotten: BTreeSet<AgentName>,
    /// Work that met its time limit, or whose machine restarted.
    cut_short: BTreeSet<String>,
    timed_out: BTreeSet<LaunchId>,
    /// The jobs whose owners have asked to requeue them.
    requeued: BTreeSet<String>,
    /// Acks that each agent's present life has had, and those that a crash may have made it forget.
    acks: BTreeMap<AgentName, Vec<LaunchId>>,
    pub acked_before_a_crash: BTreeSet<LaunchId>,
    pub losses: u64,
    pub preempted: BTreeSet<LaunchId>,
    pub last_end: Time,
}

impl Referee {
    pub fn first_violation(&self) -> Option<String> {
        let resources = self.resources.violations.first();
        resources
            .map(|it| format!("guarantee 1 or 4 is broken: {it}"))
            .or(self.violations.first().cloned())
    }

    pub fn expect(&mut self, holds: bool, guarantee: u8, how: impl FnOnce() -> String) {
        if !holds {
            self.violations.push(format!("guarantee {guarantee} is broken: {}", how()));
        }
    }

    pub fn add_machine(&mut self, name: &AgentName, machine: &Machine) {
        self.resources.add_machine(name, machine);
    }

    pub fn on_outage(&mut self, now: Time, agent: &AgentName) {
        // It may have been unheard for a while already.
        let earliest = Time(now.0 - 120_000) + LOST_AFTER;
        self.may_be_given_up.entry(agent.clone()).or_insert(earliest);
    }

    pub fn on_forget(&mut self, now: Time, agent: AgentName) {
        self.may_be_given_up.insert(agent.clone(), now);
        self.given_up.insert(agent.clone());
        self.being_forgotten.insert(agent.clone());
        self.forgotten.insert(agent);
    }

    /// Whether it may be called lost, and so killed or started again, while it still runs.
    fn may_be_abandoned(&self, run: &Run) -> bool {
        let goes_with_agent = run.may_overlap || !run.framework.is_batch() || self.is_requeued(run);
        self.forgotten.contains(&run.agent)
            || (goes_with_agent && self.given_up.contains(&run.agent))
    }

    pub fn on_requeue(&mut self, job: bus_schema::v1::JobId) {
        self.requeued.insert(job.to_string());
    }

    fn is_requeued(&self, run: &Run) -> bool {
        let job = run.work.split('.').next().filter(|_| run.framework.is_batch());
        job.is_some_and(|job| self.requeued.contains(job))
    }

    pub fn on_time_limit(&mut self, launch: LaunchId) {
        self.timed_out.insert(launch);
    }

    pub fn on_roster(&mut self, now: Time, agent: &AgentName, record: Option<&RosterRecord>) {
        self.being_forgotten.remove(agent);
        if record.is_none_or(|record| !serde_json::json!(record)["lost"].is_null()) {
            let may = self.may_be_given_up.get(agent).is_some_and(|&from| now >= from);
            self.expect(may, 8, || format!("agent {agent} was given up too soon"));
            self.given_up.insert(agent.clone());
            self.losses += 1;
        }
    }

    pub fn on_restart(&mut self, agent: &AgentName) {
        self.acked_before_a_crash.extend(self.acks.remove(agent).unwrap_or_default());
        self.epochs.retain(|(name, _), _| name != agent);
    }

    pub fn on_command(&mut self, now: Time, agent: &AgentName, command: &ToAgent) {
        self.stale.clear();
        if let ToAgent::Ack { launches, .. } = command {
            self.acks.entry(agent.clone()).or_default().extend(launches);
        }
        if let ToAgent::Launch { launches, .. } = command {
            for launch in launches.iter().filter(|it| it.is_ahead) {
                self.lined_up.entry(launch.allocation.launch).or_insert(now);
            }
        }
        if let ToAgent::RollCall { from, .. } | ToAgent::Launch { from, .. } = command {
            let highest = self.epochs.entry((agent.clone(), from.shard)).or_default();
            *highest = from.epoch.max(*highest);
            if let ToAgent::Launch { launches, .. } = command
                && from.epoch < *highest
            {
                self.stale.extend(launches.iter().map(|launch| launch.allocation.launch));
            }
        }
    }

    pub fn on_decision(&mut self, now: Time, agent: &AgentName, effect: &Effect) {
        match effect {
            Effect::Start(launch) if launch.is_ahead => {
                let id = launch.allocation.launch;
                let is_prompt = self.lined_up.get(&id).is_some_and(|&at| now <= at + AHEAD_AT_MOST);
                self.expect(is_prompt, 11, || {
                    format!("launch {id} took a slot that it had to leave")
                });
            }
            Effect::Start(launch) => {
                let id = launch.allocation.launch;
                self.expect(!self.stale.contains(&id), 1, || {
                    format!(
                        "{agent} took launch {id} from an allocator that it knew to be replaced"
                    )
                });
            }
            // A task may end, and be reported, before the journal has this.
            Effect::Record(Record::Kill { launch, order }) => match order.reason {
                Reason::Reclaimed => {
                    self.preempted.insert(*launch);
                }
                Reason::TimeLimit if !self.has_ended(*launch) => {
                    self.timed_out.insert(*launch);
                }
                _ => {}
            },
            Effect::Exit(why) => self.expect(false, 1, || format!("{agent} stopped: {why}")),
            _ => {}
        }
    }

    pub fn on_post(&mut self, post: &Post) {
        let Post::Shard(_, ToShard::Agent(report)) = post else { return };
        let is_freed = |slot: &LaunchId| match &report.news {
            AgentNews::Released(slots) => slots.contains(slot),
            AgentNews::Heartbeat(slots) => !slots.contains(slot),
            AgentNews::Register { launches, .. } => launches.iter().all(|it| it.0.launch != *slot),
            AgentNews::MoreLaunches(_) => false,
        };
        let running = self.running.iter().map(|launch| (*launch, &self.runs[launch]));
        let freed = running.filter(|(_, run)| run.agent == report.agent && is_freed(&run.slot));
        if let Some(launch) = freed.map(|it| it.0).min() {
            self.expect(false, 3, || format!("launch {launch} was released while it ran"));
        }
    }

    pub fn on_start(&mut self, agent: &AgentName, launch: &Launch) {
        let allocation = &launch.allocation;
        self.resources.on_start(agent, allocation);
        let (index, number) = allocation.task.as_str().rsplit_once('.').unwrap_or_default();
        let work = allocation.labels.get(TRY_LABEL).map_or(index, String::as_str).to_owned();
        let is_marked = |mark| launch.process.command.iter().any(|word| word == mark);
        let job = index.split('.').next().filter(|_| is_marked(GANG_MARK));
        let run = Run {
            agent: agent.clone(),
            slot: allocation.heir_of.unwrap_or(allocation.launch),
            framework: allocation.framework.clone(),
            work: work.clone(),
            outcome: None,
            preemptible: allocation.preemptible,
            has_time_limit: allocation.time_limit.is_some(),
            in_gang_job: job.is_some(),
            may_overlap: allocation.preemptible || is_marked(REQUEUE_MARK),
            attempt: (job.unwrap_or(&work).to_owned(), number.to_owned()),
        };
        let is_neighbour = |it: &Run| it.attempt == run.attempt && it.agent == run.agent;
        let is_crowded = is_marked(SPREAD_MARK) && self.runs.values().any(is_neighbour);
        self.expect(!is_crowded, 1, || format!("{work} shares {agent} with its spread gang"));
        let is_rival = |it: &Run| it.attempt.0 == run.attempt.0 && it.attempt != run.attempt;
        let mut running = self.running.iter().map(|launch| (launch, &self.runs[launch]));
        // The one that starts now may be the older, which was on its way.
        let rival = running.find(|(_, it)| is_rival(it) && !self.may_be_abandoned(it));
        if let Some((&rival, _)) = rival.filter(|_| run.framework.is_batch()) {
            self.expect(self.may_be_abandoned(&run), 12, || {
                format!("{work} starts as launch {} while launch {rival} runs", allocation.launch)
            });
        }
        if let Some(earlier) = self.by_work.insert(work.clone(), allocation.launch) {
            // A job's index is queued again if it is lost, or after it has made way.
            let before = &self.runs[&earlier];
            let is_lost = self.may_be_abandoned(before)
                || self.may_be_abandoned(&run)
                || (before.has_time_limit && self.given_up.contains(&before.agent));
            let made_way = before.outcome.is_some()
                && (self.preempted.contains(&earlier)
                    || before.in_gang_job
                    || self.is_requeued(before));
            self.expect(allocation.framework.is_batch() && (is_lost || made_way), 4, || {
                format!("{work} ran as launch {earlier}, and again as {}", allocation.launch)
            });
        }
        if let Some(denial) =
            self.denied.get(&work).filter(|_| !self.given_up.contains(agent)).cloned()
        {
            self.expect(false, 4, || format!("{work} started after it was told: {denial}"));
        }
        let shares_slot = self.running.iter().any(|launch| self.runs[launch].slot == run.slot);
        self.expect(!shares_slot, 3, || format!("{work} starts in a slot that is in use"));
        self.runs.insert(allocation.launch, run);
        self.running.insert(allocation.launch);
    }

    pub fn on_end(&mut self, now: Time, launch: LaunchId, outcome: &Outcome) {
        self.resources.on_end(launch);
        self.running.remove(&launch);
        self.last_end = now;
        let Some(run) = self.runs.get_mut(&launch) else { return };
        run.outcome = Some(outcome.clone());
        if matches!(outcome, Outcome::Unknown(_)) || self.timed_out.contains(&launch) {
            self.cut_short.insert(run.work.clone());
        }
    }

    pub fn on_kill_request(&mut self, work: &str) {
        self.kill_requests.insert(work.to_owned());
    }

    pub fn on_teardown(&mut self, framework: &FrameworkId) {
        self.torn_down.insert(framework.clone());
    }

    pub fn on_kill(&mut self, launch: LaunchId, order: &KillOrder) {
        let Some(run) = self.runs.get(&launch).filter(|run| run.outcome.is_none()) else { return };
        let deserved = match order.reason {
            Reason::KillRequested if run.framework.is_batch() => {
                run.in_gang_job || self.may_be_abandoned(run)
            }
            Reason::Requeued => self.is_requeued(run),
            Reason::KillRequested => self.kill_requests.contains(&run.work),
            Reason::FrameworkRemoved => self.torn_down.contains(&run.framework),
            Reason::AgentLost => self.may_be_abandoned(run),
            Reason::GangFailed => run.in_gang_job || !run.framework.is_batch(),
            Reason::Reclaimed => run.preemptible,
            Reason::TimeLimit => run.has_time_limit,
            _ => false,
        };
        let work = run.work.clone();
        self.expect(deserved, 6, || format!("{work}, launch {launch}, was {}", order.message));
    }

    pub fn on_event(&mut self, framework: &FrameworkId, event: &Event) {
        let Event::Updates(updates) = event else { return };
        for Update { task, version, .. } in updates {
            let last = self.versions.insert((framework.clone(), task.clone()), *version);
            self.expect(last <= Some(*version), 5, || {
                format!("the updates of task {task} of {framework} are out of order")
            });
        }
    }

    pub fn on_refusal(&mut self, work: &str, message: &str) {
        self.expect(!self.by_work.contains_key(work), 4, || {
            format!("{work} ran, and was told: {message}")
        });
        self.denied.insert(work.to_owned(), message.to_owned());
    }

    /// The first final update that a framework gets for one try.
    pub fn on_final(&mut self, work: &str, update: &Update) {
        let run = self.by_work.get(work).and_then(|launch| self.runs.get(launch));
        let is_true = match run.map(|run| (&run.agent, &run.outcome)) {
            None => {
                self.denied.insert(work.to_owned(), update.message.clone());
                update.exit_code.is_none()
            }
            Some((agent, _)) if update.state == TaskState::Lost => {
                self.given_up.contains(agent) && update.reason != Some(Reason::NeverStarted)
            }
            Some((_, None)) => false,
            Some((_, Some(Outcome::Exited(code)))) => update.exit_code == Some(*code),
            Some((_, Some(Outcome::Signaled(signal)))) => update.signal == Some(*signal),
            Some((_, Some(_))) => update.exit_code.is_none(),
        };
        let truth = run.map(|run| run.outcome.clone());
        self.expect(is_true, 5, || format!("{work} ended as {truth:?}, and was told: {update:?}"));
    }

    fn has_ended(&self, launch: LaunchId) -> bool {
        self.runs.get(&launch).is_some_and(|run| run.outcome.is_some())
    }

    pub fn was_cut_short(&self, work: &str) -> bool {
        self.cut_short.contains(work)
    }

    pub fn has_run(&self, work: &str) -> bool {
        self.by_work.contains_key(work)
    }
}
