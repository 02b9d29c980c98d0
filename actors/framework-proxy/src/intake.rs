//! Takes every framework's calls off the bus, and shuts out a flood that it cannot keep up with.
//!
//! One wildcard serves as a rule. But NATS queues, and at last drops, for a whole connection, so a
//! flood on the wildcard would bury all other calls. Then that connection is hung up. On a new one each
//! framework gets a subscription of its own, and the flooder a ration, beyond which NATS itself tells it
//! that nobody answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use actix::Addr;
use async_nats::Subscriber;
use bus_schema::v1::Verb;
use bus_schema::{FrameworkId, subject};
use futures_util::stream::SelectAll;
use futures_util::{FutureExt, StreamExt};
use tender_runtime::{Bus, Line, Request, RuntimeError};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{info, warn};

use crate::router::{Calls, ListProxies, ProxyRouter};

/// So many waiting calls are about half of what a subscription holds.
const FLOOD: usize = 30_000;
const LAG: Duration = Duration::from_millis(300);
const ECHO_LOST: Duration = Duration::from_secs(10);
const MAX_HEARD: usize = 100_000;
const RATION: u64 = 5000;
const RATION_PERIOD: Duration = Duration::from_secs(5);

pub struct Intake {
    bus: Bus,
    /// Calls have a connection to themselves.
    line: Line,
    router: Addr<ProxyRouter>,
    /// All subscriptions are in this queue group, so a call that two of them match comes once.
    group: String,
    calls: SelectAll<Subscriber>,
    echoes: Subscriber,
    echo_sent: Option<Instant>,
    /// During a flood: who has a subscription, and how much of its ration each flooder has used.
    heard: BTreeSet<FrameworkId>,
    flooders: BTreeMap<FrameworkId, u64>,
    next_ration: Instant,
}

fn failed(cause: impl std::fmt::Display) -> RuntimeError {
    RuntimeError::failed("take frameworks' calls", cause)
}

impl Intake {
    pub async fn open(bus: Bus, router: Addr<ProxyRouter>) -> Result<Self, RuntimeError> {
        let (group, calls, next_ration) =
            (bus.client().new_inbox(), SelectAll::new(), Instant::now());
        let (heard, flooders) = Default::default();
        let line = bus.open_line().await?;
        let echoes = line.client.subscribe(group.clone()).await.map_err(failed)?;
        let mut intake = Self {
            bus,
            line,
            router,
            group,
            calls,
            echoes,
            echo_sent: None,
            heard,
            flooders,
            next_ration,
        };
        intake.listen_afresh(true).await?;
        intake.settle().await?;
        Ok(intake)
    }

    pub async fn run(mut self) -> Result<(), RuntimeError> {
        loop {
            let heap = match self.flooders.is_empty() {
                true => self.next_heap().await?,
                false => timeout_at(self.next_ration, self.next_heap())
                    .await
                    .unwrap_or(Ok(Vec::new()))?,
            };
            let callers = heap.iter().filter(|_| !self.flooders.is_empty());
            let callers = callers.filter_map(|it| subject::parse_call(&it.subject).ok()).collect();
            let is_brimming = heap.len() >= FLOOD;
            // First, so that a newcomer is heard as soon as it is answered.
            self.keep_shield(callers).await?;
            if let Some(flooder) = self.router.send(Calls(heap)).await.map_err(failed)?
                && (is_brimming || self.is_behind().await?)
            {
                self.shut_out(flooder).await?;
            }
        }
    }

    /// Whether calls queue up in NATS, as a message to ourselves shows by being late.
    async fn is_behind(&mut self) -> Result<bool, RuntimeError> {
        while self.echoes.next().now_or_never().flatten().is_some() {
            self.echo_sent = None;
        }
        match self.echo_sent.map(|at| at.elapsed()) {
            Some(wait) if wait < ECHO_LOST => Ok(wait >= LAG),
            _ => {
                self.echo_sent = Some(Instant::now());
                self.line.client.publish(self.group.clone(), "".into()).await.map_err(failed)?;
                Ok(false)
            }
        }
    }

    /// All that wait, so that they are sorted into their queues however slowly those move.
    async fn next_heap(&mut self) -> Result<Vec<Request>, RuntimeError> {
        let first = self.calls.next().await.ok_or_else(|| failed("the subscription has ended"))?;
        let more = || tokio::task::unconstrained(self.calls.next()).now_or_never().flatten();
        Ok([first]
            .into_iter()
            .chain(std::iter::from_fn(more))
            .take(4 * FLOOD)
            .map(Request::from)
            .collect())
    }

    async fn shut_out(&mut self, flooder: FrameworkId) -> Result<(), RuntimeError> {
        self.echo_sent = None;
        // More than a ration can only be a flood of `subscribe`.
        let admits_newcomers = match self.flooders.get(&flooder) {
            Some(&used) if used <= 2 * RATION => return Ok(()),
            known => known.is_none(),
        };
        warn!(%flooder, "a framework floods the server, and gets {RATION} calls in {RATION_PERIOD:?}");
        self.flooders.insert(flooder, 0);
        self.line = self.bus.open_line().await?;
        self.echoes = self.line.client.subscribe(self.group.clone()).await.map_err(failed)?;
        self.listen_afresh(admits_newcomers).await
    }

    /// Waits until NATS has our subscriptions, since answers go by another connection. A flood can keep
    /// us from learning that, and a caller that is too early tries again.
    async fn settle(&mut self) -> Result<(), RuntimeError> {
        if !self.is_behind().await? && timeout(LAG, self.echoes.next()).await.is_ok() {
            self.echo_sent = None;
        }
        Ok(())
    }

    async fn keep_shield(&mut self, callers: Vec<(FrameworkId, Verb)>) -> Result<(), RuntimeError> {
        let heard = self.heard.len();
        for (id, verb) in callers {
            self.flooders.get_mut(&id).into_iter().for_each(|used| *used += 1);
            if verb == Verb::Subscribe {
                self.listen_to(&id).await?;
            }
        }
        if self.heard.len() > heard {
            self.settle().await?;
        }
        if self.flooders.is_empty() || Instant::now() < self.next_ration {
            return Ok(());
        }
        let calmed = self.flooders.extract_if(.., |_, used| *used < RATION);
        match calmed.inspect(|(flooder, _)| info!(%flooder, "its flood has ended")).count() {
            0 => self.deal_rations().await,
            _ => self.listen_afresh(true).await,
        }
    }

    /// Calls that are on their way to the old subscriptions are lost, as in a failover.
    async fn listen_afresh(&mut self, admits_newcomers: bool) -> Result<(), RuntimeError> {
        let _old = std::mem::take(&mut self.calls);
        self.heard.clear();
        if self.flooders.is_empty() {
            return self.subscribe(subject::CALLS.to_owned(), None).await;
        }
        if admits_newcomers {
            self.subscribe(subject::SUBSCRIBE_CALLS.to_owned(), None).await?;
        }
        let proxies = self.router.send(ListProxies { from: None }).await.map_err(failed)?;
        for id in proxies.into_iter().map(|(id, _)| id).chain([FrameworkId::batch()]) {
            self.listen_to(&id).await?;
        }
        self.deal_rations().await
    }

    async fn listen_to(&mut self, id: &FrameworkId) -> Result<(), RuntimeError> {
        let is_wanted = !self.flooders.is_empty() && !self.flooders.contains_key(id);
        if is_wanted && self.heard.len() < MAX_HEARD && self.heard.insert(id.clone()) {
            self.subscribe(subject::calls_of(id), None).await?;
        }
        Ok(())
    }

    async fn deal_rations(&mut self) -> Result<(), RuntimeError> {
        self.next_ration = Instant::now() + RATION_PERIOD;
        self.flooders.values_mut().for_each(|used| *used = 0);
        for subject in self.flooders.keys().map(subject::calls_of).collect::<Vec<_>>() {
            self.subscribe(subject, Some(RATION)).await?;
        }
        Ok(())
    }

    async fn subscribe(&mut self, subject: String, most: Option<u64>) -> Result<(), RuntimeError> {
        let subscribing = self.line.client.queue_subscribe(subject, self.group.clone());
        let mut calls = subscribing.await.map_err(failed)?;
        if let Some(most) = most {
            calls.unsubscribe_after(most).await.map_err(failed)?;
        }
        self.calls.push(calls);
        Ok(())
    }
}
