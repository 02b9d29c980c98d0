//! Why a job waits, or why it failed.

use bus_schema::{Seconds, UserName, WantId};
use std::collections::BTreeSet;

use bus_schema::limits::{MAX_QUANTITY, MAX_WANTS};
use bus_schema::v1::{
    Cause, Demand, Explain, Explanation, Finding, JobExplanation, JobId, Problem, Reason, Standing,
    TimeRange,
};

use super::archive::Rights;
use super::job::Job;
use super::session::Pending;
use super::task::{failed_to_start, never_began};
use super::wants::GANGS_OF_A_SHAPE;
use super::{Answer, Call, CallReply, Caller, Core};

/// The agents on which a job fails to start that are named one by one.
const AGENTS_NAMED: usize = 5;

impl<C> Core<C> {
    pub(super) fn on_why(&mut self, from: Caller<C>, id: JobId) {
        let job = match self.job(id) {
            Ok(job) => Some(job).filter(|job| job.launchable() > 0),
            Err(missing) => return self.ask_archive(from, id, None, missing),
        };
        // What stands in the way of the first of several like gangs stands in the way of all.
        let want = job.map(|job| self.queue.wants.first_alike(&job.want).clone());
        let Some(want) = want.filter(|want| self.is_declared(want)) else {
            return self.on_explained(from, id, Ok(CallReply::Done));
        };
        if let Err(problem) = self.session.check_room_for_call() {
            return self.answer(from, Err(problem));
        }
        let mut explain = Explain::new();
        explain.wants = vec![want];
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
        let explanation = self.job(id).map(|job| self.explain(job, &self.rights(&from), cluster));
        self.answer(from, explanation.map(|it| Answer::Why(Box::new(it))));
    }

    /// A demand that is still to be sent is taken to hold the want.
    fn is_declared(&self, want: &WantId) -> bool {
        let holds = |demand: &Demand| demand.wants.iter().any(|it| it.id == *want);
        self.queue.wants.changed || self.session.declared.as_ref().is_none_or(holds)
    }

    fn explain(&self, job: &Job, asker: &Rights, cluster: Explanation) -> JobExplanation {
        let mut explanation = JobExplanation::new(self.row(job));
        let is_open = job.is_open_to(asker);
        if is_open {
            explanation.failures = job.failures.list();
        }
        if job.queued() > 0 && job.live.is_empty() {
            explanation.waited_secs = Some(self.now.since(job.waiting_since));
        }
        if job.launchable() > 0 {
            explanation.causes = cluster.causes;
            let ahead = self.jobs_ahead(job);
            explanation.causes.extend(self.behind_others(job, &ahead));
            explanation.standing = cluster.wants.into_iter().next();
            explanation.start =
                explanation.standing.as_ref().and_then(|it| self.start_behind(it, &ahead));
            let was_refused = job.setback.as_deref().is_some_and(never_began);
            // These only follow from what is told below.
            let is_echo = |finding: &Finding| match finding.code {
                Cause::OfferWindow | Cause::Filtered => was_refused,
                Cause::Avoided => true,
                // Of a gang behind its like, these are about the first.
                Cause::NextInLine | Cause::Reclaiming => job.is_gang() && !ahead.is_empty(),
                _ => false,
            };
            if let Some(standing) = &mut explanation.standing {
                standing.causes.retain(|it| !is_echo(it));
                standing.chief.take_if(|it| is_echo(it));
            }
        } else if job.queued() > 0 && (job.is_deferred || job.held_by.is_some()) {
            explanation.causes.extend(job.held_by.as_ref().map(|holder| {
                let why = match job.backed_up {
                    Some(_) => "it was restored from a backup, and may have run since".into(),
                    None => format!("{holder} has held it"),
                };
                let message = format!("{why}: `tender release {}` lets it start", job.id);
                Finding::new(Cause::JobHeld, message)
            }));
            explanation.causes.extend(self.explain_deferral(job));
        } else if job.queued() > 0 {
            let message = format!("its array allows {} at once", job.live.len());
            explanation.causes.push(Finding::new(Cause::ArrayLimit, message));
        }
        explanation.causes.extend(setback(job, is_open));
        explanation.causes.extend(start_failures(job, is_open));
        explanation.causes.extend(job.explain_silence(self.now));
        explanation.causes.extend(pulling(job, &asker.user));
        explanation.causes.extend(job.explain_activity(self.now));
        if job.queued() > 0 {
            let chief = Standing::chief_with(explanation.standing.as_ref(), &explanation.causes);
            explanation.chief = chief.cloned();
        }
        explanation
    }

    /// The user's jobs of the same shape that go first.
    fn jobs_ahead(&self, job: &Job) -> BTreeSet<JobId> {
        let want = job.want.clone();
        let mut ahead = self.queue.wants.earlier_gangs(&want);
        let group = self.queue.wants.get(&want).into_iter();
        ahead.extend(group.flat_map(|group| group.ready.range(..job.id)).map(|(&id, _)| id));
        ahead
    }

    fn start_behind(&self, first: &Standing, ahead: &BTreeSet<JobId>) -> Option<TimeRange> {
        let (start, round) = first.start.zip(first.round)?;
        let jobs = ahead.iter().filter_map(|id| self.queue.get(id));
        let turns: u64 = jobs.map(|job| if job.is_gang() { 1 } else { job.queued() }).sum();
        let rounds = turns as f64 / first.round_size.max(1) as f64;
        let later = |start: Seconds, round: Seconds, rounds: f64| {
            let millis = start.as_millis() as f64 + round.as_millis() as f64 * rounds;
            Seconds::from_millis((millis as u64).min(MAX_QUANTITY))
        };
        // At best, all of a round start together.
        let earliest = later(start.earliest_secs, round.earliest_secs, rounds.floor());
        Some(TimeRange::new(earliest, later(start.latest_secs, round.latest_secs, rounds)))
    }

    fn behind_others(&self, job: &Job, ahead: &BTreeSet<JobId>) -> Option<Finding> {
        let (want, user) = (&job.want, &job.submission.user);
        if let Some(rejected) = self.session.rejected.iter().find(|it| it.want == want.as_str()) {
            let message = format!("its request was refused, so cancel it: {}", rejected.message);
            return Some(Finding::new(rejected.code.as_str().into(), message));
        }
        let message = match (ahead.first(), ahead.len().saturating_sub(1)) {
            _ if !self.is_declared(want) && (!job.is_gang() || ahead.len() < GANGS_OF_A_SHAPE) => {
                format!(
                    "the queue asks for at most {MAX_WANTS} shapes at once, so it takes turns with others"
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

/// Messages may name paths, which only the owner and administrators are told.
fn setback(job: &Job, is_open: bool) -> Option<Finding> {
    let ended = job.setback.as_deref().filter(|ended| !failed_to_start(ended))?;
    let reason = ended.reason.as_ref().map_or(ended.state.as_str(), |reason| reason.as_str());
    let place = ended.agent.as_ref().map(|agent| format!(", on {agent}")).unwrap_or_default();
    let detail = if is_open { format!(": {}", ended.message) } else { String::new() };
    let (cause, what) = match () {
        () if never_began(ended) => (Cause::LaunchRefused, "its last try never began".into()),
        () if job.is_gang() => {
            let what = format!(
                "member {} was interrupted, so the gang is queued again at no cost",
                ended.index
            );
            (Cause::Interrupted, what)
        }
        () if job.submission.spec.array.is_some() => {
            let what =
                format!("index {} was interrupted and is queued again at no cost", ended.index);
            (Cause::Interrupted, what)
        }
        () => (Cause::Interrupted, "it was interrupted and is queued again at no cost".into()),
    };
    Some(Finding::new(cause, format!("{what}{detail} ({reason}{place})")))
}

fn start_failures(job: &Job, is_open: bool) -> Vec<Finding> {
    let failing = job.avoidance.failing.iter().filter(|_| job.has_trouble());
    let mut lines = Vec::new();
    for (agent, failure) in failing.clone().take(AGENTS_NAMED) {
        let times =
            if failure.count > 1 { format!(" {} times", failure.count) } else { String::new() };
        let has_stalled = failure.reason == Reason::Stalled;
        let what = if has_stalled { "stalled" } else { "failed to start" };
        let fate = match (failure.is_avoided, job.ended_at) {
            (false, _) => "",
            (true, _) if has_stalled => ", so it prefers other agents",
            (true, None) => ", so it goes to other agents at no cost",
            (true, Some(_)) => ", so it went to other agents at no cost",
        };
        let detail = if is_open { format!(": {}", failure.message) } else { String::new() };
        lines.push(format!("it {what} on {agent}{times}{fate}{detail} ({})", failure.reason));
    }
    if let more @ 1.. = failing.count() - lines.len() {
        lines.push(format!("it failed to start on {more} more agents"));
    }
    lines.into_iter().map(|line| Finding::new(Cause::FailedToStart, line)).collect()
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
