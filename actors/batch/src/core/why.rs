//! Why a job waits, or why it failed.

use bus_schema::UserName;
use bus_schema::limits::MAX_WANTS;
use bus_schema::v1::{Cause, Explain, Explanation, Finding, JobExplanation, JobId, Problem, Want};

use super::job::Job;
use super::session::Pending;
use super::{Answer, Call, CallReply, Caller, Core};

impl<C> Core<C> {
    pub(super) fn on_why(&mut self, from: Caller<C>, id: JobId) {
        let waits = |job: &&Job| job.launchable() > 0 && self.is_declared(job);
        let Some(job) = self.queue.jobs.get(&id).filter(waits) else {
            return self.on_explained(from, id, Ok(CallReply::Done));
        };
        if let Err(problem) = self.session.check_room_for_call() {
            return self.answer(from, Err(problem));
        }
        let mut explain = Explain::new();
        explain.wants = vec![job.submission.want.clone()];
        self.call(Call::Explain(explain), Pending::Why(from, id));
    }

    pub(super) fn on_explained(
        &mut self,
        from: Caller<C>,
        id: JobId,
        outcome: Result<CallReply, Problem>,
    ) {
        let cluster = match outcome {
            Ok(CallReply::Explained(explanation)) => explanation,
            Ok(_) => Explanation::new(),
            Err(problem) => {
                let mut explanation = Explanation::new();
                let message = format!("the cluster could not be asked: {problem}");
                explanation.causes.push(Finding::new(Cause::ShardSilent, message));
                explanation
            }
        };
        let explanation = self.job(id).map(|job| self.explain(job, &from.user, cluster));
        self.answer(from, explanation.map(|it| Answer::Why(Box::new(it))));
    }

    /// A demand that is still to be sent is taken to hold the want.
    fn is_declared(&self, job: &Job) -> bool {
        let holds = |wants: &Vec<Want>| wants.iter().any(|it| it.id == job.submission.want);
        self.queue.wants.changed || self.session.declared.as_ref().is_none_or(holds)
    }

    fn explain(&self, job: &Job, asker: &UserName, cluster: Explanation) -> JobExplanation {
        let mut explanation = JobExplanation::new(job.row());
        if self.is_open_to(job, asker) {
            explanation.failures = job.failures.list();
        }
        if job.queued() > 0 && job.live.is_empty() {
            explanation.waited_secs = Some(self.now.since(job.waiting_since));
        }
        if job.launchable() > 0 {
            explanation.causes = cluster.causes;
            explanation.causes.extend(self.behind_others(job));
            explanation.standing = cluster.wants.into_iter().next();
        } else if job.queued() > 0 && job.is_held {
            explanation.causes.push(self.explain_hold(job));
        } else if job.queued() > 0 {
            let message = format!("its array allows {} at once", job.live.len());
            explanation.causes.push(Finding::new(Cause::ArrayLimit, message));
        }
        explanation.causes.extend(out_of_reach(job));
        explanation.causes.extend(pulling(job, asker));
        explanation
    }

    fn behind_others(&self, job: &Job) -> Option<Finding> {
        let (want, user) = (&job.submission.want, &job.submission.user);
        if let Some(rejected) = self.session.rejected.iter().find(|it| it.want == want.as_str()) {
            let message = format!("its request was refused, so cancel it: {}", rejected.message);
            return Some(Finding::new(rejected.code.as_str().into(), message));
        }
        let mut ahead = self.queue.wants.get(want)?.ready.range(..job.id);
        let message = match (ahead.next(), ahead.count()) {
            _ if !self.is_declared(job) => {
                format!(
                    "the queue asks for at most {MAX_WANTS} shapes at once, and older ones go first"
                )
            }
            (None, _) => return None,
            (Some(first), 0) => {
                format!("job {first}, also of {user} and of this shape, goes first")
            }
            (Some(first), more) => {
                format!("{} jobs of {user} and of this shape go first, from job {first}", more + 1)
            }
        };
        Some(Finding::new(Cause::EarlierJobs, message))
    }
}

fn out_of_reach(job: &Job) -> Option<Finding> {
    let mut silent = job.live.values().filter_map(|live| live.unreachable.as_ref());
    let example = silent.next()?;
    let message = format!("{} of its tasks cannot be reached: {example}", silent.count() + 1);
    Some(Finding::new(Cause::Unreachable, message))
}

/// Only the job's owner is told the name of its image.
fn pulling(job: &Job, asker: &UserName) -> Option<Finding> {
    let mut waiting = job.live.values().filter_map(|live| live.pulling.as_deref());
    let example = waiting.next()?;
    let example = if job.submission.user == *asker { example } else { "its image is being pulled" };
    let message = match waiting.count() {
        0 => example.to_owned(),
        more => format!("{example} ({} tasks wait for it)", more + 1),
    };
    Some(Finding::new(Cause::PullingImage, message))
}
