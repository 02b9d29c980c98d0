//! Taking in a job.

use bus_schema::v1::{Code, Problem, Standing, Submit, Submitted};

use super::job::Job;
use super::session::Pending;
use super::spec::{Shape, admit, remarks};
use super::{Answer, Call, CallReply, Caller, Change, Core, Submission};

const MAX_REMARKS: usize = 32;

impl<C> Core<C> {
    pub(super) fn on_submit(&mut self, mut from: Caller<C>, mut submit: Box<Submit>) {
        from.warnings.extend(remarks(&submit.job).into_iter().take(MAX_REMARKS));
        submit.job.role.get_or_insert_with(|| self.users.default_role(&from.user));
        if let Some(outcome) = self.settled(&from, &submit) {
            return self.answer(from, outcome);
        }
        let admitted = admit(&from.user, &mut submit).and(self.session.check_room_for_call());
        if let Err(problem) = admitted {
            return self.answer(from, Err(problem));
        }
        let shape = Shape::of(&from.user, &submit.job);
        let id = self.queue.wants.id_for(self.queue.next_id(), &shape);
        let want = shape.want(id, shape.gang.unwrap_or(1));
        self.call(Call::Fit(Box::new(want)), Pending::Fit(from, submit));
    }

    /// The answer to a submit that is a repeat, or that the queue cannot take as it stands.
    fn settled(&self, from: &Caller<C>, submit: &Submit) -> Option<Result<Answer, Problem>> {
        let earlier = self.queue.with_token(&from.user, submit.token.as_ref());
        let is_theirs = |job: &&Job| job.submission.user_since == self.users.since(&from.user);
        match earlier.filter(is_theirs).map(|job| job.id) {
            Some(id) => Some(Ok(Answer::Submitted(Submitted::new(id)))),
            None => (self.users.require_present(&from.user))
                .and_then(|()| {
                    let mut role = submit.job.role.iter();
                    role.try_for_each(|role| self.users_for(from).require_role(&from.user, role))
                })
                .and_then(|()| self.queue.check_room_for(&from.user))
                .and_then(|()| {
                    self.queue.totals.check_room_for(&from.user, submit.job.role.as_ref())
                })
                .and_then(|()| self.check_dependencies(&submit.job))
                .err()
                .map(Err),
        }
    }

    pub(super) fn on_fit(
        &mut self,
        from: Caller<C>,
        submit: Submit,
        fit: Result<CallReply, Problem>,
    ) {
        // A repeat may have overtaken it.
        let outcome = self.settled(&from, &submit).unwrap_or_else(|| match fit? {
            CallReply::Fits(standing) if standing.never_fits => Err(never_fits(&standing)),
            _ => Ok(self.enqueue(&from, submit)),
        });
        self.answer(from, outcome);
    }

    fn enqueue(&mut self, from: &Caller<C>, submit: Submit) -> Answer {
        let id = self.queue.next_id();
        let submission = Submission {
            want: self.queue.wants.id_for(id, &Shape::of(&from.user, &submit.job)),
            user: from.user.clone(),
            user_since: self.users.since(&from.user),
            token: submit.token,
            spec: submit.job,
            traceparent: from.traceparent.clone(),
            on_end_of: None,
        };
        self.record(id, Change::Submitted(Box::new(submission)));
        self.queue_on_end_commands();
        Answer::Submitted(Submitted::new(id))
    }
}

pub fn never_fits(standing: &Standing) -> Problem {
    let mut message = format!("this cluster can never fit {}", standing.summary);
    message.extend(standing.causes.iter().map(|cause| format!("\n  {}", cause.message)));
    Problem::new(Code::NeverFits, message)
}
