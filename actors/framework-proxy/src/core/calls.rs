//! What each of a framework's calls does.

use bus_schema::limits::MAX_CALL_BYTES;
use bus_schema::v1::{
    Accepted, Code, Demanded, Empty, Explain, Problem, Reconcile, Roles, Subscribe, Subscribed,
    Verb,
};
use bus_schema::{FrameworkId, quote};

use super::demand::{self, RawDemand};
use super::offers::RawAccept;
use super::{Answer, Call, Proxy, session};

impl Proxy {
    /// The refusal of a call that is wrong whatever the framework's state.
    pub fn screen(verb: &Verb, body: &[u8]) -> Result<(), Problem> {
        if let Verb::Other(word) = verb {
            let message =
                format!("{} is not a verb: use one of {}", quote(word), Verb::KNOWN.join(", "));
            return Err(Problem::new(Code::UnknownVerb, message));
        }
        if body.len() > MAX_CALL_BYTES {
            let message = format!(
                "the call has {} bytes and may have {MAX_CALL_BYTES}: split it",
                body.len()
            );
            return Err(Problem::new(Code::TooLarge, message));
        }
        Ok(())
    }

    pub fn not_subscribed(id: &FrameworkId) -> Problem {
        session::not_subscribed(id)
    }

    pub(super) fn dispatch(&mut self, call: Call<'_>) -> Result<Answer, Problem> {
        let Call { verb, body, session, traceparent } = call;
        Self::screen(&verb, body)?;
        if verb == Verb::Subscribe {
            let request = self.out.read(body)?;
            return self.subscribe(request).map(Answer::Subscribed);
        }
        if verb == Verb::Teardown && (self.session.is_being_removed() || self.is_vacant()) {
            self.session.store_again();
            return Ok(Answer::Done(Empty::new()));
        }
        let was_silent = self.session.admit_call(&self.ctx, session)?;
        if was_silent {
            self.demand.reopen_window();
            self.demand.reconsider_all();
        }
        match verb {
            Verb::Demand => {
                let request = self.out.read(body)?;
                return self.declare(request).map(Answer::Demanded);
            }
            Verb::Accept => {
                let request = self.out.read(body)?;
                return self.accept(request, traceparent).map(Answer::Accepted);
            }
            Verb::Explain => {
                let request: Explain = self.out.read(body)?;
                return Ok(Answer::Explain(self.explain(&request.wants)));
            }
            Verb::Decline => self.out.read(body).map(|it| self.offer_handler().decline(it))?,
            Verb::Suppress => self.out.read(body).map(|it| self.set_suppressed(it, true))?,
            Verb::Revive => self.out.read(body).map(|it| self.revive(it))?,
            Verb::Kill => self.out.read(body).map(|it| self.task_follower().kill(it))?,
            Verb::Extend => self.out.read(body).and_then(|it| self.task_follower().extend(it))?,
            Verb::Ack => self.out.read(body).map(|it| self.task_follower().ack(it))?,
            Verb::Reconcile => self.out.read(body).and_then(|it| self.reconcile(it))?,
            Verb::Teardown => {
                let Empty { .. } = self.out.read(body)?;
                self.remove("its framework was torn down");
            }
            // A heartbeat has done its work by now.
            _ => self.out.read(body).map(|Empty { .. }| ())?,
        }
        Ok(Answer::Done(Empty::new()))
    }

    fn subscribe(&mut self, request: Subscribe) -> Result<Subscribed, Problem> {
        let roles = session::roles_of(&self.ctx, &request)?;
        self.begin_term();
        // Taking the name back does not spare the tasks that were to go with it.
        if let Some(order) = self.session.removal_order() {
            self.task_follower().store_kill_of_all(order);
            self.recovery.count_again(self.ctx.now, false);
        }
        let number = self.session.begin(self.ctx.now, &request, roles);
        self.out.open_stream(number, 0);
        self.tasks.repeat_updates(|entry| entry.is_final());
        Ok(Subscribed::new(number))
    }

    /// A new term makes the shards drop this framework's offers, demand and filters.
    pub(super) fn begin_term(&mut self) {
        self.offers.close_all();
        self.demand.clear();
        self.session.next_term(self.ctx.now);
    }

    fn revive(&mut self, request: Roles) {
        let subscribed = self.session.record().map(|record| &record.roles[..]);
        self.demand.revive(&request.roles, subscribed.unwrap_or_default());
        self.set_suppressed(request, false);
    }

    fn set_suppressed(&mut self, request: Roles, suppressed: bool) {
        self.session.set_suppressed(request.roles, suppressed, &mut self.out);
        self.demand.reconsider_all();
    }

    fn declare(&mut self, request: RawDemand) -> Result<Demanded, Problem> {
        let first_role = self.session.record().and_then(|record| record.roles.first().cloned());
        let default_role = first_role.unwrap_or_else(|| (&self.ctx.id.user).into());
        let (wants, reply) = self.demand.read(&self.ctx, &default_role, request, &mut self.out)?;
        if self.session.declare(wants) {
            self.apply_declared_wants();
            self.demand.clear_filters();
        }
        for want in self.session.record().iter().flat_map(|record| &record.wants).flatten() {
            let Some(plan) = self.demand.plan(&want.id) else { continue };
            let role = &plan.shape.role;
            if let Some(excess) = demand::over_max_time(&self.ctx.roles, role, want.time_limit_secs)
            {
                let message = format!("want {}: {excess}", quote(want.id.as_str()));
                self.out.warn(Code::TimeLimitCut, message);
            }
        }
        Ok(reply)
    }

    pub(super) fn apply_declared_wants(&mut self) {
        let Some(record) = self.session.record().filter(|it| it.wants.is_some()) else { return };
        self.demand.replace_wants(&self.ctx, record);
        self.offer_handler().give_back_unwanted();
    }

    fn accept(&mut self, request: RawAccept, trace: Option<String>) -> Result<Accepted, Problem> {
        let origin = self.tasks.next_origin(&self.ctx, &self.session);
        let Self { ctx, demand, offers, out, tasks, .. } = self;
        let mut handler = super::OfferHandler { ctx, demand, offers, out };
        let (reply, launched) = handler.accept(request, tasks, origin, trace)?;
        self.task_follower().add_all(launched);
        Ok(reply)
    }

    fn reconcile(&mut self, request: Reconcile) -> Result<(), Problem> {
        if !request.awaited.is_empty() && !self.ctx.id.is_batch() {
            let message = "only the batch framework may give `awaited`: use `tasks`";
            return Err(Problem::new(Code::NotPermitted, message));
        }
        self.recovery.check_room_for(request.tasks.len() + request.awaited.len())?;
        let unknown = self.task_follower().reconcile(request);
        self.recovery.look_for(&self.ctx, unknown, &mut self.demand.links, &mut self.out);
        Ok(())
    }
}
