//! Launching queued tasks on offers.

use std::collections::BTreeMap;

use bus_schema::limits::MAX_TASKS_PER_ACCEPT;
use bus_schema::v1::{
    Accept, Code, Decline, JobId, Offer, Problem, Reason, Task, TaskState, Update,
};
use bus_schema::{Seconds, WantId};

use super::faulty::SHUNNED_FOR;
use super::job::Job;
use super::session::Pending;
use super::spec::{CALL_BUDGET, task, task_bytes};
use super::task::TaskKey;
use super::{Call, CallReply, Change, Core};

/// An offer is of no use only when it crossed a change of demand, so its agent is not hidden for long.
const REFUSE: Seconds = Seconds::from_millis(200);

impl<C> Core<C> {
    pub(super) fn on_offers(&mut self, offers: Vec<Offer>) {
        let mut by_want: BTreeMap<Option<WantId>, Vec<Offer>> = BTreeMap::new();
        let (mut shunned, mut unused) = (Vec::new(), Vec::new());
        for offer in offers {
            if self.faulty.is_shunned(self.now, &offer.agent) {
                shunned.push(offer.id);
            } else {
                by_want.entry(offer.want.clone()).or_default().push(offer);
            }
        }
        for (want, offers) in by_want {
            let group = want.as_ref().and_then(|want| self.queue.wants.get(want));
            let is_gang = group.is_some_and(|group| group.shape.gang.is_some());
            for together in offers.chunks(if is_gang { offers.len() } else { 1 }) {
                let tasks = match &want {
                    Some(want) if is_gang => self.launch_gang(want, together).unwrap_or_default(),
                    Some(want) => self.launch_in_order(want, &together[0]),
                    None => Vec::new(),
                };
                let ids = together.iter().map(|offer| offer.id.clone());
                if tasks.is_empty() {
                    unused.extend(ids);
                } else {
                    self.accept(ids.collect(), tasks);
                }
            }
        }
        self.decline(shunned, SHUNNED_FOR);
        self.decline(unused, REFUSE);
    }

    fn decline(&mut self, offers: Vec<String>, refuse: Seconds) {
        if !offers.is_empty() {
            let mut decline = Decline::new();
            (decline.offers, decline.refuse_secs) = (offers, Some(refuse));
            self.call(Call::Decline(decline), Pending::Nothing);
        }
    }

    fn first_ready(&self, want: &WantId) -> Option<&Job> {
        self.queue.jobs.get(self.queue.wants.get(want)?.ready.first()?)
    }

    /// What one call cannot hold returns to the allocator, which offers it again.
    fn launch_in_order(&mut self, want: &WantId, offer: &Offer) -> Vec<Task> {
        let slots = slots_in(offer).min(MAX_TASKS_PER_ACCEPT);
        let (mut tasks, mut budget) = (Vec::new(), CALL_BUDGET);
        while let Some(job) = self.first_ready(want) {
            let bytes = task_bytes(&job.submission.spec, job.spec_bytes);
            let room = (slots - tasks.len()).min(budget / bytes);
            let next: Vec<_> = job.next_indexes().take(room).collect();
            if next.is_empty() {
                break;
            }
            budget -= bytes * next.len();
            tasks.extend(next.iter().map(|&(index, tries)| task(job, index, tries, &offer.id)));
            self.record_launch(job.id, next.iter().map(|&(index, _)| index));
        }
        tasks
    }

    fn launch_gang(&mut self, want: &WantId, offers: &[Offer]) -> Option<Vec<Task>> {
        let job = self.first_ready(want)?;
        let members = job.submission.spec.gang?;

        let places = offers.iter().flat_map(|offer| std::iter::repeat_n(offer, slots_in(offer)));
        let mut tasks: Vec<Task> = (job.next_indexes().zip(places))
            .map(|((index, tries), offer)| task(job, index, tries, &offer.id))
            .collect();
        if tasks.len() != members as usize {
            return None;
        }
        let (home, first) = (offers.first()?, tasks.first_mut()?);
        first.port_numbers = home.port_ranges.iter().take(first.resources.ports as usize).collect();
        let port = *first.port_numbers.last()?;
        for (rank, task) in tasks.iter_mut().enumerate() {
            task.env.extend([
                ("MASTER_ADDR".into(), home.address.clone()),
                ("MASTER_PORT".into(), port.to_string()),
                ("NODE_RANK".into(), rank.to_string()),
                ("NNODES".into(), members.to_string()),
            ]);
        }
        self.record_launch(job.id, 0..members);
        Some(tasks)
    }

    fn record_launch(&mut self, job: JobId, indexes: impl Iterator<Item = u32>) {
        self.record(job, Change::Launched { indexes: indexes.collect() });
    }

    fn accept(&mut self, offers: Vec<String>, tasks: Vec<Task>) {
        let keys = tasks.iter().filter_map(|task| TaskKey::read(task.id.as_str())).collect();
        let mut accept = Accept::new();
        (accept.offers, accept.tasks) = (offers, tasks);
        self.call(Call::Accept(accept), Pending::Accept(keys));
    }

    pub(super) fn on_accepted(&mut self, tasks: &[TaskKey], outcome: Result<CallReply, Problem>) {
        match outcome {
            Ok(CallReply::Accepted(reply)) => {
                for rejected in reply.rejected {
                    if let Some(key) = TaskKey::read(&rejected.task) {
                        self.on_rejected(key, &rejected.code, &rejected.message);
                    }
                }
            }
            Ok(_) => {}
            Err(problem) => {
                tasks
                    .iter()
                    .for_each(|&key| self.on_rejected(key, &problem.code, &problem.message));
            }
        }
    }

    fn on_rejected(&mut self, key: TaskKey, code: &Code, message: &str) {
        let (state, reason) = match code {
            Code::StaleOffer
            | Code::TooFast
            | Code::ExceedsOffer
            | Code::GpuHeadroom
            | Code::IncompleteGang => (TaskState::Lost, Reason::NeverStarted),
            Code::BadRequest
            | Code::UnknownField
            | Code::NotPermitted
            | Code::Unsupported
            | Code::TooLarge => (TaskState::Failed, code.as_str().into()),
            // It may be running, also if a replaced proxy was the first to answer. The next sweep asks about every task that is not known to have started.
            _ => return,
        };
        let mut update = Update::new(key.id(), 0, state, true);
        update.reason = Some(reason);
        update.message = format!("its launch was refused: {message}");
        self.note_update(key, update);
    }
}

fn slots_in(offer: &Offer) -> usize {
    offer.slots.unwrap_or(1) as usize
}
