//! Serves users' requests in turns: next is whoever has had the least of the actor's time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use actix::Recipient;
use async_nats::Subscriber;
use bus_schema::internal::Directory;
use bus_schema::limits::{MAX_QUEUED_CALL_BYTES, MAX_QUEUED_REQUESTS};
use bus_schema::v1::{Code, Problem};
use bus_schema::{UserName, subject};
use futures_util::{FutureExt, StreamExt};
use tokio::sync::Notify;

use crate::throttle::Throttle;
use crate::{Bus, Clock, Request};

/// For a request's subject: how many such requests of one user may be open, served and not yet answered.
pub type MostOpen = fn(&str) -> usize;

/// So many are sorted into their lines between two turns.
const SORTED_AT_ONCE: usize = 16 * 1024;
/// Only where anyone can speak as anyone are there more.
const MAX_LINES: usize = 4096;

/// Goes with a request until its answer has left.
#[derive(Debug)]
pub(crate) struct Turn {
    open: Arc<AtomicUsize>,
    over: Arc<Notify>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.open.fetch_sub(1, Relaxed);
        self.over.notify_one();
    }
}

#[derive(Default)]
struct UserQueue {
    waiting: VecDeque<Request>,
    bytes: usize,
    open: Arc<AtomicUsize>,
    served_for: Duration,
}

/// Requests with another limit have another line, so that long waits keep nothing else waiting.
type LineKey = (Option<UserName>, usize);

pub(crate) struct Turns {
    bus: Bus,
    most_open: MostOpen,
    lines: BTreeMap<LineKey, UserQueue>,
    /// Of the line that was served last. One that was idle starts from here, and has saved nothing up.
    served_for: Duration,
    turn_over: Arc<Notify>,
    throttle: Throttle<Option<UserName>>,
    clock: Clock,
}

impl Turns {
    pub fn new(bus: Bus, most_open: MostOpen) -> Self {
        let (lines, served_for, turn_over, throttle) = Default::default();
        Self { bus, most_open, lines, served_for, turn_over, throttle, clock: Clock::start() }
    }

    /// Returns why it has ended.
    pub async fn serve(mut self, mut requests: Subscriber, to: Recipient<Request>) -> &'static str {
        loop {
            let ready = || tokio::task::unconstrained(requests.next()).now_or_never().flatten();
            std::iter::from_fn(ready).take(SORTED_AT_ONCE).for_each(|raw| self.join(raw.into()));
            if let Some((key, request)) = self.next() {
                let began = Instant::now();
                if to.send(request).await.is_err() {
                    return "its actor has stopped";
                }
                // The answer is encoded meanwhile, and the actor's timers and other messages get through.
                tokio::task::yield_now().await;
                self.lines.entry(key).and_modify(|line| line.served_for += began.elapsed());
                continue;
            }
            tokio::select! {
                raw = requests.next() => match raw {
                    Some(raw) => self.join(raw.into()),
                    None => return "its subscription to requests has ended",
                },
                () = self.turn_over.notified() => {}
            }
        }
    }

    fn join(&mut self, mut request: Request) {
        let user = subject::parse_caller(&request.subject).ok().map(|(user, _)| user);
        let key = (user, (self.most_open)(&request.subject));
        let has_room = match self.lines.get(&key) {
            Some(it) => it.waiting.len() < MAX_QUEUED_REQUESTS && it.bytes < MAX_QUEUED_CALL_BYTES,
            None => self.lines.len() < MAX_LINES,
        };
        if has_room {
            let line = self.lines.entry(key).or_default();
            line.served_for = line.served_for.max(self.served_for);
            line.bytes += request.payload.len();
            return line.waiting.push_back(request);
        }
        let message = "your requests come faster than they are answered: wait for replies";
        let problem = Problem::new(Code::TooFast, message);
        if self.throttle.may_refuse(self.clock.now(), &key.0, &problem) {
            let screened = request.screen(&Directory { enforced: true, ..Directory::default() });
            self.bus.refuse(&request.reply, screened.err().unwrap_or(problem));
        }
    }

    fn next(&mut self) -> Option<(LineKey, Request)> {
        self.lines.retain(|_, line| !line.waiting.is_empty() || line.open.load(Relaxed) > 0);
        let may_go = |((_, most), line): &(&LineKey, &mut UserQueue)| {
            !line.waiting.is_empty() && line.open.load(Relaxed) < *most
        };
        let (key, line) =
            self.lines.iter_mut().filter(may_go).min_by_key(|(_, it)| it.served_for)?;
        let mut request = line.waiting.pop_front()?;
        line.bytes -= request.payload.len();
        line.open.fetch_add(1, Relaxed);
        self.served_for = self.served_for.max(line.served_for);
        let turn = Turn { open: line.open.clone(), over: self.turn_over.clone() };
        request.reply.2 = Some(Arc::new(turn));
        Some((key.clone(), request))
    }
}
