//! The `accept` call.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use bus_schema::internal::{OfferId, Origin, Outcome};
use bus_schema::limits::MAX_TASKS_PER_ACCEPT;
use bus_schema::v1::{Accepted, Code, Problem, RejectedTask, RescindReason, Task, TaskCopy};
use bus_schema::{Seconds, quote};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::OfferHandler;
use super::closed::Answered;
use super::cutting::{Cutter, Use};
use crate::core::items::{Item, read_item};
use crate::core::tasks::{NewTask, Tasks};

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

impl OfferHandler<'_> {
    /// `known` are the framework's tasks so far, and `origin` is what the new ones are to bear.
    pub fn accept(
        &mut self,
        request: RawAccept,
        known: &Tasks,
        origin: Origin,
        traceparent: Option<String>,
    ) -> Result<(Accepted, Vec<NewTask>), Problem> {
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
            .filter_map(|name| self.offers.closed.answer(name))
            .find(|first| first.digest == digest)
        {
            self.out.warnings.clone_from(&first.warnings);
            return Ok((first.reply.clone(), Vec::new()));
        }

        let open: BTreeSet<OfferId> =
            request.offers.iter().filter_map(|name| self.offers.open_id(name)).collect();
        let unknown = |name: &&String| {
            self.offers.open_id(name).is_none() && self.offers.closed.may_have_been_accepted(name)
        };
        if let Some(name) = request.offers.iter().find(unknown).filter(|_| !tasks.is_empty()) {
            let message = format!(
                "offer {} is from too long ago, or from before a failover, to tell whether it was accepted: reconcile these tasks",
                quote(name)
            );
            self.give_back(open.into_iter().collect(), RescindReason::Failover);
            return Err(Problem::new(Code::OutcomeUnknown, message));
        }
        if tasks.is_empty() {
            let message = "the accept has no tasks, so its offers were declined: put tasks in `tasks`, \
                           or call `decline`";
            self.out.warn(Code::EmptyAccept, message.into());
        } else {
            self.allow_for_lateness(&request.offers);
        }

        let sizes = request.tasks.iter().map(|raw| raw.get().len());
        let tasks = tasks.into_iter().zip(sizes).collect();
        let cutter = Cutter::new(
            self.ctx,
            self.demand,
            self.offers,
            known,
            &request.offers,
            origin,
            traceparent,
        );
        let (mut uses, mut reply) = cutter.cut_all(tasks, copies, self.out)?;
        let broken = self.refuse_incomplete_gangs(&mut uses, &mut reply);
        self.offers.last_refusal = reply.rejected.first().cloned();
        let launched = self.spend(uses);
        self.give_back(broken, RescindReason::GangBroken);
        let offers: Vec<OfferId> = open.into_iter().collect();
        self.offers.closed.note_answer(
            &offers,
            Answered { digest, reply: reply.clone(), warnings: self.out.warnings.clone() },
        );
        Ok((reply, launched))
    }

    /// Takes back the launches of gangs that lack a member, and returns those gangs' offers.
    fn refuse_incomplete_gangs(
        &self,
        uses: &mut BTreeMap<OfferId, Use>,
        reply: &mut Accepted,
    ) -> Vec<OfferId> {
        let gangs: BTreeSet<&Vec<OfferId>> = uses
            .keys()
            .map(|id| &self.offers.held[id].gang)
            .filter(|gang| !gang.is_empty())
            .collect();
        let mut broken = Vec::new();
        for gang in gangs {
            let size: usize = gang
                .iter()
                .filter_map(|id| self.offers.held.get(id)?.grant.offer.slots)
                .sum::<u32>() as usize;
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

    fn spend(&mut self, uses: BTreeMap<OfferId, Use>) -> Vec<NewTask> {
        let fate = "was spent by an earlier accept";
        // Launches go last, so that the unused offers beside them do not shrink the offer window.
        let (used, unused): (Vec<_>, Vec<_>) =
            uses.into_iter().partition(|(_, used)| !used.launches.is_empty());
        for (id, Use { hit_headroom, .. }) in unused {
            self.close(id, Outcome::Declined { refuse: Seconds::new(0), hit_headroom }, fate);
        }
        let mut launched = Vec::new();
        for (id, Use { launches, hit_headroom, .. }) in used {
            let held = &self.offers.held[&id];
            launched.extend(launches.iter().map(|launch| NewTask {
                agent: held.grant.offer.agent.clone(),
                allocation: launch.allocation.clone(),
                permit_ends: launch.permit.until,
                in_gang: !held.gang.is_empty(),
                is_ahead: launch.is_ahead,
            }));
            self.close(id, Outcome::Launched { launches, hit_headroom }, fate);
            self.demand.announce_launch(self.ctx.now);
        }
        launched
    }
}
