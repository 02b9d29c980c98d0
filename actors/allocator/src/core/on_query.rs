//! Answers for listings and explanations.

use std::collections::BTreeMap;

use bus_schema::internal::{RoleUse, ShardAnswer, ShardQuery};
use bus_schema::v1::{AgentRow, AgentState, GpuRow};
use bus_schema::{AgentName, Milli, Resources, RoleName};

use super::Allocator;
use super::agent::{Agent, Hindrance};

impl Allocator {
    /// Whatever adopting roles makes possible goes out with the next [`Self::handle`].
    pub fn answer(&mut self, query: ShardQuery) -> ShardAnswer {
        self.accounts.shares.rerank_changed();
        match query {
            ShardQuery::Agents { after, limit } => {
                ShardAnswer::Agents(self.agent_rows(after.as_ref(), limit as usize))
            }
            ShardQuery::RoleUsage => ShardAnswer::RoleUsage {
                total: self.fleet.capacity.total.clone(),
                roles: self.role_usage(),
            },
            ShardQuery::Survey { framework, inquiries } => {
                let framework = framework.and_then(|id| self.framework_keys.get(&id).copied());
                ShardAnswer::Surveys(
                    inquiries.into_iter().map(|inquiry| self.survey(framework, inquiry)).collect(),
                )
            }
            ShardQuery::CouldFit(shape) => ShardAnswer::CouldFit(self.could_fit(&shape)),
            ShardQuery::AdoptRoles(table) => {
                self.adopt_roles(table);
                ShardAnswer::Adopted
            }
            ShardQuery::Maintain(agent, action) => {
                ShardAnswer::Maintained(self.maintain(&agent, action))
            }
        }
    }

    fn agent_rows(&self, after: Option<&AgentName>, limit: usize) -> Vec<AgentRow> {
        use std::ops::Bound::{Excluded, Unbounded};
        let absent = self.roster.absent.range((after.map_or(Unbounded, Excluded), Unbounded));
        let absent = absent.take(limit).map(|(name, _)| {
            let (state, none) = (AgentState::Unreachable, Resources::default());
            let mut row = AgentRow::new(name.clone(), state, self.run.shard.0, none.clone(), none);
            row.notices.push("it has not reported since its allocator started".into());
            row.notices.extend(self.roster.drain_reason(name).cloned());
            row
        });
        let registered = self.fleet.named_after(after).take(limit).map(|it| self.agent_row(it));
        let mut rows: Vec<_> = registered.chain(absent).collect();
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        rows.truncate(limit);
        rows
    }

    fn agent_row(&self, agent: &Agent) -> AgentRow {
        let machine = &agent.machine;
        let state = match (&machine.draining, &agent.hindrance) {
            _ if !agent.reachable => AgentState::Unreachable,
            (None, None | Some(Hindrance::Unlisted)) => AgentState::Active,
            _ => AgentState::Draining,
        };
        let mut row = AgentRow::new(
            agent.name.clone(),
            state,
            self.run.shard.0,
            machine.total.clone(),
            agent.used.clone(),
        );
        row.offered = agent.offered.clone();
        for (gpu, used) in machine.gpus.iter().zip(agent.gpus_used()) {
            let mut gpu_row =
                GpuRow::new(gpu.uuid.clone(), gpu.minor, gpu.model.clone(), gpu.fault.is_none());
            (gpu_row.mem_mib, gpu_row.used, gpu_row.fault) =
                (gpu.mem_mib, Milli(used), gpu.fault.clone());

            row.gpus.push(gpu_row);
        }
        for (gpu, read) in row.gpus.iter_mut().zip(&agent.gpu_readings).filter(|_| agent.reachable)
        {
            (gpu.utilisation, gpu.mem_used_mib) = (read.utilisation, read.mem_used_mib);
        }
        row.hostname = machine.hostname.clone();
        row.address = machine.address.clone();
        row.attributes = machine.attributes.clone();
        row.reserved_for = machine.reserved_for.clone();
        row.notices = machine.notices.clone();
        row.notices.extend(agent.reasons_to_drain().map(str::to_owned));
        row
    }

    fn role_usage(&self) -> Vec<RoleUse> {
        let mut roles: BTreeMap<&RoleName, (Resources, Resources)> = BTreeMap::new();
        for (_, request) in &self.requests {
            roles.entry(&request.shape.role).or_default();
        }
        for tenant in self.accounts.own() {
            roles.entry(&tenant.role).or_default().0 += &tenant.own.all;
        }
        for (_, offer) in self.offers.oldest_first() {
            roles.entry(&offer.role).or_default().1 += &offer.lot.resources;
        }
        let row = |(role, (all, offered)): (&RoleName, (Resources, Resources))| RoleUse {
            role: role.clone(),
            used: all.minus(&offered),
            offered,
        };
        roles.into_iter().map(row).collect()
    }
}
