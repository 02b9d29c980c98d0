//! The driver's background task. It makes one call at a time, which is what keeps a lowered count
//! ahead of its acks, and an ack ahead of the accept that uses the id again.

use std::sync::Arc;
use std::time::Duration;

use bus_schema::internal::timing::{FRAMEWORK_HEARTBEAT, REQUEST_RETRY};
use bus_schema::v1::{
    Accept, Accepted, Ack, Code, Decline, Demand, Demanded, Explain, Explanation, Kill, Problem,
    Reconcile, Reply, Roles, Task, Want,
};
use bus_schema::{FrameworkId, Seconds};
use futures_util::StreamExt;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use super::tracker::{Chores, Tracker};
use super::{DriverSettings, Notice, Shared, closed};
use crate::{Client, Error, Events, Framework};

/// So many of the longest ids fit one call, even if JSON spells each byte with six.
const IDS_AT_ONCE: usize = 300;
/// Long enough that offers which no queued task needs do not come straight back.
const SURPLUS_REFUSAL: Seconds = Seconds::new(1);

pub type Answer<T> = oneshot::Sender<Result<T, Error>>;

#[derive(Debug)]
pub enum Order {
    Queue {
        want: Box<Want>,
        tasks: Vec<Task>,
        resumed: bool,
        answer: Answer<()>,
    },
    Demand(Vec<Want>, Answer<Demanded>),
    Accept(Accept, Answer<Accepted>),
    Decline(Decline, Answer<()>),
    /// False revives.
    Suppress(Roles, bool, Answer<()>),
    Kill(Kill, Answer<()>),
    Explain(Explain, Answer<Explanation>),
    Stop {
        teardown: bool,
        answer: Answer<()>,
    },
}

pub struct Session {
    caller: Caller,
    orders: mpsc::Receiver<Order>,
    /// It outlives a session that ends under it, and is carried out in the next.
    current: Option<Order>,
}

struct Caller {
    client: Client,
    settings: DriverSettings,
    shared: Arc<Shared>,
}

/// Whether this is the end of the session, rather than the refusal of one call.
fn ends_session(error: &Error) -> bool {
    error.is_transient() || matches!(error.code(), Some(Code::NotSubscribed | Code::StaleSession))
}

fn taken_over(id: &FrameworkId) -> Error {
    let message = format!(
        "another process has taken over framework {id} and its tasks: run one at a time, or give each its own name"
    );
    Problem::new(Code::StaleSession, message).into()
}

impl Session {
    pub fn new(
        client: Client,
        settings: DriverSettings,
        shared: Arc<Shared>,
        orders: mpsc::Receiver<Order>,
    ) -> Self {
        Self { caller: Caller { client, settings, shared }, orders, current: None }
    }

    pub async fn run(mut self, (mut framework, mut events): (Framework, Events)) {
        let (id, shared) = (framework.id().clone(), self.caller.shared.clone());
        let cause = loop {
            let ended = tokio::select! {
                biased;
                () = listen(&shared, &mut events) => Err(taken_over(&id)),
                ended = self.serve(&framework) => ended,
            };
            match ended.as_ref().map_err(Error::code) {
                Err(Some(Code::NotSubscribed)) => match self.caller.subscribe_again(&id).await {
                    Ok(next) => (framework, events) = next,
                    Err(error) => break error,
                },
                Err(Some(Code::StaleSession)) => break taken_over(&id),
                _ => break ended.err().unwrap_or_else(closed),
            }
        };
        shared.change(|tracker| tracker.stopped = Some(cause));
    }

    /// Returns `Ok` when it is told to stop.
    async fn serve(&mut self, framework: &Framework) -> Result<(), Error> {
        self.caller.open(framework).await?;
        let mut heartbeat = Instant::now() + Duration::from(FRAMEWORK_HEARTBEAT);
        loop {
            let launches = !matches!(self.current, Some(Order::Stop { .. }));
            let chores = self.caller.shared.tracker().take_chores(launches);
            let stopping = match self.caller.do_chores(framework, chores).await {
                Err(error) if launches || error.code() != Some(Code::NotSubscribed) => {
                    return Err(error);
                }
                _ => !launches,
            };
            self.obey(framework).await?;
            if stopping {
                return Ok(());
            }
            tokio::select! {
                biased;
                () = sleep_until(heartbeat) => {
                    self.caller.call(|| framework.heartbeat()).await?;
                    self.caller.shared.tracker().on_beat();
                    heartbeat = Instant::now() + Duration::from(FRAMEWORK_HEARTBEAT);
                }
                order = self.orders.recv() => self.current = Some(order.ok_or_else(closed)?),
                () = self.caller.shared.chores.notified() => {}
            }
        }
    }

    async fn obey(&mut self, framework: &Framework) -> Result<(), Error> {
        let caller = &self.caller;
        // The order stays in `current` until there is an outcome that is its own.
        macro_rules! answer {
            ($order:pat => $answer:ident, $outcome:expr) => {{
                let outcome = $outcome.await;
                if let Err(error) = &outcome
                    && ends_session(error)
                {
                    return Err(error.clone());
                }
                if let Some($order) = self.current.take() {
                    // It fails only if the caller has stopped waiting.
                    drop($answer.send(outcome));
                }
            }};
        }
        match &self.current {
            None => {}
            Some(Order::Queue { want, tasks, resumed, .. }) => {
                answer!(Order::Queue { answer, .. } => answer, caller.queue(framework, want, tasks, *resumed));
            }
            Some(Order::Demand(wants, _)) => {
                answer!(Order::Demand(_, to) => to, caller.demand(framework, wants));
            }
            Some(Order::Accept(accept, _)) => {
                answer!(Order::Accept(_, to) => to, caller.accept(framework, accept));
            }
            Some(Order::Decline(decline, _)) => {
                answer!(Order::Decline(_, to) => to, caller.decline(framework, decline));
            }
            Some(Order::Suppress(roles, on, _)) => {
                answer!(Order::Suppress(_, _, to) => to, caller.suppress(framework, roles, *on));
            }
            Some(Order::Kill(kill, _)) => {
                answer!(Order::Kill(_, to) => to, caller.kill(framework, kill));
            }
            Some(Order::Explain(explain, _)) => {
                answer!(Order::Explain(_, to) => to, caller.call(|| framework.explain(explain)));
            }
            Some(Order::Stop { teardown, .. }) => {
                answer!(Order::Stop { answer, .. } => answer, caller.stop(framework, *teardown));
            }
        }
        Ok(())
    }
}

/// Returns when a later session has the name.
async fn listen(shared: &Shared, events: &mut Events) {
    while let Some(event) = events.next().await {
        shared.change(|tracker| match event {
            Ok(envelope) => tracker.on_event(envelope),
            // The next event shows the gap that this leaves.
            Err(error) => tracker.tell(Notice::Warning(Problem::new(
                Code::BadRequest,
                format!("an event was skipped: {error}"),
            ))),
        });
    }
}

impl Caller {
    async fn persist<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (started, mut retries, mut in_outage) = (Instant::now(), 0_u32, false);
        loop {
            match attempt().await {
                Err(error) if error.is_transient() => {
                    if started.elapsed() >= self.settings.patience {
                        return Err(error);
                    }
                    if !in_outage && error.code() != Some(Code::TooFast) {
                        in_outage = true;
                        self.shared.change(|tracker| tracker.tell(Notice::Outage(error)));
                    }
                    sleep(REQUEST_RETRY.pause(retries).into()).await;
                    retries = retries.saturating_add(1);
                }
                outcome => {
                    if in_outage {
                        self.shared.change(|tracker| tracker.tell(Notice::Restored));
                    }
                    return outcome;
                }
            }
        }
    }

    async fn call<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<Reply<T>, Error>>,
    {
        let reply = self.persist(attempt).await?;
        for warning in reply.warnings {
            self.shared.change(|tracker| tracker.tell(Notice::Warning(warning)));
        }
        Ok(reply.body)
    }

    async fn subscribe_again(&self, id: &FrameworkId) -> Result<(Framework, Events), Error> {
        let mut subscribe = self.settings.subscribe.clone();
        subscribe.suppressed = self.shared.tracker().suppressed;
        let next = self.persist(|| self.client.subscribe(id.name.clone(), &subscribe)).await?;
        self.shared.change(Tracker::on_new_session);
        Ok(next)
    }

    async fn open(&self, framework: &Framework) -> Result<(), Error> {
        let mut roles = Roles::new();
        let suppressed = {
            let tracker = self.shared.tracker();
            roles.roles.extend(tracker.exceptions.iter().cloned());
            tracker.suppressed
        };
        if roles.roles.is_empty() {
            return Ok(());
        }
        self.suppress(framework, &roles, !suppressed).await
    }

    async fn do_chores(&self, framework: &Framework, chores: Chores) -> Result<(), Error> {
        if let Some(wants) = chores.demand
            && let Some(rejected) = self.declare(framework, wants).await?.rejected.pop()
        {
            let message = format!("want {} is now refused: {}", rejected.want, rejected.message);
            return Err(Problem::new(rejected.code, message).into());
        }
        for updates in chores.acks.chunks(IDS_AT_ONCE) {
            let mut ack = Ack::new();
            ack.updates = updates.to_vec();
            self.call(|| framework.ack(&ack)).await?;
        }
        for tasks in
            chores.ask_all.then_some(&[][..]).into_iter().chain(chores.asks.chunks(IDS_AT_ONCE))
        {
            let mut reconcile = Reconcile::new();
            reconcile.tasks = tasks.to_vec();
            self.call(|| framework.reconcile(&reconcile)).await?;
        }
        for kill in &chores.kills {
            self.call(|| framework.kill(kill)).await?;
        }
        if !chores.surplus.is_empty() {
            let mut decline = Decline::new();
            decline.offers = chores.surplus;
            decline.refuse_secs = Some(SURPLUS_REFUSAL);
            self.call(|| framework.decline(&decline)).await?;
        }
        // A refusal reaches the framework as the ends of these tasks.
        if let Some(accept) = &chores.accept
            && let Err(error) = self.accept(framework, accept).await
            && ends_session(&error)
        {
            return Err(error);
        }
        Ok(())
    }

    async fn declare(&self, framework: &Framework, wants: Vec<Want>) -> Result<Demanded, Error> {
        let mut demand = Demand::new();
        demand.wants = wants;
        self.call(|| framework.demand(&demand)).await
    }

    async fn demand(&self, framework: &Framework, own: &[Want]) -> Result<Demanded, Error> {
        let wants = self.shared.tracker().propose_demand(own)?;
        let reply = self.declare(framework, wants).await?;
        self.shared.change(|tracker| tracker.on_demanded(own, &reply));
        Ok(reply)
    }

    async fn queue(
        &self,
        framework: &Framework,
        want: &Want,
        tasks: &[Task],
        resumed: bool,
    ) -> Result<(), Error> {
        let proposal = self.shared.tracker().propose_queue(want, tasks)?;
        if let Some(wants) = proposal {
            let mut rejected = self.declare(framework, wants).await?.rejected.into_iter();
            if let Some(it) = rejected.find(|it| it.want == want.id.as_str()) {
                return Err(
                    Problem::new(it.code, format!("want {}: {}", it.want, it.message)).into()
                );
            }
        }
        self.shared.change(|tracker| tracker.queue(want, tasks, resumed));
        Ok(())
    }

    async fn accept(&self, framework: &Framework, accept: &Accept) -> Result<Accepted, Error> {
        self.shared.tracker().on_accepting(accept);
        match self.call(|| framework.accept(accept)).await {
            Err(error) if ends_session(&error) => Err(error),
            outcome => self.shared.change(|tracker| tracker.on_accept_outcome(accept, outcome)),
        }
    }

    async fn decline(&self, framework: &Framework, decline: &Decline) -> Result<(), Error> {
        self.shared.tracker().forget_offers(&decline.offers);
        self.call(|| framework.decline(decline)).await.map(drop)
    }

    async fn suppress(&self, framework: &Framework, roles: &Roles, on: bool) -> Result<(), Error> {
        match on {
            true => self.call(|| framework.suppress(roles)).await?,
            false => self.call(|| framework.revive(roles)).await?,
        };
        self.shared.tracker().on_suppressed(&roles.roles, on);
        Ok(())
    }

    async fn kill(&self, framework: &Framework, kill: &Kill) -> Result<(), Error> {
        let kill = self.shared.change(|tracker| tracker.kill(kill));
        self.call(|| framework.kill(&kill)).await.map(drop)
    }

    async fn stop(&self, framework: &Framework, teardown: bool) -> Result<(), Error> {
        if !teardown {
            return Ok(());
        }
        match self.call(|| framework.teardown()).await {
            // An earlier try got through.
            Err(error) if error.code() == Some(Code::NotSubscribed) => Ok(()),
            outcome => outcome.map(drop),
        }
    }
}
