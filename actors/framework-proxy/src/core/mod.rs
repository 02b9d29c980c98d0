//! One framework's proxy: `handle(now, input) -> effects`, with no clock or I/O.
//!
//! It has five parts, each in a folder that owns its fields. Each imports only those before it:
//! `session`, `demand`, `recovery`, `tasks` and `offers`. [`Proxy`] passes each call and message to
//! the parts that it concerns.

mod calls;
mod context;
mod demand;
mod inputs;
mod items;
mod offers;
mod recovery;
mod report;
mod session;
mod tasks;

use std::sync::Arc;

use bus_schema::internal::{Directory, Epoch, Post, RoleTable, Time, ToProxy};
use bus_schema::v1::{
    Accepted, Demanded, Empty, Envelope, Event, Problem, Reply, Subscribed, Verb,
};
use bus_schema::{FrameworkId, RoleName, Seconds};
use serde::Serialize;
use tender_accounting::RunTimes;

use self::context::{Context, Outbox};
use self::demand::Demand;
use self::offers::{OfferHandler, Offers};
use self::recovery::TaskRecovery;
pub use self::session::Record;
use self::session::Session;
use self::tasks::{TaskFollower, Tasks};
use crate::ExplainQuery;

const HOUSEKEEPING: Seconds = Seconds::from_millis(500);
/// Terms are in milliseconds, and no proxy counts so fast.
const VERSIONS_A_TERM: u64 = 1000;

/// A framework's call, as it came.
#[derive(Debug)]
pub struct Call<'a> {
    pub verb: Verb,
    pub body: &'a [u8],
    pub session: Option<&'a str>,
    pub traceparent: Option<String>,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Answer {
    Done(Empty),
    Subscribed(Subscribed),
    Demanded(Demanded),
    Accepted(Accepted),
    /// The shards must be asked before the caller can be answered.
    #[serde(skip)]
    Explain(ExplainQuery),
}

#[derive(Debug)]
pub enum Input {
    Message(ToProxy),
    /// The roles' settings, at the start and whenever they change.
    Roles(Arc<RoleTable>),
    /// As [`Input::Roles`].
    Users(Arc<Directory>),
    /// What the accounts know of how long its tasks run, at the start.
    RunTimes(RunTimes),
    /// Its count of launches may go ahead. See [`Proxy::needs_a_go`].
    Go,
    /// Due at [`Proxy::next_tick`].
    Tick {
        /// Whether it can hear the bus.
        connected: bool,
    },
}

#[derive(Debug)]
pub enum Effect {
    Post(Post),
    Event(Envelope),
    /// What a successor starts from; `None` once the framework is forgotten.
    Store(Option<Record>),
    /// Enters these in the accounts, and then posts those. An agent keeps a task's end until it has the ack.
    Account(Vec<tender_accounting::Record>, Vec<Post>),
    /// Agents have seen this epoch of the proxies' lease, and take no command of a lower one.
    StepDown(Epoch),
}

pub struct Proxy {
    ctx: Context,
    session: Session,
    demand: Demand,
    recovery: TaskRecovery,
    tasks: Tasks,
    offers: Offers,
    out: Outbox,
    next_housekeeping: Time,
}

impl Proxy {
    pub fn new(id: FrameworkId, shards: u16, now: Time) -> Self {
        let shards = usize::from(shards.max(1));
        Self {
            ctx: Context { id, now, epoch: Epoch(0), roles: Arc::default(), users: Arc::default() },
            session: Session::new(now),
            demand: Demand::new(shards),
            recovery: TaskRecovery::new(shards, now),
            tasks: Tasks::default(),
            offers: Offers::default(),
            out: Outbox::new(now),
            next_housekeeping: now,
        }
    }

    /// Takes over from a proxy that is gone.
    pub fn restore(id: FrameworkId, shards: u16, now: Time, record: Record) -> Self {
        let mut proxy = Self::new(id, shards, now);
        proxy.follow(record.session);
        proxy.session.restore(now, record);
        let term = proxy.session.term();
        // Far above anything that the last proxy can have counted to, and still exact in JSON. The gap
        // in `seq` tells the framework to reconcile.
        let first = term.saturating_mul(VERSIONS_A_TERM);
        proxy.out.open_stream(proxy.last_session(), first);
        proxy.tasks = Tasks::with_versions_above(first);
        proxy.recovery.take_over(term, now);
        proxy.apply_declared_wants();
        proxy.out.emit(now, Event::Heartbeat(Empty::new()));
        proxy
    }

    /// Shards and agents then ignore any proxy of an earlier lease that still runs.
    #[must_use]
    pub fn under_lease(mut self, epoch: Epoch) -> Self {
        self.ctx.epoch = epoch;
        self
    }

    /// For one of many that were restored together.
    #[must_use]
    pub fn in_line(mut self) -> Self {
        self.recovery.line_up();
        self
    }

    /// Holds from when one that is in line awaits [`Input::Go`], until it has asked all its agents.
    pub fn needs_a_go(&self) -> bool {
        self.recovery.needs_a_go(self.ctx.now)
    }

    /// Says that the name has had sessions up to this one, under a proxy that is gone.
    pub fn follow(&mut self, session: u64) {
        self.session.follow(session);
        if session > 0 {
            self.offers.doubt_unknown();
        }
    }

    /// For a simulator that jumps over a time in which nothing happens: nobody counts as silent for it.
    pub fn skip_to(&mut self, now: Time) {
        let span = now.since(self.ctx.now);
        self.ctx.now = self.ctx.now.max(now);
        self.excuse(span);
    }

    pub fn last_session(&self) -> u64 {
        self.session.last_number()
    }

    /// It has no framework, and can be dropped.
    pub fn is_vacant(&self) -> bool {
        self.session.record().is_none()
    }

    pub fn next_tick(&self) -> Time {
        if self.is_vacant() {
            return self.next_housekeeping;
        }
        let alarms = [self.offers.next_expiry(), self.demand.next_due(), self.recovery.next_due()];
        alarms.into_iter().flatten().fold(self.next_housekeeping, Time::min)
    }

    pub fn call(
        &mut self,
        now: Time,
        call: Call<'_>,
    ) -> (Result<Reply<Answer>, Problem>, Vec<Effect>) {
        self.advance_clock(now, true);
        let answer = self.dispatch(call);
        let warnings = std::mem::take(&mut self.out.warnings);
        (answer.map(|answer| Reply::new(answer, warnings)), self.flush())
    }

    pub fn handle(&mut self, now: Time, input: Input) -> Vec<Effect> {
        self.handle_all(now, [input])
    }

    /// What they lead to leaves in fewer messages than if each were handled alone.
    pub fn handle_all(
        &mut self,
        now: Time,
        inputs: impl IntoIterator<Item = Input>,
    ) -> Vec<Effect> {
        for input in inputs {
            self.advance_clock(now, !matches!(input, Input::Tick { connected: false }));
            self.take_in(input);
        }
        self.flush()
    }

    fn offer_handler(&mut self) -> OfferHandler<'_> {
        let Self { ctx, demand, offers, out, .. } = self;
        OfferHandler { ctx, demand, offers, out }
    }

    fn task_follower(&mut self) -> TaskFollower<'_> {
        let Self { ctx, session, demand, recovery, tasks, out, .. } = self;
        TaskFollower { ctx, session, demand, recovery, tasks, out }
    }

    /// Whether offers in this role are to be sought now.
    fn seeks_offers(&self, role: &RoleName) -> bool {
        self.session.is_willing(&self.ctx, role) && self.recovery.offers_resume_at().is_none()
    }

    fn flush(&mut self) -> Vec<Effect> {
        self.send_notes();
        self.tasks.send_commands(&self.ctx, &mut self.out);
        self.tasks.send_updates(self.ctx.now, &mut self.out);
        self.out.effects.extend(self.session.take_change().map(Effect::Store));
        std::mem::take(&mut self.out.effects)
    }

    /// Plans again for each want that may have changed, and tells the shards.
    fn send_notes(&mut self) {
        let (now, term) = (self.ctx.now, self.session.term());
        while let Some(want) = self.demand.next_stale() {
            let plan = self.demand.plan(&want);
            let is_sought = plan.is_some_and(|plan| self.seeks_offers(&plan.shape.role));
            if !is_sought || plan.is_some_and(|plan| plan.should_give_up_parts(now)) {
                self.offer_handler().give_up_parts(&want);
            }
            self.demand.plan_again(now, term, &want, self.tasks.count_for(&want), is_sought);
        }
        let Some(record) = self.session.record() else { return };
        let classic = record.roles.iter().filter(|_| record.wants.is_none());
        let framework = demand::Framework {
            term,
            preemptible: record.preemptible,
            classic: classic.filter(|role| self.seeks_offers(role)).cloned().collect(),
            offers_from: |shard| self.offers.held_from(shard),
            page_query_for: |shard| self.recovery.page_query_for(shard),
        };
        self.demand.send_notes(&self.ctx, framework, &mut self.out);
    }
}
