//! The process that runs every framework's proxy.

use std::collections::{BTreeMap, VecDeque};

use bus_schema::internal::timing::ACCOUNT_EVERY;
use bus_schema::internal::{Epoch, Post, Time, ToShard};
use bus_schema::v1::Verb;
use bus_schema::{FrameworkId, Seconds};
use serde_json::json;
use tender_accounting::Books;
use tender_framework_proxy::{self as proxy, Effect, Input, Proxy, Record, RecordWriter};

use super::cluster::{Cluster, Happening};
use super::network::{Call, Message, Party};
use super::servers::{Actor, Duty, Store};

const HALF_LIFE: Seconds = Seconds::new(60);

/// Who has called, the number of the call, and its verb.
type Caller = (Party, u64, Verb);

#[derive(Default)]
pub struct ProxyServer {
    pub proxies: BTreeMap<FrameworkId, Proxy>,
    epoch: Epoch,
    /// A successor begins with none, so shares also jump.
    books: Option<Box<Books>>,
    after_accounting: Vec<Post>,
    next_accounting: Time,
    writers: BTreeMap<FrameworkId, RecordWriter<Caller>>,
    /// What is on its way to the store, which takes it in this order.
    writing: VecDeque<(FrameworkId, Option<Record>)>,
}

impl ProxyServer {
    fn books(&mut self) -> &mut Books {
        self.books.get_or_insert_with(|| Books::new(self.next_accounting, HALF_LIFE).into())
    }

    /// What the accountant posts, if that is due.
    fn account(&mut self, now: Time) -> Vec<Post> {
        if now < self.next_accounting {
            return Vec::new();
        }
        self.next_accounting = now + ACCOUNT_EVERY;
        let epoch = self.epoch;
        self.books().advance(now);
        let past = Post::AllShards(ToShard::PastUse(self.books().past_use(epoch)));
        self.after_accounting.drain(..).chain([past]).collect()
    }

    fn writer(&mut self, id: &FrameworkId) -> &mut RecordWriter<Caller> {
        self.writers.entry(id.clone()).or_insert_with(|| RecordWriter::new(id))
    }

    pub fn restore(store: &Store, shards: u16, now: Time, epoch: Epoch) -> Self {
        let restore = |(id, record): (FrameworkId, Record)| {
            (id.clone(), Proxy::restore(id, shards, now, record).under_lease(epoch))
        };
        Self {
            proxies: store.frameworks.clone().into_iter().map(restore).collect(),
            epoch,
            next_accounting: now,
            ..Self::default()
        }
    }
}

impl Cluster {
    pub(super) fn step_proxies(&mut self, at: usize, happening: Happening) {
        let (party, clock) = (Party::Server(at), self.clock_of(at));
        let is_post =
            matches!(&happening, Happening::Arrival(it) if matches!(**it, Message::Post(_)));
        let queued = if is_post { self.posts_queued_for(party) } else { Vec::new() };
        if let Actor::Proxies(server) = &mut self.servers[at].actor {
            server.account(clock).into_iter().for_each(|post| self.post(party, post));
        }
        let Actor::Proxies(server) = &mut self.servers[at].actor else { return };
        let mut steps = Vec::new();
        match happening {
            Happening::Arrival(message) => match *message {
                Message::Post(first) => {
                    let mut inputs: BTreeMap<FrameworkId, Vec<Input>> = BTreeMap::new();
                    for post in [first].into_iter().chain(queued) {
                        if let Post::Proxy(id, message) = post {
                            inputs.entry(id).or_default().push(Input::Message(message));
                        }
                    }
                    for (id, inputs) in inputs {
                        let effects =
                            server.proxies.get_mut(&id).map(|it| it.handle_all(clock, inputs));
                        steps.extend(effects.map(|effects| (id, effects)));
                    }
                }
                Message::Call(call) => return self.take_call(at, call),
                _ => {}
            },
            Happening::Written => {
                let Some((id, record)) = server.writing.pop_front() else { return };
                let replies = server.writer(&id).end_write(None);
                match record {
                    Some(record) => self.store.frameworks.insert(id, record),
                    None => self.store.frameworks.remove(&id),
                };
                for ((to, number, verb), reply) in replies {
                    self.send(party, vec![to], &Message::Reply(number, verb, Ok(json!(reply))));
                }
            }
            _ => {
                let connected = self.network.is_connected(party, self.now);
                for (id, proxy) in
                    server.proxies.iter_mut().filter(|(_, it)| it.next_tick() <= clock)
                {
                    steps.push((id.clone(), proxy.handle(clock, Input::Tick { connected })));
                }
            }
        }
        steps.into_iter().for_each(|(id, effects)| self.carry_out_for_proxy(at, &id, effects));
        self.save_records(at);
    }

    fn take_call(&mut self, at: usize, call: Call) {
        let (Call { from, number, framework: id, session, verb, body }, clock) =
            (call, self.clock_of(at));
        let Actor::Proxies(server) = &mut self.servers[at].actor else { return };
        if verb == Verb::Subscribe {
            server.proxies.entry(id.clone()).or_insert_with(|| {
                Proxy::new(id.clone(), self.shards, clock).under_lease(server.epoch)
            });
        }
        let (body, session) = (body.to_string(), session.map(|it| it.to_string()));
        let call = proxy::Call {
            verb: verb.clone(),
            body: body.as_bytes(),
            session: session.as_deref(),
            traceparent: None,
        };
        let (outcome, effects) = match server.proxies.get_mut(&id) {
            Some(proxy) => proxy.call(clock, call),
            None => (Err(Proxy::not_subscribed(&id)), Vec::new()),
        };
        let at_once = match outcome {
            Ok(reply) => {
                let caller = (from, number, verb.clone());
                server
                    .writer(&id)
                    .hold(clock, &verb, &effects, caller, reply)
                    .map(|(_, it)| Ok(json!(it)))
            }
            Err(problem) => Some(Err(problem)),
        };
        if let Some(outcome) = at_once {
            self.send(Party::Server(at), vec![from], &Message::Reply(number, verb, outcome));
        }
        self.carry_out_for_proxy(at, &id, effects);
        self.save_records(at);
    }

    fn carry_out_for_proxy(&mut self, at: usize, id: &FrameworkId, effects: Vec<Effect>) {
        for effect in effects {
            match effect {
                Effect::Post(post) => self.post(Party::Server(at), post),
                Effect::Event(envelope) => {
                    if self.holds_lease(at) {
                        self.referee.on_event(id, &envelope.event);
                    }
                    let mut to = self.servers_with(|duty| duty == Duty::Batch && id.is_batch());
                    to.extend(
                        self.frameworks.iter().position(|it| it.id == *id).map(Party::Framework),
                    );
                    self.send(Party::Server(at), to, &Message::Event(envelope));
                }
                Effect::Account(records, then) => {
                    if let Actor::Proxies(server) = &mut self.servers[at].actor {
                        records.iter().for_each(|record| _ = server.books().enter(record));
                        server.after_accounting.extend(then);
                    }
                }
                // The store is never lost here, so it has a successor, and may run on until it hears that.
                Effect::StepDown(_) => {}
                Effect::Store(record) => {
                    if let Actor::Proxies(server) = &mut self.servers[at].actor {
                        server.writer(id).store(record);
                    }
                }
            }
        }
    }

    fn save_records(&mut self, at: usize) {
        let clock = self.clock_of(at);
        let Actor::Proxies(server) = &mut self.servers[at].actor else { return };
        let before = server.writing.len();
        for (id, writer) in &mut server.writers {
            server.writing.extend(writer.begin_write(clock).map(|record| (id.clone(), record)));
        }
        for _ in before..server.writing.len() {
            self.begin_write(at);
        }
    }

    pub(super) fn call_proxy(&mut self, call: Call) {
        self.send(call.from, self.servers_with(|duty| duty == Duty::Proxies), &Message::Call(call));
    }
}
