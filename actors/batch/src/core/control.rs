//! Holding, releasing, requeueing and updating a job.

use bus_schema::limits::MAX_ID_BYTES;
use bus_schema::v1::{
    ChangeJob, Code, JobId, JobSpec, MAX_REASON_BYTES, Problem, Standing, UpdateJob,
};
use bus_schema::{Indexes, UserName};

use super::archive::Rights;
use super::change::{Requested, SpecUpdate};
use super::job::Job;
use super::session::Pending;
use super::spec::{Shape, check_options};
use super::submit::never_fits;
use super::{Answer, Call, CallReply, Caller, Change, Core, Submission};

/// Each is a record in the job's log.
const MAX_CHANGES: u32 = 10_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Control {
    Hold,
    Release,
    Requeue,
}

pub fn requested(
    by: &UserName,
    reason: Option<String>,
    token: Option<String>,
) -> Result<Requested, Problem> {
    for (what, text, most) in
        [("reason", &reason, MAX_REASON_BYTES), ("token", &token, MAX_ID_BYTES)]
    {
        if text.as_ref().is_some_and(|text| text.len() > most) {
            return Err(Problem::new(Code::TooLarge, format!("a {what} has at most {most} bytes")));
        }
    }
    Ok(Requested { by: by.clone(), reason: reason.filter(|it| !it.is_empty()), token })
}

fn refuse<T>(message: String) -> Result<T, Problem> {
    Err(Problem::new(Code::BadRequest, message))
}

impl<C> Core<C> {
    /// `None` if the request has been carried out before.
    fn job_to_change(
        &self,
        asker: &Rights,
        id: JobId,
        request: &Requested,
        verb: &str,
    ) -> Result<Option<&Job>, Problem> {
        let job = self.own_job(asker, id, verb)?;
        if request.token.as_ref().is_some_and(|token| job.chronicle.has_token(token)) {
            Ok(None)
        } else if job.ended_at.is_some() {
            refuse(format!("job {id} has ended: `tender retry {id}` runs what failed again"))
        } else if job.is_cancelled() {
            refuse(format!("job {id} is being cancelled"))
        } else if job.changes >= MAX_CHANGES {
            refuse(format!("job {id} has been changed {MAX_CHANGES} times, which is the most"))
        } else {
            Ok(Some(job))
        }
    }

    pub(super) fn control(
        &mut self,
        asker: &Rights,
        control: Control,
        ChangeJob { id, reason, token, indexes, .. }: ChangeJob,
    ) -> Result<Answer, Problem> {
        let request = requested(&asker.user, reason, token)?;
        let verb = match control {
            Control::Hold => "hold",
            Control::Release => "release",
            Control::Requeue => "requeue",
        };
        if let Some(job) = self.job_to_change(asker, id, &request, verb)?
            && let Some(change) = change_for(job, asker, control, indexes)?
        {
            if control == Control::Release {
                self.require_no_orphans(id)?;
            }
            self.record_request(id, change, request);
            self.kill_doomed(id);
        }
        self.row_answer(id)
    }

    /// New resources must fit the cluster, and a user's new time limit their role.
    pub(super) fn on_update(&mut self, from: Caller<C>, update: Box<UpdateJob>) {
        let checked =
            self.session.check_room_for_call().and(self.updated(&self.rights(&from), &update));
        let (job, spec) = match checked {
            Ok(Some(both)) => both,
            Ok(None) => return self.answer(from, self.row_answer(update.id)),
            Err(problem) => return self.answer(from, Err(problem)),
        };
        let shape = Shape::of(&job.submission.user, &spec);
        let mut want = shape.want(job.want.clone(), shape.gang.unwrap_or(1));
        want.urgent = false;
        want.time_limit_secs = update.time_limit_secs.filter(|_| !self.rights(&from).is_admin);
        if want.time_limit_secs.is_none() && spec.resources == job.submission.spec.resources {
            return self.on_update_checked(from, &update, Ok(CallReply::Done));
        }
        self.call(Call::Fit(Box::new(want)), Pending::Update(from, update));
    }

    pub(super) fn on_update_checked(
        &mut self,
        from: Caller<C>,
        update: &UpdateJob,
        fit: Result<CallReply, Problem>,
    ) {
        let asker = self.rights(&from);
        let outcome = fit.and_then(|fit| match fit {
            CallReply::Fits(standing) => self.update(&asker, update, Some(&standing)),
            _ => self.update(&asker, update, None),
        });
        self.answer(from, outcome);
    }

    fn update(
        &mut self,
        asker: &Rights,
        update: &UpdateJob,
        standing: Option<&Standing>,
    ) -> Result<Answer, Problem> {
        // The job may have changed while the cluster was asked.
        let Some((job, spec)) = self.updated(asker, update)? else {
            return self.row_answer(update.id);
        };
        let (owner, old) = (&job.submission.user, &job.submission.spec);
        let resources = (spec.resources != old.resources).then(|| spec.resources.clone());
        if let Some(standing) = standing.filter(|it| it.never_fits && resources.is_some()) {
            return Err(never_fits(standing));
        }
        let shape = Shape::of(owner, &spec);
        let change = SpecUpdate {
            name: update.name.clone(),
            priority: update.priority,
            time_limit_secs: update.time_limit_secs,
            may_exceed_role: asker.is_admin,
            resources,
            want: (shape != Shape::of(owner, old))
                .then(|| self.queue.wants.id_after_update(job, &shape)),
        };
        let request = requested(&asker.user, None, update.token.clone())?;
        self.record_request(update.id, Change::Updated(Box::new(change)), request);
        self.extend_time_limits([update.id]);
        self.row_answer(update.id)
    }

    /// The job, with the spec that it would have. `None` if the update has been carried out before.
    fn updated(
        &self,
        asker: &Rights,
        update: &UpdateJob,
    ) -> Result<Option<(&Job, JobSpec)>, Problem> {
        let id = update.id;
        let request = requested(&asker.user, None, update.token.clone())?;
        let Some(job) = self.job_to_change(asker, id, &request, "update")? else { return Ok(None) };
        let mut empty = UpdateJob::new(id);
        empty.token = request.token;
        if *update == empty {
            return refuse("the update names nothing to change".into());
        }
        let mut spec = job.submission.spec.clone();
        spec.name = update.name.clone().or(spec.name);
        spec.priority = update.priority.unwrap_or(spec.priority);
        spec.time_limit_secs = update.time_limit_secs.or(spec.time_limit_secs);
        spec.resources.cpus = update.cpus.unwrap_or(spec.resources.cpus);
        spec.resources.mem_mib = update.mem_mib.unwrap_or(spec.resources.mem_mib);
        spec.resources.gpus = update.gpus.unwrap_or(spec.resources.gpus);
        if spec.resources != job.submission.spec.resources && !job.live.is_empty() {
            return refuse(format!(
                "job {id} is running, so its resources cannot change: hold and requeue it first"
            ));
        }
        check_options(&spec)?;
        Ok(Some((job, spec)))
    }
}

fn change_for(
    job: &Job,
    asker: &Rights,
    control: Control,
    indexes: Option<Indexes>,
) -> Result<Option<Change>, Problem> {
    let (id, Submission { user: owner, spec, .. }) = (job.id, &job.submission);
    let is_named = |index: &u32| indexes.as_ref().is_none_or(|it| it.contains(*index));
    match (control, &job.held_by) {
        _ if indexes.is_some() && (control != Control::Requeue || spec.array.is_none()) => {
            refuse("only a requeue of an array can be for some of its indexes".into())
        }
        (Control::Hold, None) => Ok(Some(Change::Held {})),
        // An administrator's hold takes the place of the owner's.
        (Control::Hold, Some(holder)) => {
            Ok((holder == owner && asker.user != *owner).then_some(Change::Held {}))
        }
        (Control::Release, None) => Ok(None),
        (Control::Release, Some(holder)) if holder != owner && !asker.is_admin => {
            let message =
                format!("{holder} held job {id}, so only an administrator may release it");
            Err(Problem::new(Code::NotPermitted, message))
        }
        (Control::Release, Some(_)) => Ok(Some(Change::HoldEnded {})),
        (Control::Requeue, _) if spec.no_requeue => {
            refuse(format!("job {id} was submitted never to be queued again"))
        }
        (Control::Requeue, _) if !job.live.keys().any(is_named) => {
            refuse(format!("job {id} is queued already, and has no task that runs"))
        }
        (Control::Requeue, _) => {
            let indexes = indexes.or_else(|| job.all_but_waiting_ahead());
            Ok(indexes
                .as_ref()
                .is_none_or(|it| !it.is_empty())
                .then_some(Change::Requeued { indexes }))
        }
    }
}
