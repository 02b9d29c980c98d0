//! The core on a bench: the test plays the proxy and the log.

mod agents;
mod ahead;
mod cancels;
mod changes;
mod dependencies;
mod faults;
mod gangs;
mod images;
mod jobs;
mod listings;
mod options;
mod pace;
mod shapes;
mod stalls;
mod start_failures;
mod usage;
mod wants;

use bus_schema::v1::{
    Accept, Accepted, CancelJob, Cause, Code, Demanded, Envelope, Event, Finding, GetJob, JobId,
    JobRef, JobSpec, JobStatus, Offer, Problem, Reason, Standing, Submit, Subscribed, Task,
    TaskState, Trouble, Update, Want,
};
use bus_schema::{Milli, PortSet, Resources, Seconds};

use super::*;

fn spec() -> JobSpec {
    JobSpec::new(vec!["/bin/work".into()], Resources::new(Milli::ONE, 64))
}

fn spec_with(change: impl FnOnce(&mut JobSpec)) -> JobSpec {
    let mut spec = spec();
    change(&mut spec);
    spec
}

fn array(text: &str) -> JobSpec {
    spec_with(|spec| spec.array = Some(text.parse().unwrap()))
}

fn caller(user: &str) -> Caller<()> {
    Caller {
        user: user.parse().unwrap(),
        reply: (),
        is_in_job: false,
        warnings: Vec::new(),
        traceparent: None,
    }
}

fn offer(want: &Want, id: &str, slots: u32) -> Offer {
    let (agent, role) = ("agent".parse().unwrap(), want.role.clone().unwrap());
    let mut offer = Offer::new(id.into(), agent, role, want.resources.times(slots.into()));
    offer.want = Some(want.id.clone());
    offer.slots = Some(slots);
    offer.address = format!("host-{id}");
    offer.port_ranges = PortSet::range(31000, 31009);
    offer
}

fn update(task: &str, state: TaskState, reason: Option<Reason>) -> Update {
    let mut update = Update::new(task.parse().unwrap(), 1, state.clone(), state.is_final());
    update.reason = reason;
    update
}

fn exited(task: &str, code: i32) -> Update {
    let state = if code == 0 { TaskState::Finished } else { TaskState::Failed };
    let mut update = update(task, state, (code != 0).then_some(Reason::ExitCode));
    update.exit_code = Some(code);
    update
}

fn ids(tasks: &[Task]) -> Vec<&str> {
    tasks.iter().map(|task| task.id.as_str()).collect()
}

/// What a proxy that agrees to everything answers.
fn consent(call: &Call) -> CallReply {
    match call {
        Call::Subscribe(_) => CallReply::Subscribed(Subscribed::new(1)),
        Call::Demand(_) => CallReply::Demanded(Demanded::new()),
        Call::Accept(_) => CallReply::Accepted(Accepted::new()),
        Call::Fit(..) => CallReply::Fits(Standing::new("1 CPU".into()).into()),
        _ => CallReply::Done,
    }
}

type Script = Box<dyn Fn(&Call) -> Option<Result<CallReply, Problem>>>;

struct Bench {
    core: Core<()>,
    now: Time,
    seq: u64,
    log: Vec<(JobId, Entry)>,
    /// Each with the length of the log when it was stored.
    totals: Vec<(usize, StoredTotal)>,
    forgotten: BTreeSet<JobId>,
    wants: Vec<Want>,
    troubles: Vec<Trouble>,
    /// Answers the calls that the proxy does not simply agree to.
    script: Script,
}

impl Bench {
    fn new() -> Self {
        let (core, script) = (Core::default(), Box::new(|_: &Call| None));
        let mut bench = Self {
            core,
            now: Time(1),
            seq: 0,
            log: vec![],
            totals: vec![],
            forgotten: BTreeSet::new(),
            wants: vec![],
            troubles: vec![],
            script,
        };
        bench.feed(Input::Tick);
        bench
    }

    /// Returns every effect, also of the answers to its calls.
    fn feed(&mut self, input: Input<()>) -> Vec<Effect<()>> {
        let (mut effects, mut next) = (self.core.handle(self.now, input), 0);
        while let Some(effect) = effects.get(next).cloned() {
            next += 1;
            match effect {
                Effect::Store(job, entry) => self.log.push((job, entry)),
                Effect::StoreUsage(row) => self.totals.push((self.log.len(), row)),
                Effect::Forget(job) => drop(self.forgotten.insert(job)),
                Effect::Archive(it) => drop(self.forgotten.insert(it.status.job.id)),
                Effect::Call { id, call, .. } => {
                    if let Call::Demand(demand) = &call {
                        self.wants = demand.wants.clone();
                        self.troubles = demand.troubles.clone();
                    }
                    let outcome = (self.script)(&call).unwrap_or_else(|| Ok(consent(&call)));
                    effects
                        .extend(self.core.handle(self.now, Input::Answered { call: id, outcome }));
                }
                _ => {}
            }
        }
        effects
    }

    fn pass(&mut self, time: Seconds) -> Vec<Effect<()>> {
        self.now = self.now + time;
        self.feed(Input::Tick)
    }

    fn restart(&mut self) -> Vec<Effect<()>> {
        self.core = Core::default();
        let mut totals = self.totals.iter().peekable();
        for (at, (job, entry)) in self.log.iter().enumerate() {
            if !self.forgotten.contains(job) {
                self.core.replay(2 * at as u64, *job, entry);
            }
            while let Some((_, row)) = totals.next_if(|(length, _)| *length == at + 1) {
                self.core.replay_usage(2 * at as u64 + 1, row.clone());
            }
        }
        self.feed(Input::Tick)
    }

    fn refuse(&mut self, code: Code, which: fn(&Call) -> bool) {
        self.script =
            Box::new(move |call| which(call).then(|| Err(Problem::new(code.clone(), "no"))));
    }

    fn ask(&mut self, user: &str, request: JobRequest) -> Result<Answer, Problem> {
        answer_in(self.feed(Input::Request { from: caller(user), request })).expect("an answer")
    }

    fn try_submit(&mut self, user: &str, submit: Submit) -> Result<JobId, Problem> {
        match self.ask(user, JobRequest::Submit(Box::new(submit)))? {
            Answer::Submitted(submitted) => Ok(submitted.id),
            other => panic!("{other:?}"),
        }
    }

    fn submit(&mut self, spec: JobSpec) -> JobId {
        self.try_submit("ann", Submit::new(spec)).unwrap()
    }

    fn status_for(&mut self, user: &str, job: JobId) -> Result<JobStatus, Problem> {
        let mut get = GetJob::new(job);
        get.with_spec = true;
        match self.ask(user, JobRequest::Status(get))? {
            Answer::Status(status) => Ok(*status),
            other => panic!("{other:?}"),
        }
    }

    fn status(&mut self, job: JobId) -> JobStatus {
        self.status_for("ann", job).unwrap()
    }

    fn why(&mut self, user: &str, job: JobId) -> Vec<Finding> {
        match self.ask(user, JobRequest::Why(JobRef::new(job))).unwrap() {
            Answer::Why(why) => why.causes,
            other => panic!("{other:?}"),
        }
    }

    fn cancel(&mut self, job: JobId, indexes: Option<&str>) -> Result<Answer, Problem> {
        let mut cancel = CancelJob::new(job);
        cancel.indexes = indexes.map(|text| text.parse().unwrap());
        self.ask("ann", JobRequest::Cancel(cancel))
    }

    fn event(&mut self, event: Event) -> Vec<Effect<()>> {
        self.seq += 1;
        self.feed(Input::Event(Envelope::new(1, self.seq, event)))
    }

    fn update(&mut self, update: Update) -> Vec<Effect<()>> {
        self.event(Event::Updates(vec![update]))
    }

    /// Offers so many slots on each of some agents to the first want, and returns what was launched.
    fn offer(&mut self, slots: &[u32]) -> Vec<Task> {
        let offers =
            slots.iter().zip(0..).map(|(&n, id)| offer(&self.wants[0], &format!("o{id}"), n));
        let effects = self.event(Event::Offers(offers.collect()));
        launched(&effects)
    }

    fn counts(&self) -> Vec<u32> {
        self.wants.iter().map(|want| want.count.unwrap()).collect()
    }
}

fn tasks_in(accept: &Accept) -> Vec<Task> {
    let copies = accept.copies.iter().map(|copy| copy.clone().of(&accept.tasks[0]));
    accept.tasks.iter().cloned().chain(copies).collect()
}

fn launched(effects: &[Effect<()>]) -> Vec<Task> {
    let tasks = |call: &Call| if let Call::Accept(it) = call { tasks_in(it) } else { vec![] };
    calls(effects).flat_map(tasks).collect()
}

fn calls(effects: &[Effect<()>]) -> impl Iterator<Item = &Call> {
    effects
        .iter()
        .filter_map(|it| if let Effect::Call { call, .. } = it { Some(call) } else { None })
}

fn answer_in(effects: Vec<Effect<()>>) -> Option<Result<Answer, Problem>> {
    effects.into_iter().find_map(|effect| match effect {
        Effect::Answer((), outcome) => Some(outcome.map(|reply| reply.body)),
        _ => None,
    })
}

fn asked_about(call: &bus_schema::v1::Reconcile) -> Vec<bus_schema::TaskId> {
    call.tasks.iter().chain(call.awaited.iter().map(|it| &it.task)).cloned().collect()
}

/// The kinds of the effects, with the tasks that kills and reconciles name.
fn outline(effects: &[Effect<()>]) -> Vec<String> {
    let name = |debug: String| debug.split(|it: char| !it.is_alphabetic()).next().unwrap().into();
    let describe = |effect: &Effect<()>| match effect {
        Effect::Call { call: Call::Kill(kill), .. } => format!("Kill {:?}", kill.tasks),
        Effect::Call { call: Call::Reconcile(it), .. } => {
            format!("Reconcile {:?}", asked_about(it))
        }
        Effect::Call { call, .. } => name(format!("{call:?}")),
        other => name(format!("{other:?}")),
    };
    effects.iter().map(describe).collect()
}
