//! The mailbox round the core.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use bus_schema::codec::Encoding;
use bus_schema::internal::in_job::{IN_JOB_REQUESTS, TASK_HEADER};
use bus_schema::internal::timing::VOUCH_TIMEOUT;
use bus_schema::internal::{DIRECTORY, Directory, Epoch, IMAGE_PROPOSALS, ShardId, sending_agent};
use bus_schema::v1::{Code, Problem, Want};
use bus_schema::{FrameworkId, UserName, subject};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tender_runtime::throttle::Throttle;
use tender_runtime::{
    Bus, Clock, Inbound, Request, RuntimeError, ServerContext, Service, StepDown, Tick,
};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::{debug, warn};

use crate::archive::Archive;
use crate::core::{Call, CallId, CallReply, Core, Effect, Input, fit};
use crate::effects::EffectRunner;
use crate::in_job::Forwarder;
use crate::log::JobLog;
use crate::spans::{self, Asker};
use crate::wire;

const TICK_PERIOD: Duration = Duration::from_millis(100);
const MAX_QUEUED_EFFECTS: usize = 256 * 1024;
/// Beyond this, requests are turned away so that the rest of the queue is left for tasks' results.
const BUSY_EFFECTS: usize = 16 * 1024;

/// Takes over the job log, replays it, and serves jobs for as long as the service lives.
pub async fn start(ctx: ServerContext, epoch: Epoch) -> Result<Service, RuntimeError> {
    let mut core = Core::default();
    let log = JobLog::open(&ctx.jetstream, epoch, &mut core).await?;
    let archive = Archive::open(&ctx.jetstream).await?;
    let users: Arc<Directory> = ctx.store.get(Directory::KEY).await?.unwrap_or_default();
    let mut service = Service::new();
    let (effects, queued) = mpsc::channel(MAX_QUEUED_EFFECTS);
    let (bus, inbox) = (ctx.bus, ctx.jetstream.client().new_inbox());
    let events = subject::events(&FrameworkId::batch());
    let mut batch = Batch {
        core,
        users: users.clone(),
        effects,
        bus: bus.clone(),
        shards: ctx.shards,
        clock: ctx.clock,
        step_down: service.step_down(),
        events: events.clone(),
        inbox: inbox.clone(),
        throttle: Throttle::default(),
        in_job: Forwarder::default(),
    };
    let batch = Batch::create(|ctx| {
        batch.feed(Input::Users(users), ctx);
        batch
    });
    service.pump::<Directory>(&bus, DIRECTORY, batch.clone().recipient()).await?;
    for subject in [format!("{inbox}.>"), events, IMAGE_PROPOSALS.into(), IN_JOB_REQUESTS.into()] {
        service.pump_requests(&bus, subject, batch.clone().recipient()).await?;
    }
    service
        .pump_in_turns(&bus, subject::JOB_REQUESTS, most_open, batch.clone().recipient())
        .await?;
    let step_down = service.step_down();
    service.spawn(async move {
        if let Err(error) = (EffectRunner { bus, log, archive, inbox }).run(queued).await {
            step_down.because(error);
        }
    });
    service.tick(TICK_PERIOD, batch.recipient());
    Ok(service)
}

/// Two kinds of request mostly wait for news. Of the rest each may cost a write, which others wait for.
fn most_open(subject: &str) -> usize {
    if subject.ends_with(".status") || subject.ends_with(".follow") { 8192 } else { 32 }
}

async fn some_shard_vouches(bus: &Bus, shards: u16, want: &Want) -> bool {
    let Some(query) = fit::question_for_shards(want) else { return false };
    let answers: FuturesUnordered<_> =
        ShardId::all(shards).map(|shard| bus.query(shard, &query)).collect();
    let vouched = answers.any(async |answer| {
        let answer = answer.inspect_err(|error| debug!(%error, "`fit` may have to decide"));
        answer.is_ok_and(|answer| fit::vouches(&answer))
    });
    timeout(VOUCH_TIMEOUT.into(), vouched).await == Ok(true)
}

struct Batch {
    core: Core<Asker>,
    users: Arc<Directory>,
    effects: mpsc::Sender<Effect<Asker>>,
    bus: Bus,
    shards: u16,
    clock: Clock,
    step_down: StepDown,
    events: String,
    inbox: String,
    throttle: Throttle<UserName>,
    in_job: Forwarder,
}

impl Batch {
    fn feed(&mut self, input: Input<Asker>, ctx: &mut Context<Self>) {
        let mut effects = self.core.handle(self.clock.now(), input);
        effects.iter_mut().for_each(|effect| spans::observe(&self.core, effect));
        for (has_gpus, time) in effects.iter().filter_map(|it| self.core.wait_ended_by(it)) {
            tender_runtime::metrics::counts().job_waited(has_gpus, time);
        }
        for effect in effects {
            match effect {
                Effect::Call { id, call: Call::Fit(want), .. } => self.ask_fit(id, want, ctx),
                other => self.queue(other),
            }
        }
    }

    fn ask_fit(&self, id: CallId, want: Box<Want>, ctx: &mut Context<Self>) {
        let (bus, shards) = (self.bus.clone(), self.shards);
        let vouched = async move { (some_shard_vouches(&bus, shards, &want).await, want) };
        ctx.spawn(vouched.into_actor(self).map(move |(is_vouched, want), batch, ctx| {
            match is_vouched {
                true => batch.feed(Input::Answered { call: id, outcome: Ok(CallReply::Done) }, ctx),
                false => batch.queue(Effect::Call { id, session: None, call: Call::Fit(want) }),
            }
        }));
    }

    fn queue(&mut self, effect: Effect<Asker>) {
        if self.effects.try_send(effect).is_err() {
            // Nothing that follows a lost effect may take place, so the queue is cut off for good.
            self.effects = mpsc::channel(1).0;
            self.step_down.because("the job log has fallen too far behind");
        }
    }

    fn admit(&self, request: &mut Request) -> Result<Input<Asker>, Problem> {
        request.screen(&self.users)?;
        if self.effects.max_capacity() - self.effects.capacity() > BUSY_EFFECTS {
            return Err(Problem::new(Code::Unavailable, "the job log is behind: try again"));
        }
        wire::read_request(request)
    }
}

impl Actor for Batch {
    type Context = Context<Self>;
}

impl Handler<Request> for Batch {
    type Result = ();

    fn handle(&mut self, mut message: Request, ctx: &mut Context<Self>) {
        if message.subject.as_str() == self.events {
            match Encoding::Json.decode(&message.payload) {
                Ok(envelope) => self.feed(Input::Event(envelope), ctx),
                Err(error) => warn!(%error, "ignored an event that cannot be read"),
            }
        } else if message.subject.starts_with(&self.inbox) {
            match wire::read_answer(&message) {
                Some(answer) => self.feed(answer, ctx),
                None => warn!(subject = %message.subject, "ignored an answer to no call"),
            }
        } else if let Some((agent, task)) =
            sending_agent(&message.subject).zip(message.header(TASK_HEADER))
        {
            let owner = self.core.owner_of_task_on(agent, task).cloned();
            match owner.and_then(|owner| self.in_job.forward(&self.bus, owner, &message)) {
                Ok(forwarding) => drop(actix::spawn(forwarding)),
                Err(problem) => self.bus.refuse(&message.reply, problem),
            }
        } else if sending_agent(&message.subject).is_some() {
            match wire::read_image_proposal(&message) {
                Ok(proposal) => self.feed(proposal, ctx),
                Err(problem) => self.bus.refuse(&message.reply, problem),
            }
        } else {
            match self.admit(&mut message) {
                _ if !self.throttle.lets_through(self.clock.now(), &message, &self.bus) => {}
                Ok(request) => self.feed(request, ctx),
                Err(problem) => self.bus.refuse(&message.reply, problem),
            }
        }
    }
}

impl Handler<Inbound<Directory>> for Batch {
    type Result = ();

    fn handle(&mut self, Inbound { message, .. }: Inbound<Directory>, ctx: &mut Context<Self>) {
        if message.revision > self.users.revision {
            self.users = Arc::new(message);
            self.feed(Input::Users(self.users.clone()), ctx);
        }
    }
}

impl Handler<Tick> for Batch {
    type Result = ();

    fn handle(&mut self, _: Tick, ctx: &mut Context<Self>) {
        self.feed(Input::Tick, ctx);
    }
}
