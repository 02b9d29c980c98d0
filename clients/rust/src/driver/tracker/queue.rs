//! The demand, and the tasks for which the driver answers offers itself.

use std::collections::{BTreeSet, VecDeque};

use bus_schema::limits::{MAX_CALL_BYTES, MAX_TASKS_PER_ACCEPT, MAX_TASKS_PER_FRAMEWORK};
use bus_schema::v1::{Accept, Code, Demanded, Problem, Task, Want};
use bus_schema::{TaskId, WantId};

use super::Tracker;
use super::tasks::{Entry, Phase};

/// An accept is no longer than this, unless it has just one task, which then fails alone.
const FULL_ACCEPT_BYTES: usize = MAX_CALL_BYTES / 4;

#[derive(Debug)]
pub struct Queue {
    want: Want,
    /// It may also name tasks that no longer wait.
    pub waiting: VecDeque<TaskId>,
    /// Its tasks, from when they are queued until their end is acknowledged.
    members: u32,
}

/// What it takes to launch a queued task, perhaps again.
#[derive(Debug)]
pub struct Plan {
    pub want: WantId,
    task: Task,
    pub false_starts: u32,
}

fn counted(want: &Want, members: u32) -> Want {
    let mut want = want.clone();
    want.count = Some(members.min(want.count.unwrap_or(u32::MAX)));
    want
}

fn bad<T>(message: String) -> Result<T, Problem> {
    Err(Problem::new(Code::BadRequest, message))
}

impl Tracker {
    pub(super) fn is_own(&self, want: &WantId) -> bool {
        self.own_wants.iter().flatten().any(|own| own.id == *want)
    }

    pub(super) fn wants_with(&self, own: &[Want]) -> Vec<Want> {
        let queued = self.queues.values().map(|queue| counted(&queue.want, queue.members));
        own.iter().cloned().chain(queued).collect()
    }

    /// The whole demand with these as the framework's own wants.
    pub fn propose_demand(&mut self, own: &[Want]) -> Result<Vec<Want>, Problem> {
        if let Some(want) = own.iter().find(|want| self.queues.contains_key(&want.id)) {
            return bad(format!("want {} has queued tasks: give this one another id", want.id));
        }
        self.declared = None;
        Ok(self.wants_with(own))
    }

    pub fn on_demanded(&mut self, own: &[Want], reply: &Demanded) {
        let stands = |want: &&Want| !reply.rejected.iter().any(|it| it.want == want.id.as_str());
        let own: Vec<Want> = own.iter().filter(stands).cloned().collect();
        self.declared = Some(self.wants_with(&own));
        self.own_wants = Some(own);
        // Offers for a new want can overtake the reply.
        let early = std::mem::take(&mut self.held);
        self.on_offers(early.into());
    }

    /// The demand to try before these tasks are queued, unless the cluster has taken the want already.
    pub fn propose_queue(
        &mut self,
        want: &Want,
        tasks: &[Task],
    ) -> Result<Option<Vec<Want>>, Problem> {
        let id = &want.id;
        if want.gang {
            return bad(format!("want {id} is a gang: use `demand` and `accept` for it"));
        }
        if want.count == Some(0) {
            return bad(format!("want {id} has a count of 0: leave it out to run all at once"));
        }
        if self.is_own(id) {
            return bad(format!("want {id} was declared with `demand`: give this one another id"));
        }
        let mut ids = BTreeSet::new();
        for task in tasks {
            if !task.resources.fits_in(&want.resources) {
                let (needs, has) = (&task.resources, &want.resources);
                return bad(format!("task {} needs {needs}, and want {id} has {has}", task.id));
            }
            let is_queued = |entry: &Entry| entry.plan.is_some() && entry.phase != Phase::Told;
            if !ids.insert(&task.id) || self.tasks.get(&task.id).is_some_and(is_queued) {
                let message = format!("task {} is queued already: choose another id", task.id);
                return Err(Problem::new(Code::DuplicateTask, message));
            }
        }
        if self.tasks.len() + tasks.len() > MAX_TASKS_PER_FRAMEWORK {
            let message = format!(
                "a driver holds at most {MAX_TASKS_PER_FRAMEWORK} tasks: queue more as they end"
            );
            return Err(Problem::new(Code::TooLarge, message));
        }
        match self.queues.get(id) {
            Some(queue) if queue.want == *want => Ok(None),
            Some(_) => bad(format!("want {id} has queued tasks and differs: give it another id")),
            None => {
                let mut wants = self.wants_with(self.own_wants.as_deref().unwrap_or_default());
                wants.push(counted(want, tasks.len() as u32));
                self.declared = None;
                Ok(Some(wants))
            }
        }
    }

    pub fn queue(&mut self, want: &Want, tasks: &[Task], resumed: bool) {
        self.own_wants.get_or_insert_default();
        for task in tasks {
            self.ack(&task.id);
            let fresh = || Queue { want: want.clone(), waiting: VecDeque::new(), members: 0 };
            let queue = self.queues.entry(want.id.clone()).or_insert_with(fresh);
            queue.members += 1;
            let entry = self.tasks.entry(task.id.clone()).or_insert_with(|| {
                if resumed {
                    self.asks.insert(task.id.clone());
                    return Entry::new(Phase::Live);
                }
                queue.waiting.push_back(task.id.clone());
                Entry::new(Phase::Waiting)
            });
            entry.plan = Some(Plan { want: want.id.clone(), task: task.clone(), false_starts: 0 });
        }
    }

    pub(super) fn leave_queue(&mut self, want: &WantId) {
        if let Some(queue) = self.queues.get_mut(want) {
            queue.members -= 1;
            if queue.members == 0 {
                self.queues.remove(want);
            }
        }
    }

    /// Puts waiting tasks into the offers that are held for them, and gives up the other offers.
    pub(super) fn fill_offers(&mut self) -> Option<Accept> {
        let (mut accept, mut bytes) = (Accept::new(), 0);
        for offer in self.held.drain(..) {
            let before = accept.tasks.len();
            let mut queue = offer.want.as_ref().and_then(|want| self.queues.get_mut(want));
            let room = (before + offer.slots.unwrap_or(1) as usize).min(MAX_TASKS_PER_ACCEPT);
            let is_needed = queue.as_ref().is_some_and(|queue| !queue.waiting.is_empty());
            while accept.tasks.len() < room
                && bytes < FULL_ACCEPT_BYTES
                && let Some(id) = queue.as_mut().and_then(|queue| queue.waiting.pop_front())
            {
                if let Some(entry) = self.tasks.get_mut(&id).filter(|it| it.phase == Phase::Waiting)
                    && let Some(plan) = &entry.plan
                    && offer.want.as_ref() == Some(&plan.want)
                {
                    let mut task = plan.task.clone();
                    task.offer = Some(offer.id.clone());
                    // One that cannot be encoded fails in the call, with the cause.
                    bytes += serde_json::to_vec(&task).map_or(0, |json| json.len());
                    if bytes > FULL_ACCEPT_BYTES && !accept.tasks.is_empty() {
                        queue.iter_mut().for_each(|queue| queue.waiting.push_front(id.clone()));
                        break;
                    }
                    entry.phase = Phase::Accepting;
                    accept.tasks.push(task);
                }
            }
            // One that the call has no room for returns with it, and so is not filtered.
            match is_needed && !accept.tasks.is_empty() {
                true => accept.offers.push(offer.id),
                false => self.surplus.push(offer.id),
            }
        }
        (!accept.tasks.is_empty()).then_some(accept)
    }
}
