//! What a proxy says about its framework: listings, and its own part of an explanation.

use bus_schema::internal::timing::FRAMEWORK_SILENT_AFTER;
use bus_schema::internal::{Inquiry, LaunchId, RoleTable, Shape};
use bus_schema::v1::{
    Cause, Code, Finding, FrameworkRow, FrameworkState, Problem, TaskRow, Trouble, Want,
};
use bus_schema::{Resources, RoleName, WantId, quote};

use super::Proxy;
use super::demand::{check_urgency, check_want, over_max_time};
use crate::ExplainQuery;

/// Each inquiry has every shard look at every agent.
const EXPLAINED_AT_ONCE: usize = 64;

impl Proxy {
    pub fn row(&self) -> Option<FrameworkRow> {
        let record = self.session.record()?;
        let roles =
            || record.roles.iter().chain(self.demand.plans().map(|(_, plan)| &plan.shape.role));
        let state = match () {
            () if self.session.is_being_removed() => FrameworkState::Removing,
            () if self.session.silence(self.ctx.now).is_some() => FrameworkState::Silent,
            () if roles().all(|role| record.suppresses(role)) => FrameworkState::Suppressed,
            () => FrameworkState::Active,
        };
        let mut row = FrameworkRow::new(self.ctx.id.user.clone(), self.ctx.id.name.clone(), state);
        row.roles = record.roles.clone();
        row.declared = record.wants.is_some();
        row.used = Resources::default();
        for entry in
            self.tasks.launched_after(None).filter(|it| !it.is_final() && !it.is_unplaced())
        {
            row.tasks += 1;
            row.used += &entry.status.allocation.resources;
        }
        row.waiting = self
            .demand
            .plans()
            .map(|(id, plan)| u64::from(plan.unmet(self.tasks.count_for(id))))
            .sum();
        for offer in self.offers.open() {
            row.open_offers += 1;
            row.offered += &offer.resources;
        }
        row.offers = self.offers.counts().clone();
        Some(row)
    }

    /// From its last `demand` call.
    pub fn troubles(&self) -> &[Trouble] {
        self.demand.troubles()
    }

    /// The first tasks, in the order of their launches, after this one.
    pub fn task_rows(
        &self,
        after: Option<LaunchId>,
        ended_too: bool,
        limit: usize,
    ) -> Vec<(LaunchId, TaskRow)> {
        let listed = self
            .tasks
            .launched_after(after)
            .filter(|it| (ended_too || !it.is_final()) && !it.is_unplaced());
        let mut rows: Vec<_> =
            listed.take(limit).map(|entry| (entry.status.allocation.launch, entry.row())).collect();
        rows.extend(
            self.tasks.history().filter(|&&(launch, _)| ended_too && Some(launch) > after).cloned(),
        );
        rows.sort_by_key(|&(launch, _)| launch);
        rows.truncate(limit);
        rows
    }

    /// How a want would stand that nobody has declared.
    pub fn trial(
        want: &Want,
        default_role: &RoleName,
        roles: &RoleTable,
    ) -> Result<ExplainQuery, Problem> {
        check_want(want)?;
        let shape = Shape::of(want, default_role, false, roles);
        if let Some(excess) = over_max_time(roles, &shape.role, want.time_limit_secs) {
            return Err(Problem::new(Code::NotPermitted, format!("{excess}: ask for less")));
        }
        if want.urgent {
            check_urgency(roles, &shape.role)?;
        }
        let mut query = ExplainQuery::new(None);
        query.ask(Inquiry::Want { id: want.id.clone(), shape }, Vec::new());
        Ok(query)
    }

    /// Empty `wants` means all.
    pub fn explain(&self, wants: &[WantId]) -> ExplainQuery {
        let mut query = ExplainQuery::new(Some(self.ctx.id.clone()));
        let Some(record) = self.session.record() else { return query };
        if let Some(silence) = self.session.silence(self.ctx.now) {
            let message = format!(
                "it has made no call for {silence}, and offers stop after {FRAMEWORK_SILENT_AFTER}: send `heartbeat`"
            );
            query.note(Finding::new(Cause::Silent, message));
        }
        if let Some(until) = self.recovery.offers_resume_at() {
            let message = format!(
                "a server has just taken over, and offers resume within {}",
                until.since(self.ctx.now)
            );
            query.note(Finding::new(Cause::Failover, message));
        }
        // Batch's are of many users' jobs, and it tells each owner itself.
        if let Some(refused) = self.offers.last_refusal().filter(|_| !self.ctx.id.is_batch()) {
            let task = quote(&refused.task);
            let message =
                format!("its last accept could not launch task {task}: {}", refused.message);
            query.note(Finding::new(Cause::LaunchRefused, message));
        }
        let suppression = |role: &RoleName| {
            if let Err(closed) = self.ctx.users.require_role(&self.ctx.id.user, role) {
                return Some(Finding::new(closed.code.as_str().into(), closed.message));
            }
            let message = format!("it has suppressed offers in role {role}: call `revive`");
            record.suppresses(role).then(|| Finding::new(Cause::Suppressed, message))
        };
        if record.wants.is_none() {
            for role in record.roles.iter().take(EXPLAINED_AT_ONCE) {
                let inquiry =
                    Inquiry::Classic { role: role.clone(), preemptible: record.preemptible };
                query.ask(inquiry, suppression(role).into_iter().collect());
            }
            return query;
        }
        if self.demand.plans().next().is_none() {
            query.note(Finding::new(
                Cause::Satisfied,
                "its demand asks for 0 tasks, so it gets no offers".into(),
            ));
        }
        let asked = self.demand.plans().filter(|(id, _)| wants.is_empty() || wants.contains(id));
        let (waiting, met): (Vec<_>, Vec<_>) =
            asked.partition(|(id, plan)| plan.unmet(self.tasks.count_for(id)) > 0);
        for (id, plan) in waiting.into_iter().take(EXPLAINED_AT_ONCE) {
            let inquiry = Inquiry::Want { id: id.clone(), shape: plan.shape.clone() };
            query.ask(inquiry, suppression(&plan.shape.role).into_iter().collect());
        }
        for (id, plan) in met.into_iter().take(EXPLAINED_AT_ONCE) {
            let (count, tasks, offered) = (plan.count, self.tasks.count_for(id), plan.offered);
            let rule = if plan.shape.gang.is_some() {
                "a gang is offered only while no member lives"
            } else {
                "a task counts until its final update is acknowledged"
            };
            let message = format!(
                "it wants {count} at once, and has {tasks} as tasks and {offered} in open offers; {rule}"
            );
            query.settle(
                &Inquiry::Want { id: id.clone(), shape: plan.shape.clone() },
                Finding::new(Cause::Satisfied, message),
            );
        }
        query
    }
}
