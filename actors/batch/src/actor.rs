//! The mailbox round the core.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Context, Handler};
use bus_schema::codec::Encoding;
use bus_schema::internal::{DIRECTORY, Directory, Epoch};
use bus_schema::v1::{Code, Problem};
use bus_schema::{FrameworkId, UserName, subject};
use tender_runtime::throttle::Throttle;
use tender_runtime::{
    Bus, Clock, Inbound, Request, RuntimeError, ServerContext, Service, StepDown, Tick,
};
use tokio::sync::mpsc;
use tracing::warn;

use crate::core::{Core, Effect, Input};
use crate::courier::Courier;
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
        clock: ctx.clock,
        step_down: service.step_down(),
        events: events.clone(),
        inbox: inbox.clone(),
        throttle: Throttle::default(),
    };
    batch.feed(Input::Users(users));
    let batch = batch.start();
    service.pump::<Directory>(&bus, DIRECTORY, batch.clone().recipient()).await?;
    for subject in [format!("{inbox}.>"), events, subject::JOB_REQUESTS.to_owned()] {
        service.pump_requests(&bus, subject, batch.clone().recipient()).await?;
    }
    let step_down = service.step_down();
    service.spawn(async move {
        if let Err(error) = (Courier { bus, log, inbox }).run(queued).await {
            step_down.because(error);
        }
    });
    service.tick(TICK_PERIOD, batch.recipient());
    Ok(service)
}

struct Batch {
    core: Core<Asker>,
    users: Arc<Directory>,
    effects: mpsc::Sender<Effect<Asker>>,
    bus: Bus,
    clock: Clock,
    step_down: StepDown,
    events: String,
    inbox: String,
    throttle: Throttle<UserName>,
}

impl Batch {
    fn feed(&mut self, input: Input<Asker>) {
        let mut effects = self.core.handle(self.clock.now(), input);
        effects.iter_mut().for_each(|effect| spans::observe(&self.core, effect));
        for (has_gpus, time) in effects.iter().filter_map(|it| self.core.wait_ended_by(it)) {
            tender_runtime::metrics::counts().job_waited(has_gpus, time);
        }
        if effects
            .into_iter()
            .try_for_each(|effect| self.effects.try_send(effect).map_err(drop))
            .is_err()
        {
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

    fn handle(&mut self, mut message: Request, _: &mut Context<Self>) {
        if message.subject.as_str() == self.events {
            match Encoding::Json.decode(&message.payload) {
                Ok(envelope) => self.feed(Input::Event(envelope)),
                Err(error) => warn!(%error, "ignored an event that cannot be read"),
            }
        } else if message.subject.starts_with(&self.inbox) {
            match wire::read_answer(&message) {
                Some(answer) => self.feed(answer),
                None => warn!(subject = %message.subject, "ignored an answer to no call"),
            }
        } else {
            match self.admit(&mut message) {
                _ if !self.throttle.lets_through(self.clock.now(), &message, &self.bus) => {}
                Ok(request) => self.feed(request),
                Err(problem) => self.bus.refuse(&message.reply, problem),
            }
        }
    }
}

impl Handler<Inbound<Directory>> for Batch {
    type Result = ();

    fn handle(&mut self, Inbound { message, .. }: Inbound<Directory>, _: &mut Context<Self>) {
        if message.revision > self.users.revision {
            self.users = Arc::new(message);
            self.feed(Input::Users(self.users.clone()));
        }
    }
}

impl Handler<Tick> for Batch {
    type Result = ();

    fn handle(&mut self, _: Tick, _: &mut Context<Self>) {
        self.feed(Input::Tick);
    }
}
