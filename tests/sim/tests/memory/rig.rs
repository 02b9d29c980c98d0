//! The four cores wired together with nothing that keeps a record, so that any growth is theirs.

use std::collections::{BTreeMap, VecDeque};

use bus_schema::internal::{Epoch, Post, RoleTable, ShardId, ShardRun, Time};
use bus_schema::v1::{Event, JobSpec, Problem, Submit, Verb};
use bus_schema::{FrameworkId, Milli, Resources, Seconds};
use serde_json::{Value, json};
use tender_agent::core::{self as agent, Agent, Outcome, Progress, Saved, Settings};
use tender_allocator::{self as allocator, Allocator};
use tender_batch::core::{self as batch, Caller, Change, JobRequest};
use tender_framework_proxy::{self as proxy, Call, Proxy};
use tender_sim::{batch_wire, machine};

enum Step {
    Allocator(allocator::Input),
    Agent(agent::Input),
    Proxy(FrameworkId, proxy::Input),
    Batch(batch::Input<()>),
}

pub struct Rig {
    now: Time,
    allocator: Allocator,
    agent: Agent,
    journal: Saved,
    proxies: BTreeMap<FrameworkId, Proxy>,
    batch: batch::Core<()>,
    steps: VecDeque<Step>,
    /// Those made to any framework but batch.
    pub offers: Vec<String>,
    pub finished: u64,
}

impl Rig {
    pub fn new() -> Self {
        let (now, total) = (Time(1_800_000_000_000), Resources::new(Milli::whole(64), 1 << 20));
        let run = ShardRun { shard: ShardId::FIRST, epoch: Epoch(1), started: now };
        let settings =
            Settings { name: "a".parse().unwrap(), identity: 1, machine: machine("a", total, "") };
        let mut rig = Self {
            now,
            allocator: Allocator::new(run, 1, RoleTable::default(), 1),
            agent: Agent::start(now, settings, Saved::default()).0,
            journal: Saved::default(),
            proxies: BTreeMap::new(),
            batch: batch::Core::default(),
            steps: VecDeque::new(),
            offers: Vec::new(),
            finished: 0,
        };
        rig.pass(100);
        rig
    }

    /// Its tasks end as soon as they have started.
    pub fn submit(&mut self, tasks: u64) {
        let mut job = JobSpec::new(vec!["true".into()], Resources::new(Milli::ONE, 64));
        job.array = Some(format!("1-{tasks}").parse().unwrap());
        let from = Caller {
            is_in_job: false,
            user: "ann".parse().unwrap(),
            reply: (),
            warnings: Vec::new(),
            traceparent: None,
        };
        let request = JobRequest::Submit(Box::new(Submit::new(job)));
        self.steps.push_back(Step::Batch(batch::Input::Request { from, request }));
    }

    pub fn call(&mut self, id: &FrameworkId, verb: Verb, body: &Value) -> Result<Value, Problem> {
        let proxy =
            self.proxies.entry(id.clone()).or_insert_with(|| Proxy::new(id.clone(), 1, self.now));
        let body = body.to_string();
        let (reply, effects) = proxy
            .call(self.now, Call { verb, body: body.as_bytes(), session: None, traceparent: None });
        self.carry_out_for_proxy(id, effects);
        reply.map(|reply| json!(reply))
    }

    /// Time passes, and then a few messages do.
    pub fn pass(&mut self, millis: u64) {
        const STEPS: usize = 100;
        self.now = self.now + Seconds::from_millis(millis);
        self.steps.push_back(Step::Allocator(allocator::Input::Tick { connected: true }));
        self.steps.extend([Step::Agent(agent::Input::Tick), Step::Batch(batch::Input::Tick)]);
        self.steps.push_back(Step::Agent(agent::Input::Disk(agent::Disk { size: 0, free: 0 })));
        let tick =
            |id: &FrameworkId| Step::Proxy(id.clone(), proxy::Input::Tick { connected: true });
        self.steps.extend(self.proxies.keys().map(tick));
        for _ in 0..STEPS {
            let Some(step) = self.steps.pop_front() else { break };
            self.take(step);
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Allocator(input) => {
                self.allocator.handle(self.now, input).into_iter().for_each(|it| self.post(it));
                let stored: Vec<_> =
                    self.allocator.take_roster_changes().into_iter().map(|it| it.0).collect();
                if !stored.is_empty() {
                    self.steps.push_back(Step::Allocator(allocator::Input::Stored(stored)));
                }
            }
            Step::Agent(input) => self.step_agent(input),
            Step::Proxy(id, input) => {
                let effects = self.proxies.get_mut(&id).unwrap().handle(self.now, input);
                self.carry_out_for_proxy(&id, effects);
            }
            Step::Batch(input) => self.step_batch(input),
        }
    }

    fn post(&mut self, post: Post) {
        self.steps.push_back(match post {
            Post::Shard(_, it) | Post::AllShards(it) => {
                Step::Allocator(allocator::Input::Message(it))
            }
            Post::Agent(_, it) | Post::AllAgents(it) => Step::Agent(agent::Input::Message(it)),
            Post::Proxy(id, it) => Step::Proxy(id, proxy::Input::Message(it)),
        });
    }

    fn step_agent(&mut self, input: agent::Input) {
        let mut news = Vec::new();
        for effect in self.agent.handle(self.now, input) {
            match effect {
                agent::Effect::Post(post) => self.post(post),
                agent::Effect::Record(record) => self.journal.apply(record),
                agent::Effect::Start(launch) => {
                    let life = [Progress::Started, Progress::Ended(Outcome::Exited(0).into())];
                    news.extend(life.map(|progress| (launch.allocation.launch, progress)));
                }
                _ => {}
            }
        }
        if !news.is_empty() {
            self.steps.push_back(Step::Agent(agent::Input::Launcher(news)));
        }
    }

    fn carry_out_for_proxy(&mut self, id: &FrameworkId, effects: Vec<proxy::Effect>) {
        for effect in effects {
            match effect {
                proxy::Effect::Post(post) => self.post(post),
                proxy::Effect::Event(it) if id.is_batch() => {
                    self.steps.push_back(Step::Batch(batch::Input::Event(it)))
                }
                proxy::Effect::Event(envelope) => {
                    if let Event::Offers(offers) = envelope.event {
                        self.offers.extend(offers.into_iter().map(|offer| offer.id));
                    }
                }
                proxy::Effect::Account(_, then) => then.into_iter().for_each(|it| self.post(it)),
                proxy::Effect::Store(_) | proxy::Effect::StepDown(_) => {}
            }
        }
    }

    fn step_batch(&mut self, input: batch::Input<()>) {
        for effect in self.batch.handle(self.now, input) {
            match effect {
                batch::Effect::Store(_, entry) => {
                    let has_finished =
                        matches!(entry.change, Change::Attempt(it) if it.exit_code == Some(0));
                    self.finished += u64::from(has_finished);
                }
                batch::Effect::Call { id, call, .. } => {
                    let outcome = match batch_wire::write(call) {
                        Some((verb, body)) => {
                            let body = serde_json::from_str(&body).unwrap();
                            (self.call(&FrameworkId::batch(), verb.clone(), &body))
                                .and_then(|reply| batch_wire::read(&verb, reply))
                        }
                        None => Ok(batch::CallReply::Done),
                    };
                    self.steps
                        .push_front(Step::Batch(batch::Input::Answered { call: id, outcome }));
                }
                _ => {}
            }
        }
    }
}
