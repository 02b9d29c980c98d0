//! One job, as the sum of its changes.

mod ahead;
mod changes;
mod chronicle;
mod environment;
mod report;

use std::collections::BTreeMap;

use bus_schema::internal::Time;
use bus_schema::v1::{
    Attempt, JobId, JobReason, JobSpec, JobState, Reason, TaskState, Usage, Verdict,
};
use bus_schema::{AgentName, Indexes, RoleName, Seconds, UserName, WantId};

use self::ahead::Ahead;
use self::chronicle::Chronicle;
use self::environment::Environment;
use super::avoidance::Avoidance;
use super::change::Submission;
use super::failures::Failures;
use super::spec::json_bytes;
use super::stalls::{Activity, STALL_RETRIES};
use super::task::{TaskKey, Tries, failed_to_start, never_began};
use super::{dependencies, usage};

/// How often one index may be lost before it fails, since it may be what brings its machines down.
pub const MAX_REQUEUES: u32 = 100;
/// About what an attempt takes in the log, besides its message and stderr.
const ATTEMPT_BYTES: usize = 300;
/// A limit counts from a little before the run time does.
const WARNING_SLACK_MS: u64 = 1000;

/// A launch that has not ended, as far as is known.
#[derive(Debug, Clone, PartialEq)]
pub struct Live {
    pub tries: Tries,
    pub started: bool,
    /// When it was heard to be running.
    pub started_at: Option<Time>,
    /// The want that it counts against.
    want: WantId,
    /// Its index was cancelled by itself.
    pub cancelled: bool,
    /// Someone has asked that it be ended and queued again.
    pub requeued: bool,
    queued_at: Time,
    /// The first release stored this only with the start.
    pub agent: Option<AgentName>,
    /// Where the queue sent it. No agent's report changes this.
    pub placed_on: Option<AgentName>,
    /// Known once it runs.
    launch: Option<String>,
    pub launched_at: Time,
    /// The job's, or its role's once an update has told that.
    pub time_limit: Option<Seconds>,
    /// What that is to be raised to.
    pub extend_to: Option<Seconds>,
    /// There has been news of it, so if it was given ahead it has a slot, or may have. This is not stored.
    pub is_heard_of: bool,
    /// Its agent is silent. Nor is this.
    pub is_unreachable: bool,
    /// How far its agent is with its image. It is not stored.
    pub pulling: Option<String>,
    /// Nor are these two.
    pub activity: Option<Box<Activity>>,
    /// The most that was told. An agent counts anew when it restarts, and one that is lost says nothing.
    pub gpu_idle: Option<Seconds>,
    pub gpu_share: Option<bus_schema::Milli>,
    /// It is being ended for a stall, and this is how its end is told.
    pub stalled: Option<Box<(Reason, String)>>,
}

impl Live {
    /// Its agent may have taken a longer limit that it has not reported yet.
    pub fn longest_limit(&self) -> Option<Seconds> {
        self.time_limit.and(self.time_limit.max(self.extend_to))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Job {
    pub id: JobId,
    /// Its spec has no `env`, which is in `env`.
    pub submission: Submission,
    pub env: Environment,
    /// What the first agent to look found its image's tag to name.
    pub image_digest: Option<String>,
    pub spec_bytes: usize,
    pub log_bytes: usize,
    /// How many starts and ends its log holds.
    pub attempts_logged: u64,
    pub live: BTreeMap<u32, Live>,
    pub ahead: Ahead,
    pub failures: Failures,
    pub avoidance: Avoidance,
    /// A gang's move ends its other members, so its tries count it as an interruption.
    gang_moves: u32,
    /// Why a task was last queued again at no cost, until there is news of the next launch.
    pub setback: Option<Box<Attempt>>,
    /// Once it has avoided an agent it has a want of its own, so that other jobs still get that agent.
    pub is_apart: bool,
    /// The want under which its next tasks are launched.
    pub want: WantId,
    /// How many of its live tasks count against each want. One that it has left stays for a change at 0.
    live_by_want: BTreeMap<WantId, u64>,
    pub waiting_since: Time,
    /// When it could first have started. It keeps that age if it is queued again.
    pub queued_at: Time,
    pub ended_at: Option<Time>,
    /// It waits for the jobs that it is to run after, or for its time to begin.
    pub is_deferred: bool,
    /// For an `on_end` command: how its job ended.
    pub earlier_outcome: Option<(JobState, Option<u8>)>,
    pub held_by: Option<UserName>,
    /// The time of the backup that it has come back from, until it is released.
    pub backed_up: Option<Time>,
    pub skipped_launches: u32,
    /// An administrator gave it its time limit, to which each attempt is extended if its role cuts it.
    may_exceed_role: bool,
    /// How many were asked for.
    pub changes: u32,
    pub chronicle: Chronicle,
    pub submitted_at: Time,
    started_at: Option<Time>,
    total: u64,
    /// The lowest `taken` of these have been launched, and the rest never.
    untried: Indexes,
    untried_count: u64,
    taken: u64,
    /// The indexes that wait for another attempt, and since when.
    again: BTreeMap<u32, (Tries, Time)>,
    finished: u64,
    pub failed: u64,
    cancelled: bool,
    /// Why, unless its owner simply asked.
    cancellation: Option<(JobReason, String)>,
    /// What the first task that finished with a loss of input or output lost.
    incomplete: Option<String>,
    usage: Usage,
    /// The member whose end best explains why the gang is ending.
    pub culprit: Option<Box<Attempt>>,
    /// When a member of this attempt of the gang last ended.
    pub member_ended_at: Option<Time>,
}

impl Job {
    /// `neighbour` is the job that its user submitted before.
    pub fn new(id: JobId, at: Time, mut submission: Submission, neighbour: Option<&Self>) -> Self {
        let spec_bytes = json_bytes(&submission.spec);
        let env = std::mem::take(&mut submission.spec.env);
        let spec = &submission.spec;
        let indexes = match &spec.array {
            Some(array) => array.indexes().clone(),
            None => Indexes::range(0, spec.gang.unwrap_or(1).saturating_sub(1)),
        };
        let is_array = spec.gang.is_none() && super::spec::has_several_tasks(spec);
        Self {
            id,
            is_deferred: dependencies::of(spec).next().is_some() || spec.begin_at_ms.is_some(),
            earlier_outcome: None,
            held_by: spec.held.then(|| submission.user.clone()),
            backed_up: None,
            skipped_launches: 0,
            may_exceed_role: false,
            changes: 0,
            chronicle: Chronicle::default(),
            want: submission.want.clone(),
            submission,
            env: Environment::beside(neighbour.map(|it| &it.env), env),
            image_digest: None,
            spec_bytes,
            log_bytes: spec_bytes,
            attempts_logged: 0,
            live: BTreeMap::new(),
            ahead: Ahead::default(),
            failures: Failures::default(),
            avoidance: Avoidance::new(is_array),
            gang_moves: 0,
            setback: None,
            is_apart: false,
            live_by_want: BTreeMap::new(),
            waiting_since: at,
            queued_at: at,
            ended_at: None,
            submitted_at: at,
            started_at: None,
            total: indexes.len(),
            untried_count: indexes.len(),
            untried: indexes,
            taken: 0,
            again: BTreeMap::new(),
            finished: 0,
            failed: 0,
            cancelled: false,
            cancellation: None,
            incomplete: None,
            usage: Usage::new(),
            culprit: None,
            member_ended_at: None,
        }
    }

    pub fn is_gang(&self) -> bool {
        self.submission.spec.gang.is_some()
    }

    pub fn role(&self) -> RoleName {
        self.submission.spec.role.clone().unwrap_or_else(|| (&self.submission.user).into())
    }

    pub fn queued(&self) -> u64 {
        if self.cancelled { 0 } else { self.untried_count + self.again.len() as u64 }
    }

    /// How many tasks may be launched now.
    pub fn launchable(&self) -> u64 {
        let at_once = self.submission.spec.array.as_ref().and_then(|array| array.at_once());
        let room = at_once.map_or(u64::MAX, u64::from).saturating_sub(self.live.len() as u64);
        if self.is_deferred || self.held_by.is_some() { 0 } else { self.queued().min(room) }
    }

    /// Its part of its want's `count`. A gang's count is its size, however many members are left.
    pub fn wanted(&self) -> u64 {
        let live = self.live_by_want.get(&self.want).copied().unwrap_or(0);
        match self.ended_at {
            Some(_) => 0,
            None if !self.is_gang() => live + self.launchable(),
            None if (live > 0 && self.may_run_again()) || self.launchable() > 0 => self.total,
            None => 0,
        }
    }

    /// While a gang's want stands, machines are kept for it if it loses a member.
    fn may_run_again(&self) -> bool {
        let JobSpec { no_requeue, retries, .. } = self.submission.spec;
        let is_spent = no_requeue && retries == 0 && self.started_at.is_some();
        !self.cancelled && !is_spent
    }

    /// Its parts of the wants that it has left, where its earlier tasks still count.
    pub fn left_behind(&self) -> impl Iterator<Item = (&WantId, u64)> {
        let others = self.live_by_want.iter().filter(|(want, _)| **want != self.want);
        others
            .map(|(want, &live)| (want, if self.is_gang() && live > 0 { self.total } else { live }))
    }

    fn move_to(&mut self, want: WantId) {
        self.live_by_want.entry(std::mem::replace(&mut self.want, want)).or_default();
    }

    /// Whether there is an agent that it avoids, or that listings should tell of.
    pub fn has_trouble(&self) -> bool {
        let matters = self.ended_at.is_none() || self.avoidance.starts_elsewhere();
        matters && !self.avoidance.failing.is_empty()
    }

    /// Whether a live task that failed to start on this agent may go to another at no cost.
    pub fn may_move(&self, key: TaskKey, agent: &AgentName) -> bool {
        let live = self.live.get(&key.index).filter(|live| live.tries.launch() == key.launch);
        live.is_some_and(|Live { tries, cancelled, .. }| {
            let moves = if self.is_gang() { self.gang_moves } else { tries.moved };
            !self.cancelled && !cancelled && self.avoidance.may_blame(agent, moves)
        })
    }

    /// The indexes to launch, those that have been tried first.
    pub fn next_indexes(&self) -> impl Iterator<Item = (u32, Tries)> + '_ {
        let fresh = self.untried.skipping(self.taken).map(|index| (index, Tries::default()));
        let again = self.again.iter().map(|(&index, &(tries, _))| (index, tries));
        let numbered = |(index, tries)| (index, Tries { skipped: self.skipped_launches, ..tries });
        again.chain(fresh).map(numbered).take(self.launchable() as usize)
    }

    pub fn live_tasks(&self) -> impl Iterator<Item = (TaskKey, &Live)> {
        let key = |index, live: &Live| TaskKey { job: self.id, index, launch: live.tries.launch() };
        self.live.iter().map(move |(&index, live)| (key(index, live), live))
    }

    /// Its first member, which alone runs the command, has finished.
    pub fn has_run_its_once(&self) -> bool {
        self.submission.spec.once && self.finished > 0 && !self.live.contains_key(&0)
    }

    /// The live tasks that ought to be ended.
    pub fn doomed_tasks(&self) -> impl Iterator<Item = TaskKey> {
        let all = self.cancelled || self.culprit.is_some() || self.has_run_its_once();
        let is_doomed =
            move |live: &Live| all || live.cancelled || live.requeued || live.stalled.is_some();
        self.live_tasks().filter(move |(_, live)| is_doomed(live)).map(|(key, _)| key)
    }

    /// The indexes that were never launched, less these.
    pub fn untried_without(&self, indexes: &Indexes) -> Indexes {
        self.untried.skipping(self.taken).filter(|&index| !indexes.contains(index)).collect()
    }

    /// Whether any of these is queued, or live and not yet cancelled.
    pub fn has_work_at(&self, indexes: &Indexes) -> bool {
        let live = self.live.iter().filter(|(_, live)| !live.cancelled).map(|(index, _)| index);
        let tried = live.chain(self.again.keys()).copied();
        tried.chain(self.untried.skipping(self.taken)).any(|index| indexes.contains(index))
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled
    }

    /// What the end of a live task means. `moves` is whether it failed to start and goes to another agent.
    pub fn judge(&self, ended: &Attempt, tries: Tries, moves: bool) -> Verdict {
        let with_gang = ended.reason == Some(Reason::GangFailed)
            || (self.culprit.is_some() && ended.state == TaskState::Killed);
        let has_other_cause = self.live.len() > 1
            || self.culprit.as_ref().is_some_and(|it| it.verdict != Some(Verdict::WithGang));
        // Members crash when they cannot reach a peer, though its machine may yet come back.
        let has_silent_peer =
            || self.live.iter().any(|(&at, it)| at != ended.index && it.is_unreachable);
        let has_lost_part = self.is_gang() && (ended.gpu_fault || has_silent_peer());
        let interrupted = with_gang || has_lost_part || ended.state == TaskState::Lost;
        let live = self.live.get(&ended.index);
        let cancelled = self.cancelled || live.is_some_and(|it| it.cancelled);
        let may_repeat = !self.submission.spec.no_requeue || never_began(ended);
        match ended.state {
            // A task that asks for this itself may well exit before it is killed.
            _ if live.is_some_and(|it| it.requeued) && !cancelled => Verdict::Requeue,
            TaskState::Finished => Verdict::Finished,
            _ if self.has_run_its_once() => Verdict::Finished,
            _ if cancelled => Verdict::Cancelled,
            TaskState::Preempted if may_repeat => Verdict::Requeue,
            _ if with_gang && has_other_cause => Verdict::WithGang,
            _ if interrupted
                && may_repeat
                && tries.interrupted + tries.never_began < MAX_REQUEUES =>
            {
                Verdict::Requeue
            }
            _ if moves => Verdict::Requeue,
            // Members crash when they lose a peer.
            _ if self.culprit.as_deref().is_some_and(is_interruption) => Verdict::WithGang,
            _ if tries.resumes < self.submission.spec.resumes && self.ran_out_of_time(ended) => {
                Verdict::Resume
            }
            _ if tries.retries < self.submission.spec.retries => Verdict::Retry,
            _ if ended.reason == Some(Reason::Stalled)
                && may_repeat
                && tries.retries < STALL_RETRIES =>
            {
                Verdict::Retry
            }
            _ => Verdict::Failed,
        }
    }

    /// A program that has had its warning may save and leave before the limit.
    fn ran_out_of_time(&self, ended: &Attempt) -> bool {
        let warning = self.submission.spec.warning.as_ref().zip(ended.time_limit_secs);
        let was_warned = warning.zip(ended.run_secs).is_some_and(|((warning, limit), ran)| {
            ran.as_millis() + warning.before_secs.as_millis() + WARNING_SLACK_MS
                >= limit.as_millis()
        });
        match ended.reason {
            Some(Reason::TimeLimit) => true,
            Some(Reason::ExitCode | Reason::Signal) => was_warned,
            _ => false,
        }
    }

    fn cancel_indexes(&mut self, indexes: &Indexes) {
        self.log_bytes += json_bytes(indexes);
        self.untried = self.untried_without(indexes);
        self.taken = 0;
        self.untried_count = self.untried.len();
        self.again.retain(|&index, _| !indexes.contains(index));
        for (&index, live) in &mut self.live {
            live.cancelled |= indexes.contains(index);
        }
    }

    fn launch(&mut self, launched_at: Time, index: u32, agent: Option<AgentName>) {
        let (tries, queued_at) = self.again.remove(&index).unwrap_or_else(|| {
            self.taken += 1;
            self.untried_count = self.untried_count.saturating_sub(1);
            (Tries::default(), self.submitted_at)
        });
        *self.live_by_want.entry(self.want.clone()).or_default() += 1;
        let time_limit = self.submission.spec.time_limit_secs;
        let live = Live {
            tries: Tries { skipped: self.skipped_launches, ..tries },
            started: false,
            started_at: None,
            want: self.want.clone(),
            cancelled: false,
            requeued: false,
            queued_at,
            placed_on: agent.clone(),
            agent,
            launch: None,
            launched_at,
            time_limit,
            extend_to: time_limit.filter(|_| self.may_exceed_role),
            is_heard_of: false,
            is_unreachable: false,
            pulling: None,
            activity: None,
            gpu_idle: None,
            gpu_share: None,
            stalled: None,
        };
        self.live.insert(index, live);
    }

    fn take_back(&mut self, index: u32) {
        let Some(Live { mut tries, want, queued_at, cancelled, .. }) = self.live.remove(&index)
        else {
            return;
        };
        self.live_by_want.entry(want).and_modify(|live| *live = live.saturating_sub(1));
        tries.never_began += 1;
        self.again.extend((!cancelled).then_some((index, (tries, queued_at))));
        self.ahead.waiting.remove(&index);
        self.ahead.note_return();
    }

    fn note(&mut self, at: Time, attempt: &Attempt) {
        self.ahead.waiting.remove(&attempt.index);
        attempt.run_secs.into_iter().for_each(|ran| self.ahead.note_run(ran));
        self.attempts_logged += 1;
        self.log_bytes += ATTEMPT_BYTES + attempt.message.len() + attempt.stderr_tail.len();
        usage::add(&mut self.usage, &usage::of_attempt(attempt, &self.submission.spec.resources));
        let Some(live) = self.live.get_mut(&attempt.index) else { return };
        let (tries, want) = (live.tries, live.want.clone());
        live.agent = attempt.agent.clone().or(live.agent.take());
        live.launch.clone_from(&attempt.launch);
        live.time_limit = attempt.time_limit_secs.or(live.time_limit);
        live.started_at = live.started_at.or(attempt.verdict.is_none().then_some(at));
        self.chronicle.note_attempt(at, attempt, live);
        if !std::mem::replace(&mut live.started, true) {
            self.avoidance.note_start(attempt);
            // A gang's members may start after the one that brings them down has ended.
            self.setback.take_if(|_| self.culprit.is_none());
        }
        self.avoidance.note_failure(at, attempt);
        let is_requeued = attempt.verdict == Some(Verdict::Requeue);
        let is_moved = is_requeued && failed_to_start(attempt);
        let leaves_agent = is_moved || attempt.reason == Some(Reason::Stalled);
        if leaves_agent && !self.is_gang() && !std::mem::replace(&mut self.is_apart, true) {
            self.move_to(super::wants::id_of(self.id, "-apart"));
        }
        if !never_began(attempt) && !is_moved {
            self.started_at.get_or_insert(at);
            self.waiting_since = at;
        }
        let Some(verdict) = &attempt.verdict else { return };
        self.live.remove(&attempt.index);
        self.member_ended_at = (!self.live.is_empty()).then_some(at);
        self.live_by_want.entry(want).and_modify(|live| *live = live.saturating_sub(1));
        match verdict {
            Verdict::Finished => {
                self.finished += 1;
                let has_loss = attempt.state == TaskState::Finished && attempt.reason.is_some();
                if has_loss && self.incomplete.is_none() {
                    self.incomplete = Some(format!("index {}: {}", attempt.index, attempt.message));
                }
            }
            Verdict::Cancelled => {}
            _ if self.is_gang() => {
                self.failed += 1;
                if self.culprit.as_ref().is_none_or(|known| blame(attempt) > blame(known)) {
                    self.culprit = Some(Box::new(attempt.clone()));
                }
            }
            Verdict::Retry | Verdict::Resume | Verdict::Requeue => {
                self.again.insert(attempt.index, (tries.after(attempt), at));
            }
            _ => {
                self.failed += 1;
                self.failures.record(attempt);
            }
        }
        if is_requeued {
            self.setback = Some(Box::new(self.culprit.as_deref().unwrap_or(attempt).clone()));
        }
        if self.live.is_empty() {
            self.settle_gang(at, tries);
        }
    }

    fn settle_gang(&mut self, at: Time, tries: Tries) {
        let Some(culprit) = self.culprit.take() else { return };
        self.setback.take_if(|_| culprit.verdict != Some(Verdict::Requeue));
        // The member that is to blame may never have begun, while another has.
        let is_spent = self.submission.spec.no_requeue && self.started_at.is_some();
        if culprit.verdict == Some(Verdict::Failed)
            || (is_spent && culprit.verdict == Some(Verdict::Requeue))
        {
            return self.failures.record(&culprit);
        }
        self.gang_moves +=
            u32::from(culprit.verdict == Some(Verdict::Requeue) && failed_to_start(&culprit));
        // Other members may have begun, so the next round is a new attempt whatever ended this one.
        let tries = match culprit.verdict {
            Some(Verdict::Retry | Verdict::Resume) => tries.after(&culprit),
            _ if self.started_at.is_none() => tries.after(&culprit),
            _ => tries.after_interruption(&culprit),
        };
        self.again = self.untried.iter().map(|index| (index, (tries, at))).collect();
        self.finished = 0;
        self.failed = 0;
    }
}

/// Members crash when a peer is preempted, and never start when a peer has crashed. Among equals the
/// first to end is blamed.
fn blame(ended: &Attempt) -> u8 {
    match ended.verdict {
        Some(Verdict::WithGang) => 0,
        _ if never_began(ended) || ended.reason == Some(Reason::GangFailed) => 1,
        Some(Verdict::Requeue) => 3,
        _ if ended.reason == Some(Reason::Stalled) => 3,
        _ => 2,
    }
}

/// Whether a member was ended through no fault of its job, which makes that the fate of its gang.
fn is_interruption(ended: &Attempt) -> bool {
    let is_only_a_result = never_began(ended) || ended.reason == Some(Reason::GangFailed);
    ended.verdict == Some(Verdict::Requeue) && !is_only_a_result
}
