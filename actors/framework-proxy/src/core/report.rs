//! What a proxy says about its framework: listings, and its own part of an explanation.

use bus_schema::internal::{Inquiry, LaunchId, RoleTable, Shape};
use bus_schema::v1::{Cause, Code, Finding, FrameworkRow, FrameworkState, Problem, TaskRow, Want};
use bus_schema::{Resources, RoleName, WantId, quote};

use super::Proxy;
use super::demand::{check_want, over_max_time};
use super::session::SILENT_AFTER;
use crate::ExplainQuery;

/// Each inquiry has every shard look at every agent.
const EXPLAINED_AT_ONCE: usize = 64;

impl Proxy {
    pub fn row(&self) -> Option<FrameworkRow> {
        let record = self.record.as_ref()?;
        let roles =
            || record.roles.iter().chain(self.wants.values().map(|pursuit| &pursuit.shape.role));
        let state = match () {
            () if record.removal.is_some() => FrameworkState::Removing,
            () if self.silent => FrameworkState::Silent,
            () if roles().all(|role| record.suppresses(role)) => FrameworkState::Suppressed,
            () => FrameworkState::Active,
        };
        let mut row = FrameworkRow::new(self.id.user.clone(), self.id.name.clone(), state);
        (row.roles, row.declared) = (record.roles.clone(), record.wants.is_some());
        row.used = Resources::default();
        for entry in self.tasks.launched_after(None).filter(|entry| !entry.is_final()) {
            row.tasks += 1;
            row.used += &entry.status.allocation.resources;
        }
        row.waiting =
            self.wants.iter().map(|(id, pursuit)| u64::from(self.unmet(id, pursuit))).sum();
        row.open_offers = self.expiries.len() as u64;
        for held in self.offers.values().filter(|held| held.shown.is_some()) {
            row.offered += &held.grant.offer.resources;
        }
        row.offers = self.offer_counts.clone();
        Some(row)
    }

    /// The first tasks, in the order of their launches, after this one.
    pub fn task_rows(
        &self,
        after: Option<LaunchId>,
        ended_too: bool,
        limit: usize,
    ) -> Vec<(LaunchId, TaskRow)> {
        let listed =
            self.tasks.launched_after(after).filter(|entry| ended_too || !entry.is_final());
        let mut rows: Vec<_> =
            listed.take(limit).map(|entry| (entry.status.allocation.launch, entry.row())).collect();
        rows.extend(
            self.tasks
                .history
                .iter()
                .filter(|&&(launch, _)| ended_too && Some(launch) > after)
                .cloned(),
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
        let mut inquest = ExplainQuery::new(None);
        inquest.ask(Inquiry::Want { id: want.id.clone(), shape }, Vec::new());
        Ok(inquest)
    }

    /// Empty `wants` means all.
    pub fn inquest(&self, wants: &[WantId]) -> ExplainQuery {
        let mut inquest = ExplainQuery::new(Some(self.id.clone()));
        let Some(record) = &self.record else { return inquest };
        if self.silent {
            let silence = self.now.since(self.last_call);
            let message = format!(
                "it has made no call for {silence}, and offers stop after {SILENT_AFTER}: send `heartbeat`"
            );
            inquest.note(Finding::new(Cause::Silent, message));
        }
        if let Some(until) = self.recovering_until {
            let message = format!(
                "a server has just taken over, and offers resume within {}",
                until.since(self.now)
            );
            inquest.note(Finding::new(Cause::Failover, message));
        }
        // Batch's are of many users' jobs, and it tells each owner itself.
        if let Some(refused) = self.last_refusal.as_ref().filter(|_| !self.id.is_batch()) {
            let task = quote(&refused.task);
            let message =
                format!("its last accept could not launch task {task}: {}", refused.message);
            inquest.note(Finding::new(Cause::LaunchRefused, message));
        }
        let suppression = |role: &RoleName| {
            if let Err(closed) = self.users.require_role(&self.id.user, role) {
                return Some(Finding::new(closed.code.as_str().into(), closed.message));
            }
            let message = format!("it has suppressed offers in role {role}: call `revive`");
            record.suppresses(role).then(|| Finding::new(Cause::Suppressed, message))
        };
        if record.wants.is_none() {
            for role in record.roles.iter().take(EXPLAINED_AT_ONCE) {
                let inquiry =
                    Inquiry::Classic { role: role.clone(), preemptible: record.preemptible };
                inquest.ask(inquiry, suppression(role).into_iter().collect());
            }
            return inquest;
        }
        if self.wants.is_empty() {
            inquest.note(Finding::new(
                Cause::Satisfied,
                "its demand asks for 0 tasks, so it gets no offers".into(),
            ));
        }
        let asked = self.wants.iter().filter(|(id, _)| wants.is_empty() || wants.contains(id));
        let (waiting, met): (Vec<_>, Vec<_>) =
            asked.partition(|(id, pursuit)| self.unmet(id, pursuit) > 0);
        for (id, pursuit) in waiting.into_iter().take(EXPLAINED_AT_ONCE) {
            let inquiry = Inquiry::Want { id: id.clone(), shape: pursuit.shape.clone() };
            inquest.ask(inquiry, suppression(&pursuit.shape.role).into_iter().collect());
        }
        for (id, pursuit) in met.into_iter().take(EXPLAINED_AT_ONCE) {
            let (count, tasks, offered) =
                (pursuit.count, self.tasks.count_for(id), pursuit.offered);
            let rule = if pursuit.shape.gang.is_some() {
                "a gang is offered only while no member lives"
            } else {
                "a task counts until its final update is acknowledged"
            };
            let message = format!(
                "it wants {count} at once, and has {tasks} as tasks and {offered} in open offers; {rule}"
            );
            inquest.settle(
                &Inquiry::Want { id: id.clone(), shape: pursuit.shape.clone() },
                Finding::new(Cause::Satisfied, message),
            );
        }
        inquest
    }
}
