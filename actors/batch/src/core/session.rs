//! Staying subscribed, declaring demand, and mending whatever was lost on the way.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::Time;
use bus_schema::internal::timing::{BATCH_CALL_TIMEOUT, BATCH_SWEEP_EVERY};
use bus_schema::v1::{
    Ack, AwaitedTask, Code, Demand, Envelope, Event, Extend, JobId, Kill, Offer, Problem,
    Reconcile, RejectedWant, Roles, Submit, Subscribe, UpdateJob, UpdateRef,
};
use bus_schema::{AgentName, Seconds, TaskId};
use tracing::{debug, info, warn};

use super::task::TaskKey;
use super::{Call, CallId, CallReply, Caller, Core, Effect};

const MENDING_PAUSE: Seconds = Seconds::from_millis(500);
const IDS_PER_CALL: usize = 4000;
const MAX_CALLS_FOR_CALLERS: usize = 4096;

/// What to do with the answer to a call.
pub enum Pending<C> {
    Subscribe,
    Revive,
    Demand,
    Accept(Vec<TaskKey>),
    Reconcile,
    Fit(Caller<C>, Box<Submit>),
    Update(Caller<C>, Box<UpdateJob>),
    Why(Caller<C>, JobId),
    /// Whether the job would fit without these agents.
    OtherAgents(JobId, BTreeSet<AgentName>),
    /// The next sweep makes up for its loss.
    Nothing,
}

#[derive(Debug, Default, PartialEq)]
enum Link {
    #[default]
    Down,
    Subscribing,
    Up {
        session: u64,
        last_seq: u64,
    },
}

pub struct Session<C> {
    link: Link,
    calls: BTreeMap<CallId, (Time, Pending<C>)>,
    calls_made: u64,
    /// The last demand that was sent, unless it may not have arrived.
    pub declared: Option<Demand>,
    /// Offers whose gang goes on in the next event.
    pub arriving: Vec<Offer>,
    pub rejected: Vec<RejectedWant>,
    /// One demand is under way at a time, so changes gather while it travels.
    demand_in_flight: bool,
    /// A failed demand is repeated on a tick, not at once.
    demand_failed: bool,
    /// Results that are stored, and wait for the demand that no longer counts them.
    pub acks: BTreeMap<TaskId, u64>,
    /// Those, and that demand, wait for the next tick.
    pub is_put_off: bool,
    missed_updates: bool,
    has_gap: bool,
    /// Each mending moves this on, and none is done while it is far ahead.
    mended_until: Time,
    next_sweep: Time,
}

impl<C> Default for Session<C> {
    fn default() -> Self {
        Self {
            link: Link::Down,
            calls: BTreeMap::new(),
            calls_made: 0,
            declared: None,
            arriving: Vec::new(),
            rejected: Vec::new(),
            demand_in_flight: false,
            demand_failed: false,
            acks: BTreeMap::new(),
            is_put_off: false,
            missed_updates: false,
            has_gap: false,
            mended_until: Time::default(),
            next_sweep: Time::default(),
        }
    }
}

impl<C> Session<C> {
    pub fn id(&self) -> Option<u64> {
        match self.link {
            Link::Up { session, .. } => Some(session),
            _ => None,
        }
    }

    pub fn check_room_for_call(&self) -> Result<(), Problem> {
        if self.calls.len() < MAX_CALLS_FOR_CALLERS {
            return Ok(());
        }
        Err(Problem::new(Code::TooFast, "the job queue is busy with other requests: try again"))
    }
}

impl<C> Core<C> {
    pub(super) fn call(&mut self, call: Call, pending: Pending<C>) {
        self.session.calls_made += 1;
        let id = CallId(self.session.calls_made);
        self.session.calls.insert(id, (self.now + BATCH_CALL_TIMEOUT, pending));
        self.effects.push(Effect::Call { id, session: self.session.id(), call });
    }

    pub(super) fn keep_session(&mut self) {
        self.session.demand_failed = false;
        while let Some((&id, &(deadline, _))) = self.session.calls.first_key_value()
            && deadline <= self.now
        {
            let message = format!("the framework proxy did not answer within {BATCH_CALL_TIMEOUT}");
            self.on_answer(id, Err(Problem::new(Code::Unavailable, message)));
        }
        match self.session.link {
            Link::Down => {
                self.session.link = Link::Subscribing;
                // Until its first demand a framework would get classic offers.
                let mut subscribe = Subscribe::new();
                subscribe.suppressed = true;
                self.call(Call::Subscribe(subscribe), Pending::Subscribe);
            }
            Link::Up { .. } if self.session.next_sweep <= self.now => self.sweep(),
            Link::Up { .. } => self.mend_gap(),
            Link::Subscribing => {}
        }
    }

    fn sweep(&mut self) {
        self.session.next_sweep = self.now + BATCH_SWEEP_EVERY;
        self.review_troubled_jobs();
        self.queue.wants.changed |= self.queue.wants.take_turns;
        let all = std::mem::take(&mut self.session.missed_updates);
        let (mut doubtful, mut doomed) = (Vec::new(), Vec::new());
        for job in self.queue.active() {
            for (key, live) in job.live_tasks() {
                if all || !live.started || live.is_unreachable {
                    doubtful.push(key);
                }
            }
            doomed.extend(job.doomed_tasks());
        }
        self.reconcile(&doubtful);
        self.kill(&doomed);
        self.extend_time_limits(self.queue.active().map(|job| job.id).collect::<Vec<_>>());
        self.call(Call::Heartbeat, Pending::Nothing);
    }

    pub(super) fn reconcile(&mut self, tasks: &[TaskKey]) {
        for some in tasks.chunks(IDS_PER_CALL) {
            let mut reconcile = Reconcile::new();
            for key in some {
                let job = self.queue.get(&key.job);
                match job.and_then(|job| Some((job, job.live.get(&key.index)?))) {
                    Some((job, live)) if job.awaits_agent_of(live, self.now) => {
                        let mut awaited = AwaitedTask::new(key.id());
                        awaited.agent.clone_from(&live.agent);
                        reconcile.awaited.push(awaited);
                    }
                    _ => reconcile.tasks.push(key.id()),
                }
            }
            self.call(Call::Reconcile(reconcile), Pending::Reconcile);
        }
    }

    pub(super) fn kill(&mut self, tasks: &[TaskKey]) {
        let is_to_run_again = |key: &TaskKey| {
            let job = self.queue.get(&key.job).filter(|job| !job.is_cancelled());
            job.and_then(|job| job.live.get(&key.index))
                .is_some_and(|it| it.requeued && !it.cancelled)
        };
        let (again, for_good): (Vec<_>, Vec<_>) = tasks.iter().copied().partition(is_to_run_again);
        for (tasks, requeue) in [(again, true), (for_good, false)] {
            for some in tasks.chunks(IDS_PER_CALL) {
                let mut kill = Kill::new();
                kill.tasks = some.iter().map(|key| key.id()).collect();
                kill.requeue = requeue;
                self.call(Call::Kill(kill), Pending::Nothing);
            }
        }
    }

    /// For the live tasks of these jobs whose agents are not known to have their new limits.
    pub(super) fn extend_time_limits(&mut self, jobs: impl IntoIterator<Item = JobId>) {
        let mut by_limit: BTreeMap<Seconds, Vec<TaskId>> = BTreeMap::new();
        for job in jobs.into_iter().filter_map(|id| self.queue.get(&id)) {
            for (key, live) in job.live_tasks() {
                if let Some(limit) = live.longest_limit().filter(|&it| Some(it) > live.time_limit) {
                    by_limit.entry(limit).or_default().push(key.id());
                }
            }
        }
        for (limit, tasks) in by_limit {
            for some in tasks.chunks(IDS_PER_CALL) {
                self.call(Call::Extend(Extend::new(some.to_vec(), limit)), Pending::Nothing);
            }
        }
    }

    pub(super) fn on_event(&mut self, envelope: Envelope) {
        let Link::Up { session, last_seq } = &mut self.session.link else { return };
        if envelope.session != *session {
            return;
        }
        if std::mem::replace(last_seq, envelope.seq).checked_add(1) != Some(envelope.seq) {
            self.session.has_gap = true;
            self.session.arriving.clear();
            self.mend_gap();
        }
        match envelope.event {
            Event::Offers(offers) => self.on_offers(offers),
            Event::Updates(updates) => self.on_updates(updates),
            // Offers are answered as they come, so there are none to rescind.
            _ => {}
        }
    }

    /// While two proxies overlap every event is a gap, and mending each would multiply them.
    fn mend_gap(&mut self) {
        let may_mend = self.session.mended_until <= self.now + BATCH_SWEEP_EVERY;
        if !may_mend || !std::mem::take(&mut self.session.has_gap) {
            return;
        }
        self.session.mended_until = self.session.mended_until.max(self.now) + MENDING_PAUSE;
        self.reconcile(&self.queue.live_tasks().collect::<Vec<_>>());
        // A proxy answers before it stores, so its successor may have missed any of these.
        self.session.declared = None;
        self.declare_demand_then_ack();
        self.call(Call::Revive(Roles::new()), Pending::Revive);
    }

    pub(super) fn on_answer(&mut self, call: CallId, outcome: Result<CallReply, Problem>) {
        let Some((_, pending)) = self.session.calls.remove(&call) else { return };
        if let Err(Problem { code, message, .. }) = &outcome {
            let ends_session = matches!(code, Code::NotSubscribed | Code::StaleSession);
            if ends_session && self.session.id().is_some() {
                self.session.link = Link::Down;
            }
            match pending {
                Pending::Fit(..) | Pending::Update(..) => {}
                _ if ends_session || *code == Code::Unavailable => debug!(%code, message),
                _ => warn!(%code, "a call of the batch framework was refused: {message}"),
            }
        }
        match (pending, outcome) {
            (Pending::Subscribe, Ok(CallReply::Subscribed(reply))) => self.begin(reply.session),
            (Pending::Subscribe, _) => self.session.link = Link::Down,
            (Pending::Revive, Err(_)) if self.session.id().is_some() => {
                self.session.link = Link::Down
            }
            (Pending::Demand, outcome) => self.on_demanded(outcome),
            (Pending::Accept(tasks), outcome) => self.on_accepted(&tasks, outcome),
            (Pending::Reconcile, Err(_)) => self.session.missed_updates = true,
            (Pending::Fit(from, submit), outcome) => self.on_fit(from, *submit, outcome),
            (Pending::Update(from, update), fit) => self.on_update_checked(from, &update, fit),
            (Pending::OtherAgents(job, without), fit) => self.on_other_agents(job, &without, fit),
            (Pending::Why(from, job), outcome) => self.on_explained(from, job, outcome),
            (Pending::Revive | Pending::Reconcile | Pending::Nothing, _) => {}
        }
    }

    fn begin(&mut self, session: u64) {
        info!(session, jobs = self.queue.jobs.len(), "the job queue is subscribed");
        // A server that was replaced would acknowledge and kill tasks of which it knows nothing.
        self.effects.push(Effect::CheckLease);
        self.session.link = Link::Up { session, last_seq: 0 };
        self.session.missed_updates = true;
        self.session.arriving.clear();
        self.session.declared = None;
        self.session.demand_failed = false;
        self.declare_demand();
        self.call(Call::Revive(Roles::new()), Pending::Revive);
        // Results that were stored and never acknowledged still count against their wants.
        self.call(Call::Reconcile(Reconcile::new()), Pending::Nothing);
        self.sweep();
    }

    fn on_demanded(&mut self, outcome: Result<CallReply, Problem>) {
        self.session.demand_in_flight = false;
        match outcome {
            Ok(CallReply::Demanded(reply)) => self.session.rejected = reply.rejected,
            _ => (self.session.declared, self.session.demand_failed) = (None, true),
        }
    }

    fn demand_is_stale(&self) -> bool {
        self.queue.wants.changed || self.session.declared.is_none()
    }

    fn declare_demand(&mut self) {
        self.queue.wants.changed = false;
        let mut demand = Demand::new();
        demand.wants = self.queue.wants.demand(self.now);
        demand.troubles = self.troubles();
        if self.session.declared.as_ref() != Some(&demand) {
            self.session.declared = Some(demand.clone());
            self.session.demand_in_flight = true;
            self.call(Call::Demand(demand), Pending::Demand);
        }
    }

    /// An ack frees a place in its want, which would be filled again unless the count fell first.
    pub(super) fn declare_demand_then_ack(&mut self) {
        if self.session.id().is_none() {
            return;
        }
        if self.demand_is_stale() {
            let rests = self.queue.wants.must_rest(self.now);
            if rests || self.session.demand_in_flight || self.session.demand_failed {
                return;
            }
            self.declare_demand();
        }
        let acks = std::mem::take(&mut self.session.acks).into_iter();
        let acks: Vec<_> = acks.map(|(task, version)| UpdateRef::new(task, version)).collect();
        for some in acks.chunks(IDS_PER_CALL) {
            let mut ack = Ack::new();
            ack.updates = some.to_vec();
            self.call(Call::Ack(ack), Pending::Nothing);
        }
    }
}
