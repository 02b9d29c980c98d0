//! Turns the tasks of an accept into launches, each cut from its offer.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{
    Allocation, Launch, LaunchId, Neighbours, OfferId, Origin, packed_bytes,
};
use bus_schema::limits::{
    BYTES_PER_TEXT, MAX_COPIED_BYTES, MAX_LAUNCHES_BYTES, MAX_TASKS_PER_FRAMEWORK,
};
use bus_schema::v1::{Accepted, Code, DEFAULT_GRACE, Problem, RejectedTask, Task, TaskCopy};
use bus_schema::{TaskId, quote};

use super::Offers;
use super::check_task::check_task;
use super::remainder::{Piece, Remainder};
use crate::core::context::{Context, Outbox};
use crate::core::demand::{Demand, over_max_time};
use crate::core::items::Item;
use crate::core::tasks::Tasks;

/// What an offer's outcome takes beside its launches, in JSON.
const OUTCOME_BYTES: usize = 110;
/// What a launch adds to its task on the way to the agent, in JSON, besides the names in it.
const LAUNCH_OVERHEAD_BYTES: usize = 700;
const NOTHING_TO_FOLLOW: &str = "a task that is given ahead needs an earlier task on its offer with the same \
     resources, time limit, grace and `preemptible`, and can have no GPUs, ports or gang";

/// One open offer of the call, and what has been cut from it.
pub struct Use {
    remainder: Remainder,
    pub launches: Vec<Launch>,
    pub hit_headroom: bool,
}

/// Cuts the tasks of one accept. It changes nothing else, so no offer is spent yet.
pub struct Cutter<'a> {
    ctx: &'a Context,
    demand: &'a Demand,
    offers: &'a Offers,
    tasks: &'a Tasks,
    /// The offers that the call names, and those of them that are open.
    named: &'a [String],
    uses: BTreeMap<OfferId, Use>,
    origin: Origin,
    traceparent: Option<String>,
    /// Of the tasks that have been cut so far.
    ids: BTreeSet<TaskId>,
    bytes: usize,
    limit_warnings: Vec<String>,
}

fn too_many_copies(counted: &str, most: usize) -> Problem {
    let message = format!(
        "its tasks take more than {most} bytes, {counted}: shorten their commands, environments or \
         output paths; its offers are still open"
    );
    Problem::new(Code::TooLarge, message)
}

impl<'a> Cutter<'a> {
    pub fn new(
        ctx: &'a Context,
        demand: &'a Demand,
        offers: &'a Offers,
        tasks: &'a Tasks,
        named: &'a [String],
        origin: Origin,
        traceparent: Option<String>,
    ) -> Self {
        let mut uses = BTreeMap::new();
        for id in named.iter().filter_map(|name| offers.open_id(name)) {
            let remainder = Remainder::of(&offers.held[&id].grant);
            uses.insert(id, Use { remainder, launches: Vec::new(), hit_headroom: false });
        }
        Self {
            ctx,
            demand,
            offers,
            tasks,
            named,
            uses,
            origin,
            traceparent,
            ids: BTreeSet::new(),
            bytes: 0,
            limit_warnings: Vec::new(),
        }
    }

    /// Each task comes with its size in the call.
    pub fn cut_all(
        mut self,
        tasks: Vec<(Item<Task>, usize)>,
        copies: Vec<Item<TaskCopy>>,
        out: &mut Outbox,
    ) -> Result<(BTreeMap<OfferId, Use>, Accepted), Problem> {
        // Before any copy is made, since one that is then rejected has cost as much.
        if let Some((Ok(first), bytes)) = tasks.first() {
            let texts = first.process().text_count() + 2 * first.labels.len();
            if (bytes + texts * BYTES_PER_TEXT) * copies.len() > MAX_COPIED_BYTES {
                return Err(too_many_copies("with each copy whole", MAX_COPIED_BYTES));
            }
        }
        let of_tasks =
            tasks.iter().flat_map(|(task, _)| task).map(|task| (&task.offer, &task.port_numbers));
        let of_copies = copies.iter().flatten().map(|copy| (&copy.offer, &copy.port_numbers));
        for (offer, ports) in of_tasks.chain(of_copies).filter(|(_, ports)| !ports.is_empty()) {
            let offer =
                offer.as_ref().or(self.named.first()).and_then(|it| self.offers.open_id(it));
            if let Some(used) = offer.and_then(|offer| self.uses.get_mut(&offer)) {
                used.remainder.set_aside(ports);
            }
        }

        let original = tasks.first().filter(|_| !copies.is_empty()).map(|(task, _)| task.clone());
        let copies = copies.into_iter().filter_map(|copy| {
            Some(match (copy, original.as_ref()?) {
                (Ok(copy), Ok(original)) => Ok(copy.of(original)),
                (Ok(copy), Err((_, problem))) => Err((copy.id.to_string(), problem.clone())),
                (Err(unread), _) => Err(unread),
            })
        });
        let tasks = tasks.into_iter().map(|(task, bytes)| (task, Some(bytes)));
        let mut reply = Accepted::new();
        for (task, bytes) in tasks.chain(copies.map(|copy| (copy, None))) {
            let cut = task.and_then(|task| {
                let id = task.id.clone();
                self.cut_task(task, bytes).map_err(|problem| (id.to_string(), problem))?;
                Ok(id)
            });
            match cut {
                Ok(id) => reply.accepted.push(id),
                Err((id, Problem { code, message, .. })) => {
                    reply.rejected.push(RejectedTask::new(id, code, message))
                }
            }
        }
        self.introduce_neighbours();
        let launches = self.uses.values().flat_map(|used| &used.launches);
        let room = MAX_LAUNCHES_BYTES.saturating_sub(self.uses.len() * OUTCOME_BYTES);
        if original.is_some() && packed_bytes(launches) > room {
            return Err(too_many_copies("with what they share counted once", room));
        }
        self.limit_warnings.into_iter().for_each(|message| out.warn(Code::TimeLimitCut, message));
        Ok((self.uses, reply))
    }

    /// The open offer that a task names.
    fn offer_for(&self, task: &Task) -> Result<OfferId, Problem> {
        let name = match (&task.offer, self.named) {
            (Some(name), named) if named.contains(name) => name,
            (Some(name), _) => {
                return Err(Problem::new(
                    Code::BadRequest,
                    format!("its offer {} is not in the call's `offers`", quote(name)),
                ));
            }
            (None, [only]) => only,
            (None, _) => {
                return Err(Problem::new(
                    Code::BadRequest,
                    "the call names several offers: say in `offer` which one the task uses",
                ));
            }
        };
        self.offers.open_id(name).ok_or_else(|| {
            if self
                .offers
                .closed
                .answer(name)
                .is_some_and(|first| first.reply.accepted.contains(&task.id))
            {
                return Problem::new(
                    Code::DuplicateTask,
                    format!("an earlier accept of offer {name} launched a task with this id"),
                );
            }
            Problem::new(
                Code::StaleOffer,
                format!(
                    "offer {} {}: use the next offer",
                    quote(name),
                    self.offers.closed.fate(name)
                ),
            )
        })
    }

    /// `bytes` is its size in the call. A copy has none, since copies are weighed together.
    fn cut_task(&mut self, mut task: Task, mut bytes: Option<usize>) -> Result<(), Problem> {
        let id = self.offer_for(&task);
        if let (None, Ok(id)) = (&task.image, &id) {
            task.image =
                self.demand.plan_for(&self.offers.held[id].grant).and_then(|it| it.image.clone());
            bytes = bytes.map(|bytes| bytes + task.image.as_ref().map_or(0, String::len));
        }
        let process = task.process();
        // A task that counts on its want's image has no other mistake than its offer.
        if id.is_ok() || !task.command.is_empty() {
            check_task(&task, &process)?;
        }
        let id = id?;
        let grant = &self.offers.held[&id].grant;
        if task.image.is_some() && !grant.offer.runs_images {
            let message = format!(
                "agent {} cannot run images: use an offer with `runs_images`, or give the want an `image`",
                grant.offer.agent
            );
            return Err(Problem::new(Code::ExceedsOffer, message));
        }
        if self.tasks.get(&task.id).is_some() || self.ids.contains(&task.id) {
            return Err(Problem::new(
                Code::DuplicateTask,
                "a task has this id already: choose another, or acknowledge that task's final update first",
            ));
        }
        if self.tasks.len() + self.ids.len() >= MAX_TASKS_PER_FRAMEWORK {
            return Err(Problem::new(
                Code::TooLarge,
                format!(
                    "the framework has {MAX_TASKS_PER_FRAMEWORK} tasks: acknowledge final updates"
                ),
            ));
        }
        let owner = task.user.clone().unwrap_or_else(|| self.ctx.id.user.clone());
        if owner != self.ctx.id.user && !self.ctx.id.is_batch() {
            return Err(Problem::new(
                Code::NotPermitted,
                format!("user {} may not launch tasks as {owner}", self.ctx.id.user),
            ));
        }
        if grant.offer.preemptible && task.preemptible == Some(false) {
            return Err(Problem::new(
                Code::ExceedsOffer,
                "its offer is for preemptible tasks only: declare a want with `preemptible` false",
            ));
        }
        // Backfill let the offer in on the strength of its want's limit.
        let want_limit = self.demand.plan_for(grant).and_then(|plan| plan.shape.time_limit);
        let time_limit =
            self.ctx.roles.time_limit(&grant.offer.role, task.time_limit_secs.or(want_limit));
        if let Some((own, most)) = time_limit.zip(want_limit).filter(|(own, most)| own > most) {
            return Err(Problem::new(
                Code::ExceedsOffer,
                format!(
                    "its time limit is {own} and its offer was made for {most}: raise the want's"
                ),
            ));
        }
        let names = grant.offer.role.as_str().len()
            + grant.offer.want.as_ref().map_or(0, |want| want.as_str().len())
            // The user's name is also the owner's, as a rule.
            + 2 * self.ctx.id.user.as_str().len()
            + self.ctx.id.name.as_str().len()
            + self.traceparent.as_ref().map_or(0, String::len);
        let bytes = self.bytes + bytes.map_or(0, |bytes| bytes + names + LAUNCH_OVERHEAD_BYTES);
        if bytes > MAX_LAUNCHES_BYTES {
            return Err(Problem::new(
                Code::TooLarge,
                "the call's tasks do not fit one message: launch this one from the next offer",
            ));
        }

        let Some(used) = self.uses.get_mut(&id) else {
            return Err(Problem::new(Code::StaleOffer, "its offer is not open"));
        };
        let piece = match task.ahead {
            true => Piece::unplaced(&task),
            false => (used.remainder.cut(&task))
                .inspect_err(|problem| used.hit_headroom |= problem.code == Code::GpuHeadroom)?,
        };
        let account = self.ctx.users.account(&owner);
        let owner_is_claimed = self.ctx.users.is_only_claimed(&owner);
        let shape = self.demand.plan_for(grant).map(|plan| &plan.shape);
        let allocation = Allocation {
            launch: LaunchId { offer: id, index: used.launches.len() as u32 },
            framework: self.ctx.id.clone(),
            task: task.id,
            owner_since: self.ctx.users.since(&owner),
            owner,
            role: grant.offer.role.clone(),
            want: grant.offer.want.clone(),
            resources: piece.resources,
            gpus: piece.gpus,
            ports: piece.ports,
            preemptible: task.preemptible.unwrap_or(grant.offer.preemptible),
            urgent: shape.is_some_and(|shape| shape.preempts_after.is_some()),
            gang: shape.and_then(|shape| shape.gang),
            time_limit,
            grace: task.grace_secs.unwrap_or(DEFAULT_GRACE),
            labels: task.labels,
            origin: self.origin,
            heir_of: None,
        };
        if task.ahead && !used.launches.iter().any(|it| allocation.may_follow(&it.allocation)) {
            return Err(Problem::new(Code::ExceedsOffer, NOTHING_TO_FOLLOW));
        }
        self.ids.insert(allocation.task.clone());
        self.bytes = bytes;
        let excess = over_max_time(&self.ctx.roles, &grant.offer.role, task.time_limit_secs);
        let warning = |excess| format!("task {}: {excess}", quote(allocation.task.as_str()));
        self.limit_warnings.extend(excess.map(warning));
        used.launches.push(Launch {
            is_ahead: task.ahead,
            account,
            owner_is_claimed,
            traceparent: self.traceparent.clone(),
            ..Launch::new(allocation, grant.permit, process)
        });
        Ok(())
    }

    /// Their allocator adds their GPUs, once it has picked them.
    fn introduce_neighbours(&mut self) {
        for (offer, Use { launches, .. }) in &mut self.uses {
            if launches.len() > 1 && !self.offers.held[offer].gang.is_empty() {
                let (id, members) = (launches[0].allocation.launch, launches.len() as u32);
                for launch in launches {
                    launch.neighbours = Some(Neighbours { id, members, gpus: Vec::new() });
                }
            }
        }
    }
}
