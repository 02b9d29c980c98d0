//! Launching queued tasks on offers.

use std::collections::BTreeMap;

use bus_schema::limits::MAX_TASKS_PER_ACCEPT;
use bus_schema::v1::{Accept, Code, Decline, JobId, Offer, Problem, Reason, TaskState, Update};
use bus_schema::{Seconds, WantId};

use super::job::Job;
use super::launch::{self, slots_in};
use super::session::Pending;
use super::spec::{CALL_BUDGET, task_bytes};
use super::task::TaskKey;
use super::{Call, CallReply, Change, Core};

/// An offer is of no use only when it crossed a change of demand, so its agent is not hidden for long.
const REFUSE: Seconds = Seconds::from_millis(200);
/// Of the tasks that one offer's agent is given ahead, each of which is whole in its memory.
const AHEAD_BYTES: usize = 4 << 20;

impl<C> Core<C> {
    pub(super) fn on_offers(&mut self, offers: Vec<Offer>) {
        self.session.arriving.extend(offers);
        if self.session.arriving.last().is_some_and(|last| last.more) {
            return;
        }
        let mut by_want: BTreeMap<Option<WantId>, Vec<Offer>> = BTreeMap::new();
        for offer in std::mem::take(&mut self.session.arriving) {
            by_want.entry(offer.want.clone()).or_default().push(offer);
        }
        let mut decline = Decline::new();
        for (want, offers) in by_want {
            let group = want.as_ref().and_then(|want| self.queue.wants.get(want));
            let is_gang = group.is_some_and(|group| group.shape.gang.is_some());
            for together in offers.chunks(if is_gang { offers.len() } else { 1 }) {
                let accept = want.as_ref().and_then(|want| match is_gang {
                    true => self.launch_gang(want, together),
                    false => self.launch_in_order(want, &together[0]),
                });
                match accept {
                    Some(accept) => self.accept(accept),
                    None => {
                        decline.offers.extend(together.iter().map(|offer| offer.id.clone()));
                        want.iter().for_each(|want| self.queue.wants.note_unused_offer(want));
                    }
                }
            }
        }
        if !decline.offers.is_empty() {
            decline.refuse_secs = Some(REFUSE);
            self.call(Call::Decline(decline), Pending::Nothing);
        }
    }

    /// The job whose turn it is, unless it has come to avoid one of these offers' agents.
    fn first_ready(&self, want: &WantId, offers: &[Offer]) -> Option<&Job> {
        let job = self.queue.get(self.queue.wants.get(want)?.ready.keys().next()?)?;
        (!offers.iter().any(|offer| job.avoidance.avoids(&offer.agent))).then_some(job)
    }

    /// What one call cannot hold returns to the allocator, which offers it again.
    fn launch_in_order(&mut self, want: &WantId, offer: &Offer) -> Option<Accept> {
        let slots = slots_in(offer).min(MAX_TASKS_PER_ACCEPT);
        let (mut accept, mut budget) = (Accept::new(), CALL_BUDGET);
        while let Some(job) = self.first_ready(want, std::slice::from_ref(offer)) {
            let bytes = task_bytes(&job.submission.spec, job.spec_bytes);
            let room = (slots - accept.tasks.len()).min(budget / bytes);
            let next: Vec<_> = job.next_indexes().take(room).collect();
            if next.is_empty() {
                break;
            }
            budget -= bytes * next.len();
            let tasks =
                next.iter().map(|&(index, tries)| launch::task(job, index, tries, &offer.id));
            accept.tasks.extend(tasks);
            let indexes = next.iter().map(|&(index, _)| index).collect();
            let (job, agents) = (job.id, vec![offer.agent.clone()]);
            self.record(job, Change::Launched { indexes, agents, ahead: false });
            if next.len() == slots {
                self.give_ahead(job, offer, &mut accept, budget);
            }
        }
        accept.offers = vec![offer.id.clone()];
        (!accept.tasks.is_empty()).then_some(accept)
    }

    /// All of the accept's tasks are this job's, and `budget` is what they leave of the call.
    fn give_ahead(&mut self, id: JobId, offer: &Offer, accept: &mut Accept, budget: usize) {
        let Some(job) = self.queue.get(&id) else { return };
        let (spec, slots) = (&job.submission.spec, accept.tasks.len());
        let count = (job.count_to_give_ahead(slots as u64) as usize)
            .min(MAX_TASKS_PER_ACCEPT - slots)
            .min(budget / task_bytes(spec, 0))
            .min(AHEAD_BYTES / task_bytes(spec, job.spec_bytes));
        let next: Vec<_> = job.next_indexes().take(count).collect();
        if !next.is_empty() {
            accept.copies =
                next.iter().map(|&(index, tries)| launch::ahead(job, index, tries)).collect();
            let indexes = next.iter().map(|&(index, _)| index).collect();
            let agents = vec![offer.agent.clone()];
            self.record(id, Change::Launched { indexes, agents, ahead: true });
        }
    }

    fn launch_gang(&mut self, want: &WantId, offers: &[Offer]) -> Option<Accept> {
        let job = self.first_ready(want, offers)?;
        let offers = &mut offers.to_vec();
        if job.submission.spec.once {
            // As people count, so that its machines read as n[8-10].
            offers.sort_by_key(|offer| (offer.agent.as_str().len(), offer.agent.clone()));
        }
        let accept = launch::gang(job, offers)?;
        let indexes = (0..job.submission.spec.gang?).collect();
        let agents = launch::places(offers).map(|offer| offer.agent.clone()).collect();
        self.record(job.id, Change::Launched { indexes, agents, ahead: false });
        Some(accept)
    }

    fn accept(&mut self, accept: Accept) {
        let keys = accept.task_ids().filter_map(|id| TaskKey::read(id.as_str())).collect();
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
        self.note_update(key, update, false);
    }
}
