//! Connects the [`Books`] to the proxies, the stream, the store and the shards.

use std::collections::VecDeque;

use actix::{
    Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, MailboxError, Message,
    MessageResult, WrapFuture,
};
use bus_schema::internal::timing::ACCOUNT_EVERY;
use bus_schema::internal::{Epoch, PastUse, Post, Time, ToShard};
use bus_schema::{FrameworkId, Seconds};
use serde::{Deserialize, Serialize};
use tender_runtime::{RuntimeError, ServerContext, Service, Tick};
use tracing::warn;

use crate::books::Balance;
use crate::{Books, Record, RunTimes, stream};

pub const KEY: &str = "accounts";
/// A successor reads the records since the last checkpoint, so these bound its start.
const CHECKPOINT_EVERY: Seconds = Seconds::new(600);
const CHECKPOINT_AFTER_RECORDS: usize = 20_000;
/// It also reads so many from before that, since an end that is not acknowledged is told again.
const RECORDS_RECALLED: usize = 20_000;
/// While JetStream is away, so many records are kept for it.
const MAX_UNWRITTEN: usize = 200_000;
/// Beyond this, acks do not wait for it, or the agents would fill up and take no more tasks.
const MAX_HELD_ACKS: usize = 20_000;
const WRITTEN_AT_ONCE: usize = 50_000;
/// Past use that has more rows is sent less often.
const ROWS_A_SECOND: u64 = 500;

#[derive(Default, Serialize, Deserialize)]
struct Checkpoint {
    /// The balance holds the stream's records up to here.
    sequence: u64,
    /// Ends after this one may still be told again.
    recalled_after: u64,
    balance: Balance,
}

/// The latest writes, oldest first: the sequence before each, and how many records it had.
#[derive(Default)]
struct Recent {
    writes: VecDeque<(u64, usize)>,
    records: usize,
}

impl Recent {
    fn push(&mut self, after: u64, records: usize) {
        self.writes.push_back((after, records));
        self.records += records;
        while let Some((_, oldest)) =
            self.writes.pop_front_if(|it| self.records - it.1 >= RECORDS_RECALLED)
        {
            self.records -= oldest;
        }
    }
}

struct Accountant {
    server: ServerContext,
    epoch: Epoch,
    books: Books,
    unwritten: Vec<Record>,
    /// Acks for the agents, which keep each end until then.
    after_writing: Vec<Post>,
    is_writing: bool,
    has_failed: bool,
    last_sequence: u64,
    recent: Recent,
    next_checkpoint: Time,
    records_since_checkpoint: usize,
    next_news: Time,
    /// The shards may have been told of some use.
    has_told: bool,
}

/// The way to the accounts, for others under the same lease.
#[derive(Clone)]
pub struct Accounts(Addr<Accountant>);

/// Reads what has been used so far, and keeps the accounts for as long as `service` lives.
pub async fn start(
    service: &mut Service,
    server: ServerContext,
    epoch: Epoch,
    half_life: Seconds,
) -> Result<Accounts, RuntimeError> {
    let checkpoint: Checkpoint = server.store.get(KEY).await?.unwrap_or_default();
    let now = server.clock.now();
    let mut books = Books::restore(now, half_life, checkpoint.balance);
    let (mut recent, mut replayed) = (Recent::default(), 0);
    let take = |sequence: u64, records: Vec<Record>| {
        recent.push(sequence - 1, records.len());
        // Only a proxy can say that an attempt still runs.
        for record in records.iter().filter(|record| record.end.is_some()) {
            if sequence <= checkpoint.sequence {
                books.remember_end(record.launch);
            } else {
                replayed += usize::from(books.enter(record));
            }
        }
    };
    let last_sequence =
        stream::read_after(&server.jetstream, checkpoint.recalled_after, take).await?;
    // If the stream was lost, the checkpoint would hide the records of the new one.
    let is_outdated = checkpoint.sequence > last_sequence;
    let accountant = Accountant {
        server,
        epoch,
        books,
        unwritten: Vec::new(),
        after_writing: Vec::new(),
        is_writing: false,
        has_failed: false,
        last_sequence,
        recent,
        next_checkpoint: now,
        records_since_checkpoint: replayed + usize::from(is_outdated),
        next_news: now,
        has_told: true,
    }
    .start();
    service.tick(ACCOUNT_EVERY.into(), accountant.clone().recipient());
    Ok(Accounts(accountant))
}

impl Accounts {
    /// `then` is posted once these and all earlier records are stored.
    pub fn enter(&self, records: Vec<Record>, then: Vec<Post>) {
        self.0.do_send(Order::Enter(records, then));
    }

    pub fn set_half_life(&self, half_life: Seconds) {
        self.0.do_send(Order::SetHalfLife(half_life));
    }

    pub async fn past_use(&self) -> Result<PastUse, MailboxError> {
        self.0.send(GetPastUse).await
    }

    /// What this framework's proxy begins its forecasts from.
    pub async fn run_times(self, framework: FrameworkId) -> Result<RunTimes, MailboxError> {
        self.0.send(GetRunTimes(framework)).await
    }
}

impl Accountant {
    fn tell_shards(&mut self, now: Time) {
        if now < self.next_news {
            return;
        }
        let past = self.books.past_use(self.epoch);
        self.next_news = now + Seconds::new(past.rows.len() as u64 / ROWS_A_SECOND);
        if std::mem::replace(&mut self.has_told, !past.rows.is_empty()) || self.has_told {
            self.server.bus.post(Post::AllShards(ToShard::PastUse(past)));
        }
    }

    fn write(&mut self, now: Time, ctx: &mut Context<Self>) {
        let count = self.unwritten.len().min(WRITTEN_AT_ONCE);
        let records: Vec<_> = self.unwritten.drain(..count).collect();
        let is_all = self.unwritten.is_empty();
        let acks = if is_all { std::mem::take(&mut self.after_writing) } else { Vec::new() };
        let is_due = self.records_since_checkpoint >= CHECKPOINT_AFTER_RECORDS
            || (self.records_since_checkpoint > 0 && now >= self.next_checkpoint);
        // Now the books hold just what the stream will, once these records are in it.
        let balance = (is_due && is_all).then(|| self.books.balance());
        let jetstream = self.server.jetstream.clone();
        let writing = async move { (stream::append(&jetstream, &records).await, records) };
        self.is_writing = true;
        ctx.spawn(writing.into_actor(self).map(move |(written, records), actor, ctx| {
            actor.is_writing = false;
            match written {
                Ok(sequence) => {
                    acks.into_iter().for_each(|post| actor.server.bus.post(post));
                    actor.on_written(sequence, records.len());
                    balance.into_iter().for_each(|balance| actor.store(now, balance, ctx));
                }
                Err(error) => actor.on_failure(&error, records, acks),
            }
        }));
    }

    fn on_written(&mut self, last: Option<u64>, records: usize) {
        self.has_failed = false;
        let Some(last) = last else { return };
        if last <= self.last_sequence {
            // The stream was lost and made anew.
            self.recent = Recent::default();
            self.last_sequence = 0;
            self.records_since_checkpoint = CHECKPOINT_AFTER_RECORDS;
        }
        self.recent.push(std::mem::replace(&mut self.last_sequence, last), records);
    }

    fn on_failure(&mut self, error: &RuntimeError, records: Vec<Record>, acks: Vec<Post>) {
        self.unwritten.splice(..0, records);
        self.after_writing.extend(acks);
        if self.after_writing.len().max(self.unwritten.len()) > MAX_HELD_ACKS {
            self.after_writing.drain(..).for_each(|post| self.server.bus.post(post));
        }
        let lost = self.unwritten.len().saturating_sub(MAX_UNWRITTEN);
        self.unwritten.drain(..lost);
        if !std::mem::replace(&mut self.has_failed, true) || lost > 0 {
            warn!(%error, lost, "attempts are not yet in the accounts, and will be tried again");
        }
    }

    fn store(&mut self, now: Time, balance: Balance, ctx: &mut Context<Self>) {
        let sequence = self.last_sequence;
        let recalled_after = self.recent.writes.front().map_or(sequence, |&(after, _)| after);
        self.next_checkpoint = now + CHECKPOINT_EVERY;
        self.records_since_checkpoint = self.unwritten.len();
        let store = self.server.store.clone();
        let storing = async move {
            if let Err(error) =
                store.put(KEY, &Checkpoint { sequence, recalled_after, balance }).await
            {
                warn!(%error, "the sums of past use are not stored, so a successor will read more records");
            }
        };
        ctx.spawn(storing.into_actor(self));
    }
}

impl Actor for Accountant {
    type Context = Context<Self>;
}

impl Handler<Tick> for Accountant {
    type Result = ();

    fn handle(&mut self, _: Tick, ctx: &mut Context<Self>) {
        let now = self.server.clock.now();
        self.books.advance(now);
        self.tell_shards(now);
        if !self.is_writing {
            self.write(now, ctx);
        }
    }
}

enum Order {
    Enter(Vec<Record>, Vec<Post>),
    SetHalfLife(Seconds),
}

impl Message for Order {
    type Result = ();
}

impl Handler<Order> for Accountant {
    type Result = ();

    fn handle(&mut self, order: Order, _: &mut Context<Self>) {
        match order {
            Order::SetHalfLife(half_life) => self.books.set_half_life(half_life),
            Order::Enter(mut records, then) => {
                records.retain(|record| self.books.enter(record));
                self.records_since_checkpoint += records.len();
                self.unwritten.extend(records);
                self.after_writing.extend(then);
            }
        }
    }
}

struct GetPastUse;

impl Message for GetPastUse {
    type Result = PastUse;
}

impl Handler<GetPastUse> for Accountant {
    type Result = MessageResult<GetPastUse>;

    fn handle(&mut self, _: GetPastUse, _: &mut Context<Self>) -> Self::Result {
        self.books.advance(self.server.clock.now());
        MessageResult(self.books.past_use(self.epoch))
    }
}

struct GetRunTimes(FrameworkId);

impl Message for GetRunTimes {
    type Result = RunTimes;
}

impl Handler<GetRunTimes> for Accountant {
    type Result = MessageResult<GetRunTimes>;

    fn handle(&mut self, GetRunTimes(id): GetRunTimes, _: &mut Context<Self>) -> Self::Result {
        let all = self.books.run_times();
        MessageResult(if id.is_batch() { all.clone() } else { all.of_user(&id.user) })
    }
}
