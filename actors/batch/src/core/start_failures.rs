//! Deciding whether a task that failed to start is tried elsewhere, and telling of such agents.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::v1::{Code, JobId, Problem, Reason, Trouble, Update};
use bus_schema::{AgentName, Seconds};

use super::session::Pending;
use super::spec::Shape;
use super::task::TaskKey;
use super::{Call, CallReply, Change, Core};

/// How long listings tell of the trouble of a job that has ended.
pub const SHOWN_FOR: Seconds = Seconds::new(3600);
const MAX_TROUBLES: usize = 100;
/// What those take of a demand.
pub const TROUBLES_BYTES: usize = MAX_TROUBLES * 400;

/// For each job, the ends that wait to hear whether another agent would fit it. They are not yet
/// acknowledged, so any that are forgotten come again.
pub type Undecided = BTreeMap<JobId, BTreeMap<TaskKey, Update>>;

impl<C> Core<C> {
    /// Whether the verdict on this end has to wait for that.
    pub(super) fn needs_another_agent(&self, key: TaskKey, update: &Update) -> bool {
        let Some((job, agent)) = self.queue.get(&key.job).zip(update.agent.as_ref()) else {
            return false;
        };
        update.is_final
            && update.reason.as_ref().is_some_and(|reason| reason.is_failure_to_start())
            && !job.avoidance.avoids(agent)
            && job.may_move(key, agent)
    }

    pub(super) fn seek_other_agents(&mut self, ends: Undecided) {
        for (job, mut ends) in ends {
            match self.undecided.get_mut(&job) {
                Some(waiting) => waiting.append(&mut ends),
                None => self.ask_for_other_agents(job, ends),
            }
        }
    }

    fn ask_for_other_agents(&mut self, id: JobId, ends: BTreeMap<TaskKey, Update>) {
        let Some(job) = self.queue.get(&id) else { return };
        let mut without: BTreeSet<_> = job.avoidance.avoided().cloned().collect();
        for agent in ends.values().filter_map(|end| end.agent.as_ref()) {
            if without.len() < bus_schema::limits::MAX_AVOIDED_AGENTS {
                without.insert(agent.clone());
            }
        }
        let shape = Shape::of(&job.submission.user, &job.submission.spec);
        let mut want = shape.want(job.want.clone(), shape.gang.unwrap_or(1));
        want.avoid = without.iter().cloned().collect();
        self.undecided.insert(id, ends);
        self.call(Call::Fit(Box::new(want)), Pending::OtherAgents(id, without));
    }

    pub(super) fn on_other_agents(
        &mut self,
        job: JobId,
        without: &BTreeSet<AgentName>,
        fit: Result<CallReply, Problem>,
    ) {
        let ends = self.undecided.remove(&job).unwrap_or_default();
        let is_there_another = match fit {
            Ok(CallReply::Fits(standing)) => !standing.never_fits,
            Ok(_) => true,
            Err(Problem { code: Code::Unavailable | Code::TooFast, .. }) => return,
            Err(_) => false,
        };
        let mut later = Vec::new();
        for (key, end) in ends {
            if end.agent.as_ref().is_some_and(|agent| without.contains(agent)) {
                self.session.acks.insert(end.task.clone(), end.version);
                self.note_update(key, end, is_there_another);
            } else {
                later.push(end);
            }
        }
        self.on_updates(later);
    }

    pub(super) fn review_troubled_jobs(&mut self) {
        for id in self.queue.troubled.clone() {
            let job = self.queue.get(&id);
            let ends_at = job.and_then(|job| match job.ended_at {
                Some(ended) => Some(ended + SHOWN_FOR),
                None => job.avoidance.ends_at(!job.live.is_empty()),
            });
            match job {
                Some(_) if ends_at.is_none_or(|at| at > self.now) => {}
                Some(job) if job.ended_at.is_none() => self.record(id, Change::AvoidanceEnded {}),
                _ => self.queue.wants.changed |= self.queue.troubled.remove(&id),
            }
        }
    }

    /// Of each agent, the newest job's. Every user sees these, so they name no path.
    pub(super) fn troubles(&self) -> Vec<Trouble> {
        let jobs = self.queue.troubled.iter().rev().filter_map(|id| self.queue.get(id));
        let mut troubles = BTreeMap::new();
        for job in jobs.filter(|job| job.avoidance.starts_elsewhere()).take(MAX_TROUBLES) {
            // A stall may well be the job's own doing.
            let failing = job.avoidance.failing.iter().filter(|it| it.1.reason != Reason::Stalled);
            for (agent, failure) in failing.take(MAX_TROUBLES - troubles.len()) {
                troubles.entry(agent).or_insert_with(|| {
                    let (id, user, reason) = (job.id, &job.submission.user, &failure.reason);
                    let message = format!(
                        "tasks of job {id}, of {user}, failed to start here ({reason}) but started \
                         on other agents: see `tender why {id}`"
                    );
                    Trouble::new(agent.clone(), reason.clone(), message)
                });
            }
        }
        troubles.into_values().collect()
    }
}
