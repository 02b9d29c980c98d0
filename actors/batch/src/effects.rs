//! Carries out the core's effects, in the order that [`in_order`] gives them.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use async_nats::HeaderMap;
use bus_schema::UserName;
use bus_schema::subject::SESSION_HEADER;
use bus_schema::v1::{Code, Problem, Reply};
use futures_util::{StreamExt, stream};
use tender_runtime::{Bus, RuntimeError};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use crate::archive::Archive;
use crate::core::ordering::{Action, in_order};
use crate::core::{Call, CallId, Effect};
use crate::log::{History, JobLog};
use crate::spans::{self, Asker};
use crate::wire::write_call;

const EFFECTS_PER_BATCH: usize = 2048;
/// How long changes that nothing waits for are kept back, to share an append with later ones.
const LINGER: Duration = Duration::from_millis(20);
const MAX_QUEUED_IN_BACKGROUND: usize = 32 * 1024;
/// Of one user's reads, and of removals.
const IN_BACKGROUND_AT_ONCE: usize = 8;

type Effects = mpsc::Receiver<Effect<Asker>>;

pub struct EffectRunner {
    pub bus: Bus,
    pub log: JobLog,
    pub archive: Archive,
    /// Where answers to calls go.
    pub inbox: String,
}

impl EffectRunner {
    /// After an error the core is ahead of the log, and has to be rebuilt from it.
    pub async fn run(self, effects: Effects) -> Result<(), RuntimeError> {
        let (background, queued) = mpsc::channel(MAX_QUEUED_IN_BACKGROUND);
        let (bus, history, archive) = (self.bus.clone(), self.log.history(), self.archive.clone());
        tokio::select! {
            outcome = self.deliver(effects, background) => outcome,
            () = run_in_background(&bus, &history, &archive, queued) => Ok(()),
        }
    }

    async fn deliver(
        mut self,
        mut effects: Effects,
        background: mpsc::Sender<Effect<Asker>>,
    ) -> Result<(), RuntimeError> {
        let (mut batch, mut to_erase) = (Vec::new(), BTreeSet::new());
        while effects.recv_many(&mut batch, EFFECTS_PER_BATCH).await > 0 {
            linger(&mut effects, &mut batch).await;
            for action in in_order(batch.drain(..)) {
                match action {
                    Action::Append(job, entries) => self.log.append(job, &entries).await?,
                    Action::AppendUsage(row) => self.log.append_usage(&row).await?,
                    Action::AppendRemoval(removal) => self.log.append_removal(&removal).await?,
                    Action::CheckLease => self.log.check_lease().await?,
                    Action::Then(Effect::Call { id, session, call }) => {
                        self.call(id, session, &call).await?
                    }
                    Action::Then(Effect::Answer(to, outcome)) => {
                        spans::end_request(to.span, &outcome);
                        self.bus.respond(&to.reply, outcome);
                    }
                    Action::Then(Effect::Erase(job)) => drop(to_erase.insert(job)),
                    Action::Then(effect) => {
                        // A first record that is written again during the removal would be a new job.
                        match &effect {
                            Effect::Forget(job) => drop(to_erase.remove(job)),
                            Effect::Archive(it) => drop(to_erase.remove(&it.status.job.id)),
                            _ => {}
                        }
                        if let Err(refused) = background.try_send(effect) {
                            self.put_off(refused.into_inner());
                        }
                    }
                }
            }
            // Each takes two writes, so a backlog gives way to whatever else has come.
            while let Some(job) = to_erase.pop_first() {
                self.log.erase(job).await?;
                if !effects.is_empty() {
                    break;
                }
            }
        }
        Ok(())
    }

    async fn call(
        &self,
        id: CallId,
        session: Option<u64>,
        call: &Call,
    ) -> Result<(), RuntimeError> {
        const ACTION: &str = "call the framework proxy";
        let out =
            write_call(&self.inbox, id, call).map_err(|it| RuntimeError::failed(ACTION, it))?;
        let mut headers = HeaderMap::new();
        if let Some(session) = session {
            headers.insert(SESSION_HEADER, session.to_string());
        }
        let (client, payload) = (self.bus.client(), out.payload.into());
        let sent = client.publish_with_reply_and_headers(out.subject, out.reply, headers, payload);
        sent.await.map_err(|cause| RuntimeError::failed(ACTION, cause))
    }

    fn put_off(&self, effect: Effect<Asker>) {
        if let Effect::AnswerFromLog { to, .. } | Effect::AnswerFromArchive { to, .. } = effect {
            let message = "the job log is busy with other readers: try again";
            self.bus.refuse(&to.reply.reply, Problem::new(Code::TooFast, message));
        } else {
            warn!(
                "the job log is busy, so old records stay in it until later, or output is not copied"
            );
        }
    }
}

/// Adds to a batch until something in it waits for its changes. Until then nobody has been told of them.
async fn linger<C>(effects: &mut mpsc::Receiver<Effect<C>>, batch: &mut Vec<Effect<C>>) {
    let (deadline, mut seen) = (Instant::now() + LINGER, 0);
    while batch[seen..].iter().all(|effect| matches!(effect, Effect::Store(..))) {
        seen = batch.len();
        let more = effects.recv_many(batch, EFFECTS_PER_BATCH.saturating_sub(seen));
        if !matches!(timeout_at(deadline, more).await, Ok(1..)) {
            break;
        }
    }
}

/// Each user's work waits only for that user's other work.
#[derive(Default)]
struct Seats(RefCell<BTreeMap<UserName, Rc<Semaphore>>>);

impl Seats {
    async fn in_turn<T>(&self, user: &UserName, work: impl Future<Output = T>) -> T {
        let new = || Rc::new(Semaphore::new(IN_BACKGROUND_AT_ONCE));
        let own = self.0.borrow_mut().entry(user.clone()).or_insert_with(new).clone();
        let seat = own.acquire().await;
        let outcome = work.await;
        drop(seat);
        drop(own);
        self.0.borrow_mut().retain(|_, seats| Rc::strong_count(seats) > 1);
        outcome
    }
}

/// Reads and removals, which must not hold up launches.
async fn run_in_background(
    bus: &Bus,
    history: &History,
    archive: &Archive,
    mut background: Effects,
) {
    let (readers, copiers) = (Seats::default(), Seats::default());
    let removers = Semaphore::new(IN_BACKGROUND_AT_ONCE);
    // A job has left the queue before it is in the archive, so a reader waits for the earlier writes.
    let writes = tokio::sync::RwLock::new(());
    let forget = async |job| {
        if let Err(error) = history.forget(job).await {
            warn!(%job, %error, "an old job stays in the log until the next start");
        }
    };
    let run = async |effect| match effect {
        Effect::<Asker>::AnswerFromLog { to, job, cursor, logged } => {
            let progress = readers.in_turn(&to.user, history.read(*job, cursor, logged)).await;
            bus.respond(&to.reply.reply, progress.map(|it| Reply::new(it, to.warnings)));
        }
        Effect::AnswerFromArchive { to, query } => {
            drop(writes.write().await);
            let answer = readers.in_turn(&to.user, Box::pin(archive.answer(query))).await;
            bus.respond(&to.reply.reply, answer.map(|it| Reply::new(it, to.warnings)));
        }
        Effect::KeepOutput(output) => {
            let (job, owner) = (output.job, output.owner.clone());
            if let Err(error) = copiers.in_turn(&owner, Box::pin(archive.add_output(*output))).await
            {
                warn!(%job, %error, "some output can be read only while its agent is up");
            }
        }
        Effect::Forget(job) => {
            let _seat = removers.acquire().await;
            forget(job).await;
        }
        Effect::Archive(archived) => {
            let _under_way = writes.read().await;
            let (job, _seat) = (archived.status.job.id, removers.acquire().await);
            match archive.add_job(&archived).await {
                Ok(()) => forget(job).await,
                Err(error) => {
                    warn!(%job, %error, "an old job stays in the log until the next start")
                }
            }
        }
        Effect::StoreUsage(row) => {
            if let Err(error) = history.forget_earlier_usage(&row).await {
                warn!(%error, "an outdated total stays in the log until the next one");
            }
        }
        Effect::StoreRemoval(_) => {
            if let Err(error) = history.forget_earlier_removals().await {
                warn!(%error, "notes of old removals stay in the log until the next one");
            }
        }
        Effect::Store(..)
        | Effect::CheckLease
        | Effect::Erase(_)
        | Effect::Call { .. }
        | Effect::Answer(..) => {}
    };
    stream::poll_fn(|context| background.poll_recv(context))
        .for_each_concurrent(MAX_QUEUED_IN_BACKGROUND, run)
        .await;
}
