//! Connects one framework's [`Proxy`] to the bus and the store.

use actix::{
    Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Message, MessageResult,
    SpawnHandle, WeakRecipient, WrapFuture,
};
use bus_schema::internal::{LaunchId, Time};
use bus_schema::subject::{self, SESSION_HEADER};
use bus_schema::v1::{Code, FrameworkRow, Problem, Reply, TaskRow, Trouble, Verb};
use bus_schema::{FrameworkId, Seconds, WantId};
use tender_runtime::{ReplyTo, Request, ServerContext, StepDown, trace};
use tracing::warn;

use crate::desk::ask_every_shard;
use crate::meter::Meter;
use crate::spans::{self, LaunchSpans};
use crate::{Answer, Call, Effect, ExplainQuery, Input, Proxy, Record};

pub const RECORD_PREFIX: &str = "framework";
/// Each may be a heap of messages.
const MAILBOX: usize = 256;
const MAX_DEFERRED_REPLIES: usize = 1024;
const MAX_INQUESTS: usize = 16;
/// Nothing waits for batch's demand to be stored, and the write would compete with a job's start.
const BATCH_DEMAND_LINGER: Seconds = Seconds::from_millis(50);

#[derive(Debug)]
pub enum Mail {
    Call(Verb, Request),
    Inputs(Vec<Input>),
    Stop,
}

impl Message for Mail {
    type Result = ();
}

/// From a proxy that has no framework, with how many calls it has taken: if more are on their way
/// to it, it must stay.
pub struct Vacant {
    pub id: FrameworkId,
    pub calls: u64,
    pub last_session: u64,
}

impl Message for Vacant {
    type Result = ();
}

pub struct Describe;

impl Message for Describe {
    type Result = Option<FrameworkRow>;
}

pub struct ListTroubles;

impl Message for ListTroubles {
    type Result = Vec<Trouble>;
}

pub struct ListTasks {
    pub after: Option<LaunchId>,
    pub ended_too: bool,
    pub limit: usize,
}

impl Message for ListTasks {
    type Result = Vec<(LaunchId, TaskRow)>;
}

pub struct Inquire(pub Vec<WantId>);

impl Message for Inquire {
    type Result = ExplainQuery;
}

pub struct ProxyActor {
    id: FrameworkId,
    core: Proxy,
    server: ServerContext,
    step_down: StepDown,
    hub: WeakRecipient<Vacant>,
    calls: u64,
    alarm: Option<(Time, SpawnHandle)>,
    /// The newest record that is not yet on its way to the store; older ones need never be written.
    unsaved: Option<Option<Record>>,
    saving: bool,
    /// Until then `unsaved` is kept back.
    lingers_until: Option<Time>,
    /// Replies that go out once `unsaved` is stored, so that what they confirm survives a failover.
    deferred: Vec<(ReplyTo, Reply<Answer>)>,
    inquests: usize,
    spans: LaunchSpans,
    meter: Meter,
}

impl ProxyActor {
    pub fn new(
        id: FrameworkId,
        core: Proxy,
        server: ServerContext,
        step_down: StepDown,
        hub: WeakRecipient<Vacant>,
    ) -> Self {
        Self {
            id,
            core,
            server,
            step_down,
            hub,
            calls: 0,
            alarm: None,
            unsaved: None,
            saving: false,
            lingers_until: None,
            deferred: Vec::new(),
            inquests: 0,
            spans: LaunchSpans::default(),
            meter: Meter::default(),
        }
    }

    fn on_call(&mut self, verb: Verb, request: &Request, ctx: &mut Context<Self>) {
        self.calls += 1;
        let span = spans::start_call(&verb, request);
        let may_linger = self.id.is_batch() && verb == Verb::Demand;
        // Batch declares its demand again after any gap, so it need not wait for the store. But a
        // session's number that was not stored could be given to its successor too.
        let awaits_store = !self.id.is_batch() || verb == Verb::Subscribe;
        let call = Call {
            verb,
            body: &request.payload,
            session: request.header(SESSION_HEADER),
            traceparent: span.traceparent(),
        };
        let (answer, effects) = self.core.call(self.server.clock.now(), call);
        spans::end_call(span, &answer);
        let stores = effects.iter().any(|effect| matches!(effect, Effect::Store(_)));
        if stores && !may_linger {
            self.lingers_until = None;
        } else if stores && self.unsaved.is_none() {
            self.lingers_until = Some(self.server.clock.now() + BATCH_DEMAND_LINGER);
        }
        let stores = stores && awaits_store;
        match answer {
            Ok(Reply { body: Answer::Inquire(inquest), warnings, .. }) => {
                self.explain(inquest, warnings, request.reply.clone(), ctx)
            }
            Ok(reply) if stores && self.deferred.len() < MAX_DEFERRED_REPLIES => {
                self.deferred.push((request.reply.clone(), reply))
            }
            answer => self.server.bus.respond(&request.reply, answer),
        }
        self.carry_out(effects, ctx);
    }

    fn explain(
        &mut self,
        inquest: ExplainQuery,
        warnings: Vec<Problem>,
        to: ReplyTo,
        ctx: &mut Context<Self>,
    ) {
        if self.inquests >= MAX_INQUESTS {
            let message = format!(
                "{MAX_INQUESTS} calls of `explain` are still being answered: wait for them"
            );
            return self.server.bus.refuse(&to, Problem::new(Code::TooFast, message));
        }
        self.inquests += 1;
        let server = self.server.clone();
        let answering = async move {
            let answers = ask_every_shard(&server, &inquest.query()).await;
            server.bus.reply(&to, &Reply::new(inquest.conclude(answers), warnings));
        };
        ctx.spawn(answering.into_actor(self).map(|(), actor, _| actor.inquests -= 1));
    }

    fn carry_out(&mut self, effects: Vec<Effect>, ctx: &mut Context<Self>) {
        self.meter.observe(self.server.clock.now(), &effects, tender_runtime::metrics::counts());
        let traced_since = trace::now();
        for mut effect in effects {
            if let Some(since) = traced_since {
                self.spans.observe(&mut effect, since);
            }
            match effect {
                Effect::Post(post) => self.server.bus.post(post),
                Effect::Event(envelope) => {
                    self.server.bus.publish(subject::events(&self.id), &envelope)
                }
                Effect::Store(record) => self.unsaved = Some(record),
                Effect::StepDown(epoch) => self.step_down.outranked_by(epoch),
            }
        }
        self.save(ctx);
        let due = self.lingers_until.into_iter().fold(self.core.next_tick(), Time::min);
        if self.alarm.is_none_or(|(at, _)| due < at) {
            self.alarm.take().map(|(_, handle)| ctx.cancel_future(handle));
            self.alarm = Some((
                due,
                ctx.run_later(due.since(self.server.clock.now()).into(), Self::on_alarm),
            ));
        }
    }

    fn on_alarm(&mut self, ctx: &mut Context<Self>) {
        self.alarm = None;
        let effects = self.core.handle(
            self.server.clock.now(),
            Input::Tick { connected: self.server.bus.is_connected() },
        );
        self.carry_out(effects, ctx);
        match self.hub.upgrade() {
            Some(hub) if self.core.is_vacant() && !self.saving && self.unsaved.is_none() => hub
                .do_send(Vacant {
                    id: self.id.clone(),
                    calls: self.calls,
                    last_session: self.core.last_session(),
                }),
            Some(_) => {}
            None => ctx.stop(),
        }
    }

    fn save(&mut self, ctx: &mut Context<Self>) {
        self.lingers_until.take_if(|until| *until <= self.server.clock.now());
        let is_due = !self.saving && self.lingers_until.is_none();
        let Some(record) = self.unsaved.take_if(|_| is_due) else { return };
        self.saving = true;
        let (store, key, replies) = (
            self.server.store.clone(),
            format!("{RECORD_PREFIX}.{}", self.id),
            std::mem::take(&mut self.deferred),
        );
        let writing = async move {
            let written = match &record {
                Some(record) => store.put(&key, record).await,
                None => store.delete(&key).await,
            };
            (record, written)
        };
        ctx.spawn(writing.into_actor(self).map(move |(record, written), actor, ctx| {
            actor.saving = false;
            let warning = written.err().map(|error| {
                warn!(framework = %actor.id, %error, "its record is not stored, and will be tried again");
                actor.unsaved.get_or_insert(record);
                Problem::new(Code::Unavailable, format!("this is in force but not yet stored, so a server failover could undo it: {error}"))
            });
            for (to, mut reply) in replies {
                reply.warnings.extend(warning.clone());
                actor.server.bus.reply(&to, &reply);
            }
            // After a failure the next message or tick tries again, rather than a tight loop.
            if warning.is_none() {
                actor.save(ctx);
            }
        }));
    }
}

impl Actor for ProxyActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.set_mailbox_capacity(MAILBOX);
        self.carry_out(Vec::new(), ctx);
    }
}

impl Handler<Mail> for ProxyActor {
    type Result = ();

    fn handle(&mut self, mail: Mail, ctx: &mut Context<Self>) {
        match mail {
            Mail::Call(verb, request) => self.on_call(verb, &request, ctx),
            Mail::Inputs(inputs) => {
                let effects = self.core.handle_all(self.server.clock.now(), inputs);
                self.carry_out(effects, ctx);
            }
            Mail::Stop => ctx.stop(),
        }
    }
}

impl Handler<Describe> for ProxyActor {
    type Result = Option<FrameworkRow>;

    fn handle(&mut self, _: Describe, _: &mut Context<Self>) -> Self::Result {
        self.core.row()
    }
}

impl Handler<ListTroubles> for ProxyActor {
    type Result = MessageResult<ListTroubles>;

    fn handle(&mut self, _: ListTroubles, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.core.troubles.clone())
    }
}

impl Handler<ListTasks> for ProxyActor {
    type Result = MessageResult<ListTasks>;

    fn handle(&mut self, list: ListTasks, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.core.task_rows(list.after, list.ended_too, list.limit))
    }
}

impl Handler<Inquire> for ProxyActor {
    type Result = MessageResult<Inquire>;

    fn handle(&mut self, Inquire(wants): Inquire, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.core.inquest(&wants))
    }
}
