//! One framework's proxy: `handle(now, input) -> effects`, with no clock or I/O.

mod accept;
mod carve;
mod check_task;
mod cutting;
mod demand;
mod kills;
mod links;
mod offers;
mod pursuit;
mod reconcile;
mod recount;
mod report;
mod rights;
mod session;
mod spent;
mod tasks;
mod updates;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bus_schema::codec::read_body;
use bus_schema::internal::{Directory, Epoch, LaunchId, OfferId, Post, RoleTable, Time, ToProxy};
use bus_schema::limits::MAX_CALL_BYTES;
use bus_schema::v1::{
    Accepted, Code, Demanded, Empty, Envelope, Event, Explain, OfferCounts, Problem, RejectedTask,
    Reply, Subscribed, Trouble, Update, Verb,
};
use bus_schema::{AgentName, FrameworkId, Seconds, WantId, quote};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::links::Link;
use self::offers::Held;
use self::pursuit::Pursuit;
use self::reconcile::Doubts;
use self::recount::Recount;
pub use self::session::Record;
use self::spent::Spent;
use self::tasks::Tasks;
use crate::ExplainQuery;

const HOUSEKEEPING: Seconds = Seconds::from_millis(500);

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
    Inquire(ExplainQuery),
}

#[derive(Debug)]
pub enum Input {
    Message(ToProxy),
    /// The roles' settings, at the start and whenever they change.
    Roles(Arc<RoleTable>),
    /// As [`Input::Roles`].
    Users(Arc<Directory>),
    /// A [`ToProxy::NeverStarted`] that NATS vouches is from this agent.
    NeverStartedOn {
        agent: AgentName,
        launches: Vec<LaunchId>,
        message: String,
    },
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
    /// Agents have seen this epoch of the proxies' lease, and take no command of a lower one.
    StepDown(Epoch),
}

pub struct Proxy {
    id: FrameworkId,
    now: Time,
    /// `None` before its first `subscribe` and after it is forgotten.
    record: Option<Record>,
    record_changed: bool,
    roles: Arc<RoleTable>,
    users: Arc<Directory>,
    /// Outlives the record, so that no session number comes twice.
    last_session: u64,
    term: u64,
    /// Its first term, which marks the launches that it accepts.
    born: u64,
    epoch: Epoch,
    is_restored: bool,
    event_seq: u64,
    last_call: Time,
    last_event: Time,
    /// Offers have stopped because of its silence.
    silent: bool,
    /// Until then agents may still be reporting its tasks, so its wants cannot be counted.
    recovering_until: Option<Time>,

    wants: BTreeMap<WantId, Pursuit>,
    /// Wants whose asks may be out of date, and those that wait for a shard until some time.
    stale_wants: BTreeSet<WantId>,
    want_alarms: BTreeSet<(Time, WantId)>,
    rounds: u64,
    changes: u64,
    revivals: u64,
    revived: BTreeMap<bus_schema::RoleName, u64>,
    launches: u64,
    launch_announced: Option<Time>,
    links: Vec<Link>,
    /// When notes that were held back are to be sent.
    notes_due: Option<Time>,

    offers: BTreeMap<OfferId, Held>,
    expiries: BTreeSet<(Time, OfferId)>,
    spent: Spent,
    /// The first task that the last accept could not launch.
    last_refusal: Option<RejectedTask>,
    /// From its last demand.
    pub troubles: Vec<Trouble>,
    /// How long its offers are safe from recall. It grows when the framework accepts one too late.
    patience: Seconds,
    tasks: Tasks,
    doubts: Doubts,
    recount: Recount,
    offer_counts: OfferCounts,
    versions: u64,

    next_housekeeping: Time,
    updates: Vec<Update>,
    warnings: Vec<Problem>,
    effects: Vec<Effect>,
}

impl Proxy {
    pub fn new(id: FrameworkId, shards: u16, now: Time) -> Self {
        Self {
            id,
            now,
            record: None,
            record_changed: false,
            roles: Arc::default(),
            users: Arc::default(),
            term: 0,
            born: now.0,
            epoch: Epoch(0),
            is_restored: false,
            event_seq: 0,
            last_call: now,
            last_event: now,
            silent: false,
            recovering_until: None,
            wants: BTreeMap::new(),
            stale_wants: BTreeSet::new(),
            want_alarms: BTreeSet::new(),
            rounds: 0,
            changes: 0,
            revivals: 0,
            revived: BTreeMap::new(),
            launches: 0,
            launch_announced: None,
            notes_due: None,
            links: (0..shards.max(1)).map(|_| Link::default()).collect(),
            offers: BTreeMap::new(),
            expiries: BTreeSet::new(),
            spent: Spent::default(),
            last_refusal: None,
            troubles: Vec::new(),
            patience: Seconds::new(0),
            last_session: 0,
            tasks: Tasks::default(),
            doubts: Doubts::default(),
            recount: Recount::new(shards.max(1).into(), now.0, now),
            offer_counts: OfferCounts::new(),
            versions: 0,
            next_housekeeping: now,
            updates: Vec::new(),
            warnings: Vec::new(),
            effects: Vec::new(),
        }
    }

    /// Shards and agents then ignore any proxy of an earlier lease that still runs.
    #[must_use]
    pub fn under_lease(self, epoch: Epoch) -> Self {
        Self { epoch, ..self }
    }

    /// It has no framework, and can be dropped.
    pub fn is_vacant(&self) -> bool {
        self.record.is_none()
    }

    pub fn next_tick(&self) -> Time {
        let alarms = [
            self.expiries.first().map(|&(at, _)| at),
            self.want_alarms.first().map(|&(at, _)| at),
            self.recount.next_step().filter(|_| !self.is_vacant()),
            self.notes_due,
        ];
        alarms.into_iter().flatten().fold(self.next_housekeeping, Time::min)
    }

    pub fn call(
        &mut self,
        now: Time,
        call: Call<'_>,
    ) -> (Result<Reply<Answer>, Problem>, Vec<Effect>) {
        self.advance(now, true);
        let answer = self.dispatch(call);
        let warnings = std::mem::take(&mut self.warnings);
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
        inputs.into_iter().for_each(|input| self.take_in(now, input));
        self.flush()
    }

    fn take_in(&mut self, now: Time, input: Input) {
        self.advance(now, !matches!(input, Input::Tick { connected: false }));
        match input {
            Input::Tick { .. } => self.on_tick(),
            Input::Roles(roles) => self.adopt_roles(roles),
            Input::Users(users) => self.adopt_users(users),
            Input::NeverStartedOn { agent, mut launches, message } => {
                launches.retain(|&launch| self.may_report(&agent, launch));
                launches.into_iter().for_each(|launch| self.on_never_started(launch, &message));
            }
            Input::Message(_) if self.is_vacant() => {}
            Input::Message(ToProxy::Shard { from, term, news }) => {
                self.on_shard_news(from, term, news)
            }
            Input::Message(ToProxy::Resync(shard)) => self.resync(shard),
            Input::Message(ToProxy::Outranked(epoch)) => {
                self.effects.extend((epoch > self.epoch).then_some(Effect::StepDown(epoch)))
            }
            Input::Message(ToProxy::Census { shard, all_heard, holders }) => {
                self.on_holders(shard, all_heard, holders);
                self.on_census(shard, all_heard)
            }
            Input::Message(ToProxy::Statuses { agent, mut statuses, part }) => {
                statuses.retain(|status| self.may_report(&agent, status.allocation.launch));
                let found = !statuses.is_empty();
                statuses.into_iter().for_each(|status| self.on_status(&agent, status));
                part.into_iter().for_each(|part| self.on_count_part(&agent, part, found));
            }
            Input::Message(ToProxy::NeverStarted { launches, message }) => {
                launches.into_iter().for_each(|launch| self.on_never_started(launch, &message));
            }
            Input::Message(ToProxy::AgentSilent { agent, silence, forgotten }) => {
                self.on_agent_silent(&agent, silence, forgotten)
            }
        }
    }

    /// Time in which the proxy was paused or cut off counts against nobody.
    fn advance(&mut self, now: Time, connected: bool) {
        let elapsed = now.since(self.now);
        self.now = self.now.max(now);
        if !connected || elapsed.as_millis() > 4 * HOUSEKEEPING.as_millis() {
            self.last_call = self.last_call + elapsed;
            self.tasks.excused_until = self.now;
            self.suspect_successor();
        }
    }

    fn on_tick(&mut self) {
        self.expire_offers();
        self.advance_recount();
        while self.want_alarms.first().is_some_and(|&(at, _)| at <= self.now) {
            self.stale_wants.extend(self.want_alarms.pop_first().map(|(_, want)| want));
        }
        if self.now >= self.next_housekeeping {
            self.next_housekeeping = self.now + HOUSEKEEPING;
            self.keep_session();
            self.chase_tasks();
            self.prune_kills();
            self.resolve_doubts();
        }
    }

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
        Problem::new(
            Code::NotSubscribed,
            format!("framework {id} is not subscribed: call `subscribe` first"),
        )
    }

    fn dispatch(&mut self, call: Call<'_>) -> Result<Answer, Problem> {
        let Call { verb, body, session, traceparent } = call;
        Self::screen(&verb, body)?;
        if verb == Verb::Subscribe {
            let request = self.read(body)?;
            return self.subscribe(request).map(Answer::Subscribed);
        }
        if verb == Verb::Teardown && (self.is_being_removed() || self.is_vacant()) {
            // The answer to a repeat waits for the store too, which may not have the first yet.
            self.record_changed = true;
            return Ok(Answer::Done(Empty::new()));
        }
        self.check_session(session)?;
        match verb {
            Verb::Demand => {
                return self
                    .read(body)
                    .and_then(|request| self.demand(request))
                    .map(Answer::Demanded);
            }
            Verb::Accept => {
                return self
                    .read(body)
                    .and_then(|request| self.accept(request, traceparent))
                    .map(Answer::Accepted);
            }
            Verb::Explain => {
                return self
                    .read(body)
                    .map(|request: Explain| Answer::Inquire(self.inquest(&request.wants)));
            }
            Verb::Decline => self.read(body).map(|request| self.decline(request)),
            Verb::Suppress => self.read(body).map(|request| self.suppress(request)),
            Verb::Revive => self.read(body).map(|request| self.revive(request)),
            Verb::Kill => self.read(body).map(|request| self.kill(request)),
            Verb::Ack => self.read(body).map(|request| self.ack(request)),
            Verb::Reconcile => self.read(body).and_then(|request| self.reconcile(request)),
            Verb::Teardown => {
                self.read(body).map(|_: Empty| self.remove("its framework was torn down"))
            }
            _ => self.read(body).map(|_: Empty| ()),
        }?;
        Ok(Answer::Done(Empty::new()))
    }

    fn read<T: DeserializeOwned>(&mut self, body: &[u8]) -> Result<T, Problem> {
        let body = read_body(body)?;
        self.warnings.extend(body.unknown_fields.iter().map(|path| Problem::ignored_field(path)));
        Ok(body.value)
    }

    /// A reply must fit one message however many items the call got wrong.
    fn warn(&mut self, code: Code, message: String) {
        const MAX_WARNINGS: usize = 32;
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(Problem::new(code, message));
        }
    }

    fn emit(&mut self, event: Event) {
        let Some(record) = &self.record else { return };
        self.event_seq += 1;
        self.last_event = self.now;
        self.effects.push(Effect::Event(Envelope::new(record.session, self.event_seq, event)));
    }

    fn flush(&mut self) -> Vec<Effect> {
        self.send_notes();
        self.send_commands();
        self.send_updates();
        if std::mem::take(&mut self.record_changed) {
            self.effects.push(Effect::Store(self.record.clone()));
        }
        std::mem::take(&mut self.effects)
    }
}

/// Reads one task or want. An unknown field refuses it: `{"gpu": 1}` must not launch without one.
fn read_item<T: DeserializeOwned>(
    item: &serde_json::value::RawValue,
) -> Result<T, (String, Problem)> {
    #[derive(serde::Deserialize)]
    struct Named {
        id: String,
    }
    let problem = match read_body::<T>(item.get().as_bytes()) {
        Ok(body) => match body.unknown_fields.first() {
            None => return Ok(body.value),
            Some(path) => {
                let hint = if path.starts_with("resources.") {
                    ": resources are cpus, mem_mib, gpus, disk_mib, ports and custom"
                } else {
                    ""
                };
                Problem::new(
                    Code::UnknownField,
                    format!("the field {} is unknown{hint}", quote(path)),
                )
            }
        },
        Err(error) => Problem::new(Code::BadRequest, error.to_string()),
    };
    let id =
        serde_json::from_str(item.get()).map(|named: Named| named.id.chars().take(256).collect());
    Err((id.unwrap_or_default(), problem))
}
