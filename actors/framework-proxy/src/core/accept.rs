//! The `accept` call.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use bus_schema::internal::{OfferId, Outcome};
use bus_schema::limits::MAX_TASKS_PER_ACCEPT;
use bus_schema::v1::{Accepted, Code, Problem, RejectedTask, RescindReason, Task, TaskCopy};
use bus_schema::{Seconds, quote};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::cutting::{Item, Use};
use super::spent::Answered;
use super::{Proxy, read_item};

/// As [`bus_schema::v1::Accept`], with each task left unread so that a bad one refuses only itself.
#[derive(Deserialize)]
pub struct RawAccept {
    #[serde(default)]
    offers: Vec<String>,
    #[serde(default)]
    tasks: Vec<Box<RawValue>>,
    #[serde(default)]
    copies: Vec<Box<RawValue>>,
}

impl Proxy {
    pub(super) fn accept(
        &mut self,
        request: RawAccept,
        traceparent: Option<String>,
    ) -> Result<Accepted, Problem> {
        let count = request.tasks.len() + request.copies.len();
        if count > MAX_TASKS_PER_ACCEPT {
            let message = format!(
                "it has {count} tasks and may have {MAX_TASKS_PER_ACCEPT}: its offers are still open"
            );
            return Err(Problem::new(Code::TooLarge, message));
        }
        if request.offers.is_empty() && !request.tasks.is_empty() {
            return Err(Problem::new(
                Code::BadRequest,
                "`offers` is empty: name the offers that the tasks use",
            ));
        }
        if request.tasks.is_empty() && !request.copies.is_empty() {
            let message = "`copies` are of the first of `tasks`, which is empty";
            return Err(Problem::new(Code::BadRequest, message));
        }
        let tasks: Vec<Item<Task>> = request.tasks.iter().map(|item| read_item(item)).collect();
        let copies: Vec<Item<TaskCopy>> =
            request.copies.iter().map(|item| read_item(item)).collect();
        let mut hasher = DefaultHasher::new();
        (&request.offers, format!("{tasks:?}{copies:?}")).hash(&mut hasher);
        let digest = hasher.finish();
        if let Some(first) = request
            .offers
            .iter()
            .filter_map(|name| self.spent.answer(name))
            .find(|first| first.digest == digest)
        {
            self.warnings.clone_from(&first.warnings);
            return Ok(first.reply.clone());
        }

        let open: BTreeSet<OfferId> =
            request.offers.iter().filter_map(|name| self.open_offer(name)).collect();
        let unknown = |name: &&String| {
            self.open_offer(name).is_none() && self.spent.may_have_been_accepted(name)
        };
        if let Some(name) = request.offers.iter().find(unknown).filter(|_| !tasks.is_empty()) {
            let message = format!(
                "offer {} is from too long ago, or from before a failover, to tell whether it was accepted: reconcile these tasks",
                quote(name)
            );
            self.give_back(open.into_iter().collect(), RescindReason::Failover, false);
            return Err(Problem::new(Code::OutcomeUnknown, message));
        }
        if tasks.is_empty() {
            self.warn(Code::EmptyAccept, "the accept has no tasks, so its offers were declined: put tasks in `tasks`, or call `decline`".into());
        } else {
            self.allow_for_lateness(&request.offers);
        }

        let sizes = request.tasks.iter().map(|raw| raw.get().len());
        let tasks = tasks.into_iter().zip(sizes).collect();
        let (mut uses, mut reply) = self.cut_all(&request.offers, tasks, copies, traceparent)?;
        let broken = self.refuse_incomplete_gangs(&mut uses, &mut reply);
        self.last_refusal = reply.rejected.first().cloned();
        self.spend(uses);
        self.give_back(broken, RescindReason::GangBroken, false);
        let offers: Vec<OfferId> = open.into_iter().collect();
        self.spent.note_answer(
            &offers,
            Answered { digest, reply: reply.clone(), warnings: self.warnings.clone() },
        );
        Ok(reply)
    }

    /// Takes back the launches of gangs that lack a member, and returns those gangs' offers.
    fn refuse_incomplete_gangs(
        &self,
        uses: &mut BTreeMap<OfferId, Use>,
        reply: &mut Accepted,
    ) -> Vec<OfferId> {
        let gangs: BTreeSet<&Vec<OfferId>> =
            uses.keys().map(|id| &self.offers[id].gang).filter(|gang| !gang.is_empty()).collect();
        let mut broken = Vec::new();
        for gang in gangs {
            let size: usize =
                gang.iter().filter_map(|id| self.offers.get(id)?.grant.offer.slots).sum::<u32>()
                    as usize;
            let members: usize =
                gang.iter().filter_map(|id| uses.get(id)).map(|used| used.launches.len()).sum();
            if members == size {
                continue;
            }
            let message = format!(
                "the gang has {size} members and the call launches {members}: accept all its offers, with every member, in one call"
            );
            for launch in gang
                .iter()
                .filter_map(|id| Some(std::mem::take(&mut uses.get_mut(id)?.launches)))
                .flatten()
            {
                reply.accepted.retain(|task| *task != launch.allocation.task);
                reply.rejected.push(RejectedTask::new(
                    launch.allocation.task.to_string(),
                    Code::IncompleteGang,
                    message.clone(),
                ));
            }
            broken.extend(gang);
        }
        broken
    }

    fn spend(&mut self, uses: BTreeMap<OfferId, Use>) {
        // Launches go last, so that the unused offers beside them do not shrink the offer window.
        let (launched, unused): (Vec<_>, Vec<_>) =
            uses.into_iter().partition(|(_, used)| !used.launches.is_empty());
        for (id, Use { hit_headroom, .. }) in unused {
            self.settle(
                id,
                Outcome::Declined { refuse: Seconds::new(0), hit_headroom },
                "was spent by an earlier accept",
            );
        }
        let count = launched.iter().map(|(_, used)| used.launches.len()).sum();
        for (id, Use { launches, hit_headroom, .. }) in launched {
            let held = &self.offers[&id];
            let (agent, in_gang) = (held.grant.offer.agent.clone(), !held.gang.is_empty());
            launches.iter().for_each(|launch| self.add_task(&agent, launch, in_gang, count));
            self.settle(
                id,
                Outcome::Launched { launches, hit_headroom },
                "was spent by an earlier accept",
            );
            self.announce_launch();
        }
    }
}
