//! One job, as the sum of its changes.

use std::collections::BTreeMap;

use bus_schema::internal::Time;
use bus_schema::v1::{
    Attempt, JobId, JobReason, JobRow, JobState, Reason, TaskCounts, TaskState, Usage, Verdict,
};
use bus_schema::{AgentName, Indexes, RoleName, Seconds, WantId};

use super::avoidance::Avoidance;
use super::change::{Change, Entry, Submission};
use super::failures::Failures;
use super::spec::json_bytes;
use super::task::{TaskKey, Tries, failed_to_start, never_began};
use super::usage::add_attempt;

/// How often one index may be lost before it fails, since it may be what brings its machines down.
pub const MAX_REQUEUES: u32 = 100;
const CANCELLED_EXIT_CODE: u8 = 130;
const INCOMPLETE_EXIT_CODE: u8 = 125;
/// About what an attempt takes in the log, besides its message and stderr.
const ATTEMPT_BYTES: usize = 300;

/// A launch that has not ended, as far as is known.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Live {
    pub tries: Tries,
    pub started: bool,
    /// It counts against the job's own want, and not the one that the job was submitted to.
    is_apart: bool,
    /// Its index was cancelled by itself.
    pub cancelled: bool,
    /// The first release stored this only with the start.
    pub agent: Option<AgentName>,
    pub launched_at: Time,
    /// The job's, or its role's once an update has told that.
    pub time_limit: Option<Seconds>,
    /// Its agent is silent. This is not stored.
    pub is_unreachable: bool,
    /// How far its agent is with its image. It is not stored.
    pub pulling: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Job {
    pub id: JobId,
    pub submission: Submission,
    /// What the first agent to look found its image's tag to name.
    pub image_digest: Option<String>,
    pub spec_bytes: usize,
    pub log_bytes: usize,
    /// How many starts and ends its log holds.
    pub attempts_logged: u64,
    pub live: BTreeMap<u32, Live>,
    pub failures: Failures,
    pub avoidance: Avoidance,
    /// A gang's move ends its other members, so its tries count it as an interruption.
    gang_moves: u32,
    /// Why a task was last queued again at no cost, until there is news of the next launch.
    pub setback: Option<Box<Attempt>>,
    /// Once it has avoided an agent it has a want of its own, so that other jobs still get that agent.
    is_apart: bool,
    live_apart: u64,
    pub waiting_since: Time,
    /// When it could first have started. It keeps that age if it is queued again.
    pub queued_at: Time,
    pub ended_at: Option<Time>,
    /// It waits for the jobs that it is to run after.
    pub is_held: bool,
    pub submitted_at: Time,
    started_at: Option<Time>,
    total: u64,
    /// The lowest `taken` of these have been launched, and the rest never.
    untried: Indexes,
    untried_count: u64,
    taken: u64,
    again: BTreeMap<u32, Tries>,
    finished: u64,
    failed: u64,
    cancelled: bool,
    failed_dependency: Option<(JobId, JobState)>,
    /// What the first task that finished with a loss of input or output lost.
    incomplete: Option<String>,
    usage: Usage,
    /// The member whose end best explains why the gang is ending.
    culprit: Option<Attempt>,
}

impl Job {
    pub fn new(id: JobId, at: Time, submission: Submission) -> Self {
        let spec = &submission.spec;
        let indexes = match &spec.array {
            Some(array) => array.indexes().clone(),
            None => Indexes::range(0, spec.gang.unwrap_or(1).saturating_sub(1)),
        };
        let spec_bytes = json_bytes(spec);
        let is_array = spec.gang.is_none() && super::spec::has_several_tasks(spec);
        Self {
            id,
            is_held: !spec.after.is_empty(),
            submission,
            image_digest: None,
            spec_bytes,
            log_bytes: spec_bytes,
            attempts_logged: 0,
            live: BTreeMap::new(),
            failures: Failures::default(),
            avoidance: Avoidance::new(is_array),
            gang_moves: 0,
            setback: None,
            is_apart: false,
            live_apart: 0,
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
            failed_dependency: None,
            incomplete: None,
            usage: Usage::new(),
            culprit: None,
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
        if self.is_held { 0 } else { self.queued().min(room) }
    }

    /// The want under which its next tasks are launched.
    pub fn want(&self) -> WantId {
        if !self.is_apart {
            return self.submission.want.clone();
        }
        format!("job-{}-apart", self.id)
            .parse()
            .unwrap_or_else(|_| unreachable!("it is a short id"))
    }

    /// Its part of that want's `count`. A gang's count is its size, however many members are left.
    pub fn wanted(&self) -> u64 {
        match self.ended_at {
            Some(_) => 0,
            None if self.is_gang() && !self.is_held => self.total,
            None if self.is_apart => self.live_apart + self.launchable(),
            None => self.live.len() as u64 + self.launchable(),
        }
    }

    /// If it has left the want that it was submitted to: how many of its tasks still count there.
    pub fn left_behind(&self) -> Option<u64> {
        self.is_apart.then(|| self.live.len() as u64 - self.live_apart)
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
        let again = self.again.iter().map(|(&index, &tries)| (index, tries));
        again.chain(fresh).take(self.launchable() as usize)
    }

    pub fn live_tasks(&self) -> impl Iterator<Item = (TaskKey, &Live)> {
        let key = |index, live: &Live| TaskKey { job: self.id, index, launch: live.tries.launch() };
        self.live.iter().map(move |(&index, live)| (key(index, live), live))
    }

    /// The live tasks that ought to be ended.
    pub fn doomed_tasks(&self) -> impl Iterator<Item = TaskKey> {
        let all = self.cancelled || self.culprit.is_some();
        self.live_tasks().filter(move |(_, live)| all || live.cancelled).map(|(key, _)| key)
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
        let interrupted = with_gang || ended.state == TaskState::Lost;
        let cancelled =
            self.cancelled || self.live.get(&ended.index).is_some_and(|it| it.cancelled);
        match ended.state {
            TaskState::Finished => Verdict::Finished,
            _ if cancelled => Verdict::Cancelled,
            TaskState::Preempted => Verdict::Requeue,
            _ if with_gang && has_other_cause => Verdict::WithGang,
            _ if interrupted && tries.interrupted + tries.never_began < MAX_REQUEUES => {
                Verdict::Requeue
            }
            _ if moves => Verdict::Requeue,
            // Members crash when they lose a peer.
            _ if self.culprit.as_ref().is_some_and(is_interruption) => Verdict::WithGang,
            _ if tries.retries < self.submission.spec.retries => Verdict::Retry,
            _ => Verdict::Failed,
        }
    }

    pub fn apply(&mut self, entry: &Entry) {
        match &entry.change {
            Change::Submitted(_) => {}
            Change::Launched { indexes, agents } => {
                let mut agents = agents.iter().cycle().cloned();
                indexes.iter().for_each(|index| self.launch(entry.at_ms, index, agents.next()));
            }
            Change::Attempt(attempt) => self.note(entry.at_ms, attempt),
            Change::AvoidanceEnded {} => self.avoidance.end(),
            Change::Cancelled {} => self.cancelled = true,
            Change::IndexesCancelled { indexes } => self.cancel_indexes(indexes),
            Change::ImagePinned { digest } => self.image_digest = Some(digest.clone()),
            Change::Released {} => {
                self.is_held = false;
                self.waiting_since = entry.at_ms;
                self.queued_at = entry.at_ms;
            }
            Change::DependencyFailed { job, state } => {
                self.cancelled = true;
                self.failed_dependency = Some((*job, state.clone()));
            }
        }
        if self.ended_at.is_none() && self.live.is_empty() && self.queued() == 0 {
            self.ended_at = Some(entry.at_ms);
            self.again.clear();
            self.avoidance.close();
            self.setback = None;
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
        let tries = self.again.remove(&index).unwrap_or_else(|| {
            self.taken += 1;
            self.untried_count = self.untried_count.saturating_sub(1);
            Tries::default()
        });
        self.live_apart += u64::from(self.is_apart);
        let (is_apart, time_limit) = (self.is_apart, self.submission.spec.time_limit_secs);
        let live = Live { tries, is_apart, agent, launched_at, time_limit, ..Live::default() };
        self.live.insert(index, live);
    }

    fn note(&mut self, at: Time, attempt: &Attempt) {
        self.attempts_logged += 1;
        self.log_bytes += ATTEMPT_BYTES + attempt.message.len() + attempt.stderr_tail.len();
        add_attempt(&mut self.usage, attempt, self.submission.spec.resources.gpus);
        let Some(live) = self.live.get_mut(&attempt.index) else { return };
        let (tries, is_apart) = (live.tries, live.is_apart);
        live.agent = attempt.agent.clone().or(live.agent.take());
        live.time_limit = attempt.time_limit_secs.or(live.time_limit);
        if !std::mem::replace(&mut live.started, true) {
            self.avoidance.note_start(attempt);
            // A gang's members may start after the one that brings them down has ended.
            self.setback.take_if(|_| self.culprit.is_none());
        }
        self.avoidance.note_failure(at, attempt);
        let is_requeued = attempt.verdict == Some(Verdict::Requeue);
        let is_moved = is_requeued && failed_to_start(attempt);
        self.is_apart |= is_moved && !self.is_gang();
        if !never_began(attempt) && !is_moved {
            self.started_at.get_or_insert(at);
            self.waiting_since = at;
        }
        let Some(verdict) = &attempt.verdict else { return };
        self.live.remove(&attempt.index);
        self.live_apart -= u64::from(is_apart);
        match verdict {
            Verdict::Finished => {
                self.finished += 1;
                if attempt.reason.is_some() && self.incomplete.is_none() {
                    self.incomplete = Some(format!("index {}: {}", attempt.index, attempt.message));
                }
            }
            Verdict::Cancelled => {}
            _ if self.is_gang() => {
                self.failed += 1;
                if self.culprit.as_ref().is_none_or(|known| blame(attempt) > blame(known)) {
                    self.culprit = Some(attempt.clone());
                }
            }
            Verdict::Retry | Verdict::Requeue => {
                self.again.insert(attempt.index, tries.after(attempt));
            }
            _ => {
                self.failed += 1;
                self.failures.record(attempt);
            }
        }
        if is_requeued {
            self.setback = Some(Box::new(self.culprit.as_ref().unwrap_or(attempt).clone()));
        }
        if self.live.is_empty() {
            self.settle_gang(tries);
        }
    }

    fn settle_gang(&mut self, tries: Tries) {
        let Some(culprit) = self.culprit.take() else { return };
        self.setback.take_if(|_| culprit.verdict != Some(Verdict::Requeue));
        if culprit.verdict == Some(Verdict::Failed) {
            return self.failures.record(&culprit);
        }
        self.gang_moves +=
            u32::from(culprit.verdict == Some(Verdict::Requeue) && failed_to_start(&culprit));
        // Other members may have begun, so the next round is a new attempt whatever ended this one.
        let tries = match culprit.verdict {
            Some(Verdict::Retry) => Tries { retries: tries.retries + 1, ..tries },
            _ if self.started_at.is_none() => tries.after(&culprit),
            _ => tries.after_interruption(&culprit),
        };
        self.again = self.untried.iter().map(|index| (index, tries)).collect();
        self.finished = 0;
        self.failed = 0;
    }

    /// Whatever runs after it may well read the output that it has lost.
    pub fn state_for_dependants(&self) -> JobState {
        match self.outcome() {
            (_, Some(INCOMPLETE_EXIT_CODE)) => JobState::Failed,
            (state, _) => state,
        }
    }

    fn outcome(&self) -> (JobState, Option<u8>) {
        match (self.ended_at, self.failures.exit_code()) {
            (None, _) if self.live.is_empty() || self.started_at.is_none() => {
                (JobState::Queued, None)
            }
            (None, _) => (JobState::Running, None),
            _ if self.cancelled => (JobState::Cancelled, Some(CANCELLED_EXIT_CODE)),
            (_, Some(code)) => (JobState::Failed, Some(code)),
            _ if self.finished < self.total => (JobState::Cancelled, Some(CANCELLED_EXIT_CODE)),
            _ if self.incomplete.is_some() => (JobState::Finished, Some(INCOMPLETE_EXIT_CODE)),
            (_, None) => (JobState::Finished, Some(0)),
        }
    }

    pub fn row(&self) -> JobRow {
        let (state, exit_code) = self.outcome();
        let spec = &self.submission.spec;
        let mut row = JobRow::new(self.id, state, self.submission.user.clone(), self.role());
        row.name = spec.name.clone().unwrap_or_default();
        row.resources = spec.resources.clone();
        row.gang = self.is_gang();
        row.tasks = self.counts();
        row.submitted_at_ms = self.submitted_at.0;
        row.started_at_ms = self.started_at.map(|at| at.0);
        row.ended_at_ms = self.ended_at.map(|at| at.0);
        row.exit_code = exit_code;
        row.priority = spec.priority;
        row.usage = self.usage;
        if let Some((job, state)) = &self.failed_dependency {
            let fate = if *state == JobState::Cancelled { "was cancelled" } else { state.as_str() };
            row.reason = Some(JobReason::DependencyFailed);
            row.message = format!("it was to run after job {job}, which {fate}");
        } else if let Some(message) = &self.incomplete {
            row.reason = Some(JobReason::Incomplete);
            row.message = message.clone();
        }
        row
    }

    fn counts(&self) -> TaskCounts {
        let mut counts = TaskCounts::new();
        counts.total = self.total;
        counts.queued = self.queued();
        counts.running = self.live.len() as u64;
        counts.finished = self.finished;
        counts.failed = self.failed;
        counts.cancelled =
            self.total.saturating_sub(counts.queued + counts.running + self.finished + self.failed);
        counts
    }
}

/// Members crash when a peer is preempted, and never start when a peer has crashed. Among equals the
/// first to end is blamed.
fn blame(ended: &Attempt) -> u8 {
    match ended.verdict {
        Some(Verdict::WithGang) => 0,
        _ if never_began(ended) || ended.reason == Some(Reason::GangFailed) => 1,
        Some(Verdict::Requeue) => 3,
        _ => 2,
    }
}

/// Whether a member was ended through no fault of its job, which makes that the fate of its gang.
fn is_interruption(ended: &Attempt) -> bool {
    let is_only_a_result = never_began(ended) || ended.reason == Some(Reason::GangFailed);
    ended.verdict == Some(Verdict::Requeue) && !is_only_a_result
}
