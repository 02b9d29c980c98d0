//! A framework that is kept alive, and told the truth about its tasks, whatever happens to the servers.

mod session;
mod tracker;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bus_schema::v1::{
    Accept, Accepted, Code, Decline, Demanded, Explain, Explanation, Kill, Offer, Problem, Rescind,
    Roles, Subscribe, Task, Update, Want,
};
use bus_schema::{FrameworkId, FrameworkName, TaskId};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::JoinHandle;

use self::session::{Answer, Order, Session};
use self::tracker::Tracker;
use crate::{Client, Error};

const ORDERS_WAITING: usize = 64;

#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct DriverSettings {
    pub subscribe: Subscribe,
    /// Get offers of whatever is free, until the first [`Driver::demand`] or [`Driver::queue`].
    pub classic_offers: bool,
    /// Leave final updates to [`Driver::ack`]. Otherwise each is acknowledged when you next call
    /// [`Driver::next`], and so after you have dealt with it.
    pub manual_acks: bool,
    /// How long the cluster may fail to answer before the driver stops; an hour unless changed.
    pub patience: Duration,
}

impl Default for DriverSettings {
    fn default() -> Self {
        Self {
            subscribe: Subscribe::new(),
            classic_offers: false,
            manual_acks: false,
            patience: Duration::from_secs(3600),
        }
    }
}

/// What a [`Driver`] has to tell.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Notice {
    /// Accept or decline them. Those for queued tasks are not shown.
    Offers(Vec<Offer>),
    Rescind(Rescind),
    /// A task has changed. Each run of a task has one final update.
    Update(Box<Update>),
    /// From the reply to any call.
    Warning(Problem),
    /// The cluster has stopped answering. Calls wait, and tasks run on.
    Outage(Error),
    /// It answers again.
    Restored,
}

/// A subscribed framework. In the background it sends heartbeats, repeats calls that got no answer,
/// reconciles after lost events and failovers, and subscribes again if the cluster has forgotten it.
///
/// Once it has stopped, every method returns the cause: `stale_session` if another process took over
/// the name. Dropping it leaves its tasks running, for `failover_secs`.
#[derive(Debug)]
pub struct Driver {
    id: FrameworkId,
    shared: Arc<Shared>,
    orders: mpsc::Sender<Order>,
    background: JoinHandle<()>,
}

#[derive(Debug)]
struct Shared {
    tracker: Mutex<Tracker>,
    /// The ledger may have something for the framework.
    news: Notify,
    /// It may have something for the cluster.
    chores: Notify,
}

impl Shared {
    fn tracker(&self) -> MutexGuard<'_, Tracker> {
        self.tracker.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Tracker) -> T) -> T {
        let outcome = change(&mut self.tracker());
        self.news.notify_waiters();
        self.chores.notify_one();
        outcome
    }
}

impl Client {
    /// Takes over the name. The tasks that it already has come as updates.
    pub async fn driver(
        &self,
        name: FrameworkName,
        settings: DriverSettings,
    ) -> Result<Driver, Error> {
        let first = self.subscribe(name, &settings.subscribe).await?;
        let tracker = Mutex::new(Tracker::new(&settings));
        let shared = Arc::new(Shared { tracker, news: Notify::new(), chores: Notify::new() });
        let (id, (orders, inbox)) = (first.0.id().clone(), mpsc::channel(ORDERS_WAITING));
        let session = Session::new(self.clone(), settings, shared.clone(), inbox);
        Ok(Driver { id, shared, orders, background: tokio::spawn(session.run(first)) })
    }
}

impl Driver {
    pub fn id(&self) -> &FrameworkId {
        &self.id
    }

    /// Dropping the future loses nothing.
    pub async fn next(&self) -> Result<Notice, Error> {
        loop {
            let news = self.shared.news.notified();
            let notice = self.shared.tracker().next_notice()?;
            self.shared.chores.notify_one();
            match notice {
                Some(notice) => return Ok(notice),
                None => news.await,
            }
        }
    }

    /// Tasks that are queued or live, or whose final update [`Driver::next`] has yet to return.
    pub fn unfinished(&self) -> usize {
        self.shared.tracker().unfinished()
    }

    /// Runs each of these tasks once, in this order, at most `want.count` at a time if that is set.
    /// The driver declares the want, lowers its count as they end and answers its offers.
    ///
    /// A task that never started is launched again; one that is refused ends as `failed`. Queueing
    /// under the same want id adds to its tasks. Queueing an id whose final update you have seen
    /// acknowledges that, and runs it again; an id that is live is followed, and not run twice.
    pub async fn queue(
        &self,
        want: Want,
        tasks: impl IntoIterator<Item = Task>,
    ) -> Result<(), Error> {
        self.enqueue(want, tasks.into_iter().collect(), false).await
    }

    /// As [`Driver::queue`], for tasks that an earlier process of this name may have launched. Each
    /// waits until every agent has denied knowing it, so none runs twice even if its agent is away.
    /// Leave out those whose final update that process dealt with.
    pub async fn resume(
        &self,
        want: Want,
        tasks: impl IntoIterator<Item = Task>,
    ) -> Result<(), Error> {
        self.enqueue(want, tasks.into_iter().collect(), true).await
    }

    async fn enqueue(&self, want: Want, tasks: Vec<Task>, resumed: bool) -> Result<(), Error> {
        self.order(|answer| Order::Queue { want: Box::new(want), tasks, resumed, answer }).await
    }

    /// Replaces the wants whose offers you answer yourself. When a task ends for good, lower its
    /// want's count before the next [`Driver::next`] or [`Driver::ack`].
    pub async fn demand(&self, wants: Vec<Want>) -> Result<Demanded, Error> {
        self.order(|answer| Order::Demand(wants, answer)).await
    }

    /// Every task in `accepted` gets a final update. If a failover hid the outcome, the tasks count
    /// as accepted, and those that never started end as `lost`.
    pub async fn accept(&self, accept: Accept) -> Result<Accepted, Error> {
        self.shared.change(|tracker| accept.task_ids().for_each(|task| tracker.ack(task)));
        self.order(|answer| Order::Accept(accept, answer)).await
    }

    pub async fn decline(&self, decline: Decline) -> Result<(), Error> {
        self.order(|answer| Order::Decline(decline, answer)).await
    }

    pub async fn suppress(&self, roles: Roles) -> Result<(), Error> {
        self.order(|answer| Order::Suppress(roles, true, answer)).await
    }

    pub async fn revive(&self, roles: Roles) -> Result<(), Error> {
        self.order(|answer| Order::Suppress(roles, false, answer)).await
    }

    /// It is repeated after a failover. A task that is still queued ends as `killed` at once.
    pub async fn kill(&self, kill: Kill) -> Result<(), Error> {
        self.order(|answer| Order::Kill(kill, answer)).await
    }

    pub async fn explain(&self, explain: Explain) -> Result<Explanation, Error> {
        self.order(|answer| Order::Explain(explain, answer)).await
    }

    /// Acknowledges this task's final update, if [`Driver::next`] has returned one.
    pub fn ack(&self, task: &TaskId) {
        self.shared.change(|tracker| tracker.ack(task));
    }

    /// Asks for an update of each of these tasks, changed or not; empty means all that are known.
    /// Name here the tasks that an earlier process accepted: those that are gone end as `lost`.
    pub fn reconcile(&self, tasks: Vec<TaskId>) {
        self.shared.change(|tracker| tracker.reconcile(tasks));
    }

    /// Sends what acknowledgements are due and stops, leaving the tasks for a later process.
    pub async fn close(&self) -> Result<(), Error> {
        self.shared.change(Tracker::ack_last_told);
        self.order(|answer| Order::Stop { teardown: false, answer }).await
    }

    /// Kills its tasks, has the cluster forget it, and stops.
    pub async fn teardown(&self) -> Result<(), Error> {
        self.order(|answer| Order::Stop { teardown: true, answer }).await
    }

    async fn order<T>(&self, order: impl FnOnce(Answer<T>) -> Order) -> Result<T, Error> {
        let (answer, answered) = oneshot::channel();
        if self.orders.send(order(answer)).await.is_ok()
            && let Ok(outcome) = answered.await
        {
            return outcome;
        }
        Err(self.shared.tracker().stopped.clone().unwrap_or_else(closed))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.background.abort();
    }
}

fn closed() -> Error {
    Problem::new(Code::NotSubscribed, "this driver has been closed: start another").into()
}
