//! Frameworks that launch whatever they are offered, through the Rust client, on one thread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bus_schema::v1::{
    Accept, Ack, Demand, Event, Offer, SetRole, Subscribe, Task, TaskState, Update, UpdateRef, Want,
};
use bus_schema::{Milli, Resources};
use futures_util::StreamExt;
use tender_client::{Client, Connection, Error, Events, Framework};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{interval, timeout};

use crate::recorder::Recorder;
use crate::runtime;

pub const THREAD: &str = "load";
const HEARTBEAT_EVERY: Duration = Duration::from_secs(10);
const EVENTS_AT_ONCE: usize = 256;
const TASKS_AT_ONCE: usize = 400;
const GANG: u32 = 10;
const PROBE_EVERY: Duration = Duration::from_millis(250);
const PROBE_TASK: Duration = Duration::from_secs(1);
const PROBE_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub frameworks: u32,
    /// How many tasks each wants at once.
    pub wants: u32,
    /// The mean. The standard deviation is a third of it.
    pub task_secs: f64,
    /// So many of each framework's first tasks are partly over, as in a cluster that has long been full.
    pub under_way: u32,
    /// A tenth of the frameworks run gangs, and a tenth preemptible tasks. Each has a role that is
    /// guaranteed half of `under_way` slots and, unless its tasks are preemptible, is limited to all of them.
    pub is_mixed: bool,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub accepted: AtomicU64,
    /// Tasks that finished, and whose acknowledgement was answered.
    pub finished: AtomicU64,
    pub unreachable: AtomicU64,
    pub preempted: AtomicU64,
    /// The frameworks that have had a task accepted since this was last cleared.
    served: Mutex<BTreeSet<u32>>,
    /// Tasks that ended in any other way, by state and reason: how many, and what one of them said.
    failures: Mutex<BTreeMap<String, (u64, String)>>,
    pub failed_calls: AtomicU64,
    /// While this is set, new frameworks each run one task.
    pub is_probing: AtomicBool,
    pub open_probes: AtomicU64,
    /// In seconds: from a probe's `subscribe` to its final update, less its task's own time.
    pub overheads: Recorder,
}

pub struct Load {
    pub tally: Arc<Tally>,
    stop: oneshot::Sender<()>,
    thread: JoinHandle<Result<()>>,
}

impl Load {
    pub fn start(connection: &Connection, plan: Plan) -> Result<Self> {
        let (tally, (stop, stopped)) = (Arc::<Tally>::default(), oneshot::channel());
        let (connection, counts) = (connection.clone(), tally.clone());
        let thread = thread::Builder::new().name(THREAD.into()).spawn(move || {
            runtime()?.block_on(async {
                let ran = run(Client::connect(&connection).await?, plan, counts);
                tokio::select! { failure = ran => failure, _ = stopped => Ok(()) }
            })
        })?;
        Ok(Self { tally, stop, thread })
    }

    pub fn has_failed(&self) -> bool {
        self.thread.is_finished()
    }

    pub fn stop(self) -> Result<()> {
        drop(self.stop);
        self.thread.join().map_err(|_| anyhow!("the frameworks have panicked"))?
    }
}

async fn run(client: Client, plan: Plan, tally: Arc<Tally>) -> Result<()> {
    let (mut running, mut subscribed) = (JoinSet::new(), Vec::new());
    for number in 0..plan.frameworks {
        let random = fastrand::Rng::with_seed(number.into());
        let (launcher, mut how) =
            (Launcher { plan, number, random, launched: 0 }, Subscribe::new());
        if plan.is_mixed {
            let mut role = SetRole::new(format!("load-{number}").parse()?);
            how.preemptible = number % 10 == 1;
            role.guarantee = Some(format!("cpus={}", plan.under_way / 2).parse()?);
            if !how.preemptible {
                role.limit = Some(format!("cpus={}", plan.under_way).parse()?);
            }
            client.set_role(&role).await?;
            how.roles.push(role.name);
        }
        subscribed
            .push((client.subscribe(format!("load-{number}").parse()?, &how).await?, launcher));
    }
    for ((framework, events), launcher) in subscribed {
        running.spawn(keep_launching(framework, events, launcher, tally.clone()));
    }
    let (mut ticks, mut probes) = (interval(PROBE_EVERY), 0);
    loop {
        tokio::select! {
            Some(ended) = running.join_next() => ended??,
            _ = ticks.tick() => if tally.is_probing.load(Relaxed) {
                probes += 1;
                tally.open_probes.fetch_add(1, Relaxed);
                running.spawn(probe(client.clone(), probes, tally.clone()));
            }
        }
    }
}

fn slot() -> Resources {
    Resources::new(Milli::ONE, 1024)
}

fn demand(count: u32) -> Result<Demand> {
    let (mut demand, mut want) = (Demand::new(), Want::new("slots".parse()?, slot()));
    want.count = Some(count);
    demand.wants.push(want);
    Ok(demand)
}

fn task(number: u64, offer: &Offer, secs: f64) -> Result<Task> {
    let command = vec!["sleep".into(), format!("{secs:.3}")];
    let mut task = Task::new(number.to_string().parse()?, command, slot());
    task.offer = Some(offer.id.clone());
    Ok(task)
}

struct Launcher {
    plan: Plan,
    number: u32,
    random: fastrand::Rng,
    launched: u64,
}

impl Launcher {
    fn runs_gangs(&self) -> bool {
        self.plan.is_mixed && self.number.is_multiple_of(10)
    }

    fn demand(&self) -> Result<Demand> {
        if !self.runs_gangs() {
            return demand(self.plan.wants);
        }
        let mut gangs = Demand::new();
        for number in 0..self.plan.under_way / GANG {
            let mut want = Want::new(format!("gang-{number}").parse()?, slot());
            (want.count, want.gang) = (Some(GANG), true);
            gangs.wants.push(want);
        }
        Ok(gangs)
    }

    /// One for each gang, whose members end together.
    fn accepts(&mut self, offers: &[Offer]) -> Result<Vec<Accept>> {
        let calls: Vec<_> = match self.runs_gangs() {
            true => offers.chunk_by(|a, b| a.want == b.want).collect(),
            false => offers.chunks(TASKS_AT_ONCE / 2).collect(),
        };
        calls.into_iter().map(|offers| self.accept(offers)).collect()
    }

    fn accept(&mut self, offers: &[Offer]) -> Result<Accept> {
        let (mut accept, shared) = (Accept::new(), self.runs_gangs().then(|| self.next_length()));
        for offer in offers {
            accept.offers.push(offer.id.clone());
            for _ in 0..offer.slots.unwrap_or(0) {
                self.launched += 1;
                let secs = shared.unwrap_or_else(|| self.next_length());
                accept.tasks.push(task(self.launched, offer, secs)?);
            }
        }
        Ok(accept)
    }

    fn next_length(&mut self) -> f64 {
        let normal = (0..12).map(|_| self.random.f64()).sum::<f64>() - 6.0;
        let is_under_way = self.launched <= self.plan.under_way.into();
        let left = if is_under_way { self.random.f64() } else { 1.0 };
        (self.plan.task_secs * (1.0 + normal / 3.0)).max(0.0) * left
    }
}

async fn keep_launching(
    framework: Framework,
    events: Events,
    mut launcher: Launcher,
    tally: Arc<Tally>,
) -> Result<()> {
    framework.demand(&launcher.demand()?).await?;
    let (mut events, mut beats) = (events.ready_chunks(EVENTS_AT_ONCE), interval(HEARTBEAT_EVERY));
    loop {
        let chunk = tokio::select! {
            chunk = events.next() => chunk.ok_or_else(|| anyhow!("a framework was taken over"))?,
            _ = beats.tick() => {
                tally.outcome(framework.heartbeat().await)?;
                continue;
            }
        };
        let (mut offers, mut updates) = (Vec::new(), Vec::new());
        for envelope in chunk {
            match envelope?.event {
                Event::Offers(more) => offers.extend(more),
                Event::Updates(more) => updates.extend(more),
                _ => {}
            }
        }
        let accepting = async {
            for accept in launcher.accepts(&offers)? {
                let reply = tally.outcome(framework.accept(&accept).await)?;
                let accepted = reply.map_or(0, |it| it.body.accepted.len() as u64);
                tally.accepted.fetch_add(accepted, Relaxed);
                tally.served().extend((accepted > 0).then_some(launcher.number));
            }
            Ok(())
        };
        tokio::try_join!(accepting, acknowledge(&framework, updates, &tally))?;
    }
}

async fn acknowledge(framework: &Framework, mut updates: Vec<Update>, tally: &Tally) -> Result<()> {
    let unreachable = updates.iter().filter(|it| it.state == TaskState::Unreachable).count();
    tally.unreachable.fetch_add(unreachable as u64, Relaxed);
    updates.retain(|update| update.is_final);
    // A final update is repeated until it is acknowledged, and counts once.
    updates.sort_by(|a, b| a.task.cmp(&b.task));
    updates.dedup_by(|a, b| a.task == b.task);
    for updates in updates.chunks(TASKS_AT_ONCE) {
        let mut ack = Ack::new();
        ack.updates =
            updates.iter().map(|it| UpdateRef::new(it.task.clone(), it.version)).collect();
        if tally.outcome(framework.ack(&ack).await)?.is_some() {
            updates.iter().for_each(|update| tally.count_end(update));
        }
    }
    Ok(())
}

impl Tally {
    pub fn served(&self) -> MutexGuard<'_, BTreeSet<u32>> {
        self.served.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn count_end(&self, update: &Update) {
        if let TaskState::Finished | TaskState::Preempted = update.state {
            let has_finished = update.state == TaskState::Finished;
            (if has_finished { &self.finished } else { &self.preempted }).fetch_add(1, Relaxed);
            return;
        }
        let reason = update.reason.as_ref().map_or("no reason", |reason| reason.as_str());
        let mut failures = self.failures.lock().unwrap_or_else(PoisonError::into_inner);
        let kind = failures.entry(format!("{}, {reason}", update.state));
        kind.or_insert_with(|| (0, update.message.clone())).0 += 1;
    }

    /// How many tasks have not finished since the last call. It prints how they ended.
    pub fn take_failures(&self) -> u64 {
        let mut failures = self.failures.lock().unwrap_or_else(PoisonError::into_inner);
        let shown = std::mem::take(&mut *failures).into_iter().map(|(kind, (count, message))| {
            eprintln!("  {count} tasks ended as {kind}, such as: {message}");
            count
        });
        shown.sum()
    }

    /// Counts a call that a failover has spoilt. Any other failure ends the benchmark.
    fn outcome<T>(&self, outcome: Result<T, Error>) -> Result<Option<T>> {
        use bus_schema::v1::Code::OutcomeUnknown;
        match outcome {
            Err(error) if error.is_transient() || error.code() == Some(OutcomeUnknown) => {
                self.failed_calls.fetch_add(1, Relaxed);
                Ok(None)
            }
            outcome => Ok(Some(outcome?)),
        }
    }
}

async fn probe(client: Client, number: u64, tally: Arc<Tally>) -> Result<()> {
    let began = Instant::now();
    let (framework, mut events) =
        client.subscribe(format!("probe-{number}").parse()?, &Subscribe::new()).await?;
    framework.demand(&demand(1)?).await?;
    let mut story = vec![format!("its demand was answered after {:.1?}", began.elapsed())];
    let tell = |what: String| story.push(format!("{what} after {:.1?}", began.elapsed()));
    let ran = timeout(PROBE_PATIENCE, run_one_task(&framework, &mut events, tell)).await;
    ran.with_context(|| format!("a new framework's task did not end: {}", story.join(", ")))??;
    tally.overheads.add(began.elapsed().saturating_sub(PROBE_TASK).as_secs_f64());
    framework.teardown().await?;
    tally.open_probes.fetch_sub(1, Relaxed);
    Ok(())
}

async fn run_one_task(
    framework: &Framework,
    events: &mut Events,
    mut tell: impl FnMut(String),
) -> Result<()> {
    while let Some(envelope) = events.next().await {
        match envelope?.event {
            Event::Offers(offers) => {
                // Those that came before its demand have been rescinded.
                for offer in offers.into_iter().filter(|offer| offer.want.is_some()) {
                    let mut accept = Accept::new();
                    accept.tasks.push(task(0, &offer, PROBE_TASK.as_secs_f64())?);
                    accept.offers.push(offer.id);
                    tell("an offer came".into());
                    let reply = framework.accept(&accept).await?.body;
                    tell(
                        reply.rejected.first().map_or("accepted".into(), |it| it.code.to_string()),
                    );
                }
            }
            Event::Rescind(it) => tell(format!("{} rescinded as {}", it.offers.len(), it.reason)),
            Event::Updates(updates) => {
                updates.iter().for_each(|update| tell(update.state.to_string()));
                if let Some(end) = updates.iter().find(|update| update.is_final) {
                    ensure!(end.state == TaskState::Finished, "a probe ended as {end:?}");
                    return Ok(());
                }
            }
            _ => {}
        }
    }
    bail!("a probe was taken over")
}
