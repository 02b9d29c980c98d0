//! Passing each request on, and watching jobs.

use bus_schema::internal::Time;
use bus_schema::v1::{Code, GetJob, JobId, JobStatus, MAX_JOB_WAIT_MS, Problem, Reply};
use bus_schema::{Seconds, UserName, quote};

use super::archive::Rights;
use super::job::Job;
use super::pace::WORTH_A_MESSAGE;
use super::{Answer, Caller, Core, Cursor, Effect, JobRequest, Submission, TaskKey};

/// How long the attempts of a job with a long queue gather before a follower is told.
const GATHERING: Seconds = Seconds::from_millis(50);

/// A caller who is answered when there is news, or at the deadline.
pub struct Waiter<C> {
    from: Caller<C>,
    watch: Watch,
    deadline: Time,
}

enum Watch {
    End(GetJob),
    Attempts(Cursor),
}

impl<C> Waiter<C> {
    /// News that can wait brings the deadline forward.
    fn is_due(&mut self, job: &Job, now: Time) -> bool {
        let news = match self.watch {
            Watch::Attempts(at) => job.attempts_logged.saturating_sub(at.attempts),
            Watch::End(_) => 0,
        };
        if news > 0 {
            let can_wait = job.has_long_queue() && news < WORTH_A_MESSAGE as u64;
            self.deadline = self.deadline.min(if can_wait { now + GATHERING } else { now });
        }
        job.ended_at.is_some() || self.deadline <= now
    }
}

impl<C> Core<C> {
    pub(super) fn on_request(&mut self, from: Caller<C>, request: JobRequest) {
        match request {
            JobRequest::Submit(submit) => self.on_submit(from, submit),
            JobRequest::Why(job) => self.on_why(from, job.id),
            JobRequest::List(list) => self.on_list(from, list),
            JobRequest::Usage(list) => {
                let page = self.queue.totals.page(&list, self.now, self.queue.active());
                self.answer(from, page.map(Answer::Usage));
            }
            JobRequest::Tasks(get) => {
                let tasks = self.job(get.id).map(|job| job.tasks(self.row(job), get.after));
                self.answer(from, tasks.map(|tasks| Answer::Tasks(Box::new(tasks))));
            }
            JobRequest::Output(read) => self.on_read_kept(from, read),
            JobRequest::Update(update) => self.on_update(from, update),
            JobRequest::Control(control, change) => {
                let outcome = self.control(&self.rights(&from), control, change);
                self.answer(from, outcome);
            }
            JobRequest::Cancel(cancel) => {
                let outcome = self.cancel(&from, cancel);
                self.answer(from, outcome);
            }
            JobRequest::Status(get) => {
                self.watch(from, get.id, Watch::End(get.clone()), get.wait_ms);
            }
            JobRequest::Follow(follow) => {
                let cursor = follow.cursor.map_or(Ok(Cursor::default()), |text| text.parse());
                match self.own_job(&self.rights(&from), follow.id, "look inside").and(cursor) {
                    Ok(at) => self.watch(from, follow.id, Watch::Attempts(at), follow.wait_ms),
                    Err(problem) => self.answer(from, Err(problem)),
                }
            }
        }
    }

    pub(super) fn answer(&mut self, to: Caller<C>, outcome: Result<Answer, Problem>) {
        let reply = outcome.map(|answer| Reply::new(answer, to.warnings));
        self.effects.push(Effect::Answer(to.reply, reply));
    }

    pub(super) fn job(&self, id: JobId) -> Result<&Job, Problem> {
        self.queue.get(&id).ok_or_else(|| {
            let message = if (JobId(1)..self.queue.next_id()).contains(&id) {
                self.removals.explain(id)
            } else {
                format!("there is no job {id}: `tender jobs` lists them")
            };
            Problem::new(Code::NotFound, message)
        })
    }

    pub(super) fn own_job(&self, asker: &Rights, id: JobId, verb: &str) -> Result<&Job, Problem> {
        let job = self.job(id)?;
        let (user, owner) = (&asker.user, &job.submission.user);
        if job.is_open_to(asker) {
            return Ok(job);
        }
        let owner = if owner == user { "an earlier user of that name" } else { owner.as_str() };
        let message =
            format!("{user} is not permitted to {verb} job {id}, which belongs to {owner}");
        Err(Problem::new(Code::NotPermitted, message))
    }

    /// Whom an agent may speak for, on behalf of this task. What agents report does not count.
    pub fn owner_of_task_on(&self, agent: &str, task: &str) -> Result<&UserName, Problem> {
        let owner = TaskKey::read(task).and_then(|key| {
            let job = self.queue.get(&key.job)?;
            let live = job.live.get(&key.index).filter(|it| it.tries.launch() == key.launch)?;
            let Submission { user, user_since, .. } = &job.submission;
            let is_there = live.placed_on.as_ref().is_some_and(|it| it.as_str() == agent);
            // Tender's own users are administrators by their names, which no header takes away.
            let is_person = !bus_schema::internal::Directory::default().is_admin(user);
            (is_there && is_person && *user_since == self.users.since(user)).then_some(user)
        });
        let message = || format!("no job has a task {} on agent {agent}", quote(task));
        owner.ok_or_else(|| Problem::new(Code::NotPermitted, message()))
    }

    fn watch(&mut self, from: Caller<C>, id: JobId, watch: Watch, wait_ms: u64) {
        let deadline = self.now + Seconds::from_millis(wait_ms.min(MAX_JOB_WAIT_MS));
        let mut waiter = Waiter { from, watch, deadline };
        if self.queue.get(&id).is_none_or(|job| waiter.is_due(job, self.now)) {
            return self.tell(id, waiter);
        }
        self.waiters.entry(id).or_default().push(waiter);
    }

    pub(super) fn wake_overdue_waiters(&mut self) {
        let overdue = |waiters: &[Waiter<C>]| waiters.iter().any(|it| it.deadline <= self.now);
        let jobs = self.waiters.iter().filter(|(_, waiters)| overdue(waiters));
        self.touched.extend(jobs.map(|(&job, _)| job));
    }

    pub(super) fn wake_waiters(&mut self, id: JobId) {
        let Some(mut waiting) = self.waiters.remove(&id) else { return };
        let job = self.queue.get(&id);
        let is_due = |waiter: &mut Waiter<C>| job.is_none_or(|job| waiter.is_due(job, self.now));
        let due: Vec<_> = waiting.extract_if(.., is_due).collect();
        if !waiting.is_empty() {
            self.waiters.insert(id, waiting);
        }
        due.into_iter().for_each(|waiter| self.tell(id, waiter));
    }

    fn tell(&mut self, id: JobId, Waiter { from, watch, .. }: Waiter<C>) {
        match (self.job(id), watch) {
            (Err(missing), Watch::End(get)) => self.ask_archive(from, id, Some(get), missing),
            (Err(problem), _) => self.answer(from, Err(problem)),
            (Ok(job), Watch::Attempts(cursor)) => {
                let (logged, job) = (job.attempts_logged, Box::new(self.row(job)));
                self.effects.push(Effect::AnswerFromLog { to: from, job, cursor, logged });
            }
            (Ok(job), Watch::End(get)) => {
                let status = match job.is_open_to(&self.rights(&from)) {
                    true => job.status(self.row(job), get.with_spec, get.with_history),
                    false => JobStatus::new(self.row(job)),
                };
                self.answer(from, Ok(Answer::Status(Box::new(status))));
            }
        }
    }
}
