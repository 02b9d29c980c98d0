//! Connects one framework's [`Proxy`] to the bus and the store.

use std::sync::Arc;

use actix::{
    Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Message, MessageResult,
    SpawnHandle, WeakRecipient, WrapFuture,
};
use bus_schema::internal::{LaunchId, Time};
use bus_schema::subject::{self, SESSION_HEADER};
use bus_schema::v1::{Code, FrameworkRow, Problem, Reply, TaskRow, Trouble, Verb};
use bus_schema::{FrameworkId, WantId};
use tender_accounting::Accounts;
use tender_runtime::{ReplyTo, Request, ServerContext, StepDown, trace};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::warn;

use crate::meter::Meter;
use crate::spans::{self, LaunchSpans};
use crate::{Answer, Call, Effect, ExplainQuery, Input, Proxy, RecordWriter};

pub const RECORD_PREFIX: &str = "framework";
/// Each may be a heap of messages.
const MAILBOX: usize = 256;
const MAX_EXPLANATIONS: usize = 16;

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

pub struct BeginExplanation(pub Vec<WantId>);

impl Message for BeginExplanation {
    type Result = ExplainQuery;
}

pub struct ProxyActor {
    id: FrameworkId,
    core: Proxy,
    server: ServerContext,
    accounts: Accounts,
    step_down: StepDown,
    router: WeakRecipient<Vacant>,
    calls: u64,
    alarm: Option<(Time, SpawnHandle)>,
    writer: RecordWriter<ReplyTo>,
    explanations: usize,
    spans: LaunchSpans,
    meter: Meter,
    /// Shared by the restored proxies, until it joins. A place is held while its count asks agents.
    pub line: Option<Arc<Semaphore>>,
    place: Option<OwnedSemaphorePermit>,
}

impl ProxyActor {
    pub fn new(
        id: FrameworkId,
        core: Proxy,
        server: ServerContext,
        accounts: Accounts,
        step_down: StepDown,
        router: WeakRecipient<Vacant>,
    ) -> Self {
        Self {
            writer: RecordWriter::new(&id),
            id,
            core,
            server,
            accounts,
            step_down,
            router,
            calls: 0,
            alarm: None,
            explanations: 0,
            spans: LaunchSpans::default(),
            meter: Meter::default(),
            line: None,
            place: None,
        }
    }

    fn on_call(&mut self, verb: Verb, request: &Request, ctx: &mut Context<Self>) {
        self.calls += 1;
        let span = spans::start_call(&verb, request);
        let call = Call {
            verb: verb.clone(),
            body: &request.payload,
            session: request.header(SESSION_HEADER),
            traceparent: span.traceparent(),
        };
        let (now, to) = (self.server.clock.now(), request.reply.clone());
        let (answer, effects) = self.core.call(now, call);
        spans::end_call(span, &answer);
        match answer {
            Ok(Reply { body: Answer::Explain(query), warnings, .. }) => {
                self.explain(query, warnings, to, ctx)
            }
            Ok(reply) => {
                if let Some((to, reply)) = self.writer.hold(now, &verb, &effects, to, reply) {
                    self.server.bus.reply(&to, &reply);
                }
            }
            Err(problem) => self.server.bus.refuse(&to, problem),
        }
        self.carry_out(effects, ctx);
    }

    fn explain(
        &mut self,
        query: ExplainQuery,
        warnings: Vec<Problem>,
        to: ReplyTo,
        ctx: &mut Context<Self>,
    ) {
        if self.explanations >= MAX_EXPLANATIONS {
            let message = format!(
                "{MAX_EXPLANATIONS} calls of `explain` are still being answered: wait for them"
            );
            return self.server.bus.refuse(&to, Problem::new(Code::TooFast, message));
        }
        self.explanations += 1;
        let server = self.server.clone();
        let answering = async move {
            let answers = server.ask_every_shard(&query.query()).await;
            server.bus.reply(&to, &Reply::new(query.conclude(answers), warnings));
        };
        ctx.spawn(answering.into_actor(self).map(|(), actor, _| actor.explanations -= 1));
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
                Effect::Store(record) => self.writer.store(record),
                Effect::Account(records, then) => self.accounts.enter(records, then),
                Effect::StepDown(epoch) => self.step_down.outranked_by(epoch),
            }
        }
        self.save(ctx);
        self.keep_in_line(ctx);
        let due = self.writer.next_due().into_iter().fold(self.core.next_tick(), Time::min);
        if self.alarm.is_none_or(|(at, _)| due < at) {
            self.alarm.take().map(|(_, handle)| ctx.cancel_future(handle));
            self.alarm = Some((
                due,
                ctx.run_later(due.since(self.server.clock.now()).into(), Self::on_alarm),
            ));
        }
    }

    fn keep_in_line(&mut self, ctx: &mut Context<Self>) {
        if !self.core.needs_a_go() {
            self.place = None;
        } else if let Some(line) = self.line.take() {
            ctx.spawn(line.acquire_owned().into_actor(self).map(|place, actor, ctx| {
                actor.place = place.ok();
                let effects = actor.core.handle(actor.server.clock.now(), Input::Go);
                actor.carry_out(effects, ctx);
            }));
        }
    }

    fn on_alarm(&mut self, ctx: &mut Context<Self>) {
        self.alarm = None;
        let effects = self.core.handle(
            self.server.clock.now(),
            Input::Tick { connected: self.server.bus.is_connected() },
        );
        self.carry_out(effects, ctx);
        match self.router.upgrade() {
            Some(router) if self.core.is_vacant() && self.writer.is_idle() => {
                router.do_send(Vacant {
                    id: self.id.clone(),
                    calls: self.calls,
                    last_session: self.core.last_session(),
                })
            }
            Some(_) => {}
            None => ctx.stop(),
        }
    }

    fn save(&mut self, ctx: &mut Context<Self>) {
        let Some(record) = self.writer.begin_write(self.server.clock.now()) else { return };
        let (store, key) = (self.server.store.clone(), format!("{RECORD_PREFIX}.{}", self.id));
        let writing = async move {
            match &record {
                Some(record) => store.put(&key, record).await,
                None => store.delete(&key).await,
            }
        };
        ctx.spawn(writing.into_actor(self).map(|written, actor, ctx| {
            let failure = written.err().map(|error| error.to_string());
            for (to, reply) in actor.writer.end_write(failure.as_deref()) {
                actor.server.bus.reply(&to, &reply);
            }
            match failure {
                // The next message or tick tries again, rather than a tight loop.
                Some(error) => {
                    warn!(framework = %actor.id, %error, "its record is not stored, and will be tried again");
                }
                None => actor.save(ctx),
            }
        }));
    }
}

impl Actor for ProxyActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.set_mailbox_capacity(MAILBOX);
        let learning = self.accounts.clone().run_times(self.id.clone()).into_actor(self);
        ctx.wait(learning.map(|times, actor, ctx| {
            // Without the accounts, the service is at its end.
            let inputs = times.ok().map(Input::RunTimes);
            let effects = actor.core.handle_all(actor.server.clock.now(), inputs);
            actor.carry_out(effects, ctx);
        }));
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
        MessageResult(self.core.troubles().to_vec())
    }
}

impl Handler<ListTasks> for ProxyActor {
    type Result = MessageResult<ListTasks>;

    fn handle(&mut self, list: ListTasks, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.core.task_rows(list.after, list.ended_too, list.limit))
    }
}

impl Handler<BeginExplanation> for ProxyActor {
    type Result = MessageResult<BeginExplanation>;

    fn handle(
        &mut self,
        BeginExplanation(wants): BeginExplanation,
        _: &mut Context<Self>,
    ) -> Self::Result {
        MessageResult(self.core.explain(&wants))
    }
}
