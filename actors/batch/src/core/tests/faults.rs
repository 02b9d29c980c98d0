//! Seeded runs in which messages are lost and the queue crashes, followed by a quiet time.

use std::collections::VecDeque;

use bus_schema::TaskId;
use bus_schema::v1::JobState;
use fastrand::Rng;

use super::*;

const SLOTS: usize = 6;

/// The proxy, the agents and the log, at their simplest.
#[derive(Default)]
struct World {
    core: Core<()>,
    now: Time,
    /// Effects that have not taken place yet. A crash loses them.
    pending: VecDeque<Effect<()>>,
    inbox: VecDeque<Input<()>>,
    log: Vec<(JobId, Entry)>,
    session: u64,
    seq: u64,
    wants: Vec<Want>,
    /// Launched and not acknowledged: the job, and the latest update.
    tasks: BTreeMap<TaskId, (String, Update)>,
    /// By job and index.
    runs: BTreeMap<(String, String), u32>,
    acknowledged_jobs: BTreeSet<JobId>,
}

impl World {
    fn feed(&mut self, input: Input<()>) {
        self.pending.extend(self.core.handle(self.now, input));
    }

    fn emit(&mut self, event: Event) {
        self.seq += 1;
        self.inbox.push_back(Input::Event(Envelope::new(self.session, self.seq, event)));
    }

    fn replayed(&self) -> Core<()> {
        let mut core = Core::default();
        self.log.iter().for_each(|(job, entry)| core.replay(1, *job, entry));
        core
    }

    fn carry_out(&mut self, is_lost: bool) {
        match self.pending.pop_front() {
            Some(Effect::Store(job, entry)) => self.log.push((job, entry)),
            Some(Effect::Answer((), Ok(reply))) => {
                if let Answer::Submitted(submitted) = reply.body {
                    assert!(self.acknowledged_jobs.insert(submitted.id), "an id was given twice");
                }
            }
            Some(Effect::Call { id, call, .. }) if !is_lost => {
                let outcome = Ok(self.serve(call));
                self.inbox.push_back(Input::Answered { call: id, outcome });
            }
            _ => {}
        }
    }

    fn serve(&mut self, call: Call) -> CallReply {
        match &call {
            Call::Subscribe(_) => {
                self.session += 1;
                self.wants = Vec::new();
                return CallReply::Subscribed(Subscribed::new(self.session));
            }
            Call::Demand(demand) => self.wants = demand.wants.clone(),
            Call::Accept(accept) => tasks_in(accept).iter().for_each(|task| self.launch(task)),
            Call::Ack(ack) => ack.updates.iter().for_each(|it| drop(self.tasks.remove(&it.task))),
            Call::Kill(kill) => assert!(kill.tasks.iter().all(|id| !self.tasks.contains_key(id))),
            Call::Reconcile(reconcile) => {
                let latest = |id: &TaskId| match self.tasks.get(id) {
                    Some((_, update)) => update.clone(),
                    None => update(id.as_str(), TaskState::Lost, Some(Reason::UnknownTask)),
                };
                self.emit(Event::Updates(asked_about(reconcile).iter().map(latest).collect()));
            }
            _ => {}
        }
        consent(&call)
    }

    fn launch(&mut self, task: &Task) {
        let (job, index) =
            (task.env["TENDER_JOB_ID"].clone(), task.env["TENDER_TASK_INDEX"].clone());
        let jobs = &self.core.queue.jobs;
        let earlier = &jobs[&job.parse().unwrap()].submission.spec.after;
        assert!(earlier.iter().all(|id| jobs[id].row(Time(0)).state == JobState::Finished));
        let siblings = self.tasks.values().filter(|(of, it)| *of == job && !it.is_final).count();
        assert!(siblings < 3, "no job here may run more than 3 at once");
        *self.runs.entry((job.clone(), index)).or_default() += 1;
        let running = update(task.id.as_str(), TaskState::Running, None);
        self.tasks.insert(task.id.clone(), (job, running.clone()));
        self.emit(Event::Updates(vec![running]));
    }

    fn step(&mut self, rng: &mut Rng, has_faults: bool) {
        let is_lost = has_faults && rng.u8(..10) == 0;
        match rng.u8(..100) {
            0..45 => self.carry_out(is_lost),
            45..85 => {
                if let Some(input) = self.inbox.pop_front().filter(|_| !is_lost) {
                    self.feed(input);
                }
            }
            85..90 if !self.wants.is_empty() && self.tasks.len() < SLOTS => {
                let want = &self.wants[rng.usize(..self.wants.len())];
                self.emit(Event::Offers(vec![offer(want, "o", rng.u32(1..=4))]));
            }
            // A task ends, or its final update is sent again.
            90..96 => {
                let which = rng.usize(..SLOTS);
                if let Some((id, (_, latest))) = self.tasks.iter_mut().nth(which) {
                    *latest = exited(id.as_str(), 0);
                    let updates = vec![latest.clone()];
                    self.emit(Event::Updates(updates));
                }
            }
            96..99 => {
                self.now = self.now + Seconds::from_millis(500);
                self.feed(Input::Tick);
            }
            99 if has_faults => {
                self.core = self.replayed();
                self.pending.clear();
                self.inbox.clear();
            }
            _ => {}
        }
    }

    fn is_settled(&self) -> bool {
        let all_ended = self.core.queue.jobs.values().all(|job| job.ended_at.is_some());
        all_ended && self.pending.is_empty() && self.inbox.is_empty() && self.tasks.is_empty()
    }
}

#[test]
fn every_index_of_every_acknowledged_job_runs_exactly_once() {
    for seed in 0..150 {
        let (mut rng, mut world) = (Rng::with_seed(seed), World::default());
        for _ in 0..8 {
            let gang = spec_with(|spec| spec.gang = Some(3));
            let mut spec = rng.choice([spec(), array("1-3"), array("2-20:2%3"), gang]).unwrap();
            spec.after =
                world.acknowledged_jobs.iter().copied().filter(|_| rng.u8(..4) == 0).collect();
            let from = caller(rng.choice(["ann", "bob"]).unwrap());
            let request = JobRequest::Submit(Box::new(Submit::new(spec)));
            world.feed(Input::Request { from, request });
            (0..200).for_each(|_| world.step(&mut rng, true));
        }
        let settled = (0..100_000).any(|_| {
            world.step(&mut rng, false);
            world.is_settled()
        });
        assert!(settled, "seed {seed} never settles");
        let jobs = &world.core.queue.jobs;
        assert!(world.acknowledged_jobs.iter().all(|id| jobs.contains_key(id)), "seed {seed}");
        assert!(
            jobs.values().all(|job| job.row(Time(0)).state == JobState::Finished),
            "seed {seed}"
        );
        let indexes: u64 = jobs.values().map(|job| job.row(Time(0)).tasks.total).sum();
        assert_eq!(world.runs.len() as u64, indexes, "seed {seed}");
        assert!(world.runs.values().all(|&runs| runs == 1), "seed {seed}: {:?}", world.runs);
        assert_eq!(&world.replayed().queue.jobs, jobs, "seed {seed}");
        assert_eq!(world.replayed().queue.totals, world.core.queue.totals, "seed {seed}");
    }
}
