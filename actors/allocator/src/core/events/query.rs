//! Answers for listings and explanations.

use std::collections::BTreeMap;

use bus_schema::internal::{DeviceKind, RoleUse, ShardAnswer, ShardQuery};
use bus_schema::v1::{AgentRow, AgentState, GpuRow};
use bus_schema::{AgentName, Resources, RoleName};

use crate::core::events::{budget, roster};
use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::policy::explain;
use crate::core::policy::ledger::QuotaLedger;
use crate::core::state::State;
use crate::core::state::agent::{Agent, Hindrance};

/// Whatever adopting roles makes possible goes out with the next [`Self::handle`].
pub fn answer(
    state: &mut State,
    index: &mut Index,
    ledger: &mut QuotaLedger,
    out: &mut Outbox,
    query: ShardQuery,
) -> ShardAnswer {
    state.accounts.shares.rerank_changed();
    match query {
        ShardQuery::Agents { after, limit } => {
            ShardAnswer::Agents(agent_rows(state, after.as_ref(), limit as usize))
        }
        ShardQuery::RoleUsage => ShardAnswer::RoleUsage {
            total: state.fleet.capacity.total.clone(),
            roles: role_usage(state),
        },
        ShardQuery::Explain { framework, inquiries } => {
            let framework = framework.and_then(|id| state.framework_keys.get(&id).copied());
            ShardAnswer::Explanations(
                inquiries
                    .into_iter()
                    .map(|inquiry| explain::explain(state, framework, inquiry))
                    .collect(),
            )
        }
        ShardQuery::CouldFit(shape) => ShardAnswer::CouldFit(explain::could_fit(state, &shape)),
        ShardQuery::AdoptRoles(table) => {
            budget::adopt_roles(state, index, ledger, table);
            ShardAnswer::Adopted
        }
        ShardQuery::Maintain(agent, action) => {
            ShardAnswer::Maintained(roster::maintain(state, index, out, &agent, action))
        }
    }
}

fn agent_rows(state: &State, after: Option<&AgentName>, limit: usize) -> Vec<AgentRow> {
    use std::ops::Bound::{Excluded, Unbounded};
    let absent = state.roster.absent.range((after.map_or(Unbounded, Excluded), Unbounded));
    let absent = absent.take(limit).map(|(name, _)| {
        let none = Resources::default();
        let mut row = AgentRow::new(
            name.clone(),
            AgentState::Unreachable,
            state.run.shard.0,
            none.clone(),
            none,
        );
        row.notices.push("it has not reported since its allocator started".into());
        row.notices.extend(state.roster.drain_reason(name).cloned());
        row
    });
    let registered = state.fleet.named_after(after).take(limit).map(|it| agent_row(state, it));
    let mut rows: Vec<_> = registered.chain(absent).collect();
    rows.sort_by(|a, b| a.name.cmp(&b.name));
    rows.truncate(limit);
    rows
}

fn agent_row(state: &State, agent: &Agent) -> AgentRow {
    let machine = &agent.machine;
    let condition = match (&machine.draining, &agent.hindrance) {
        _ if !agent.reachable => AgentState::Unreachable,
        (None, None | Some(Hindrance::Unlisted)) => AgentState::Active,
        _ => AgentState::Draining,
    };
    let mut row = AgentRow::new(
        agent.name.clone(),
        condition,
        state.run.shard.0,
        machine.total.clone(),
        agent.used.clone(),
    );
    row.offered = agent.offered.clone();
    for (number, gpu) in (0..).zip(&machine.gpus) {
        let mut gpu_row =
            GpuRow::new(gpu.uuid.clone(), gpu.minor, gpu.model.clone(), gpu.fault.is_none());
        (gpu_row.mem_mib, gpu_row.mig) = (gpu.mem_mib, gpu.profile());
        gpu_row.mig_share = gpu.slice.as_ref().map(|slice| slice.share);
        gpu_row.used = agent.used_devices[DeviceKind::Gpu].get(number);
        gpu_row.fault = gpu.fault.clone();

        row.gpus.push(gpu_row);
    }
    for (gpu, read) in row.gpus.iter_mut().zip(&agent.gpu_readings).filter(|_| agent.reachable) {
        gpu.utilisation = read.utilisation;
        gpu.mem_used_mib = read.mem_used_mib;
        gpu.idle_secs =
            (read.idle_secs > 0).then(|| bus_schema::Seconds::new(read.idle_secs.into()));
    }
    row.hostname = machine.hostname.clone();
    row.version = machine.version.clone();
    row.address = machine.address.clone();
    row.attributes = machine.attributes.clone();
    row.reserved_for = machine.reserved_for.clone();
    row.notices = machine.notices.clone();
    row.notices.extend(agent.reasons_to_drain().map(str::to_owned));
    row
}

fn role_usage(state: &State) -> Vec<RoleUse> {
    let mut roles: BTreeMap<&RoleName, (Resources, Resources)> = BTreeMap::new();
    for (_, request) in &state.requests {
        roles.entry(&request.shape.role).or_default();
    }
    for tenant in state.accounts.own() {
        roles.entry(&tenant.role).or_default().0 += &tenant.own.all;
    }
    for (_, offer) in state.offers.oldest_first() {
        roles.entry(&offer.role).or_default().1 += &offer.assigned.resources;
    }
    let row = |(role, (all, offered)): (&RoleName, (Resources, Resources))| RoleUse {
        role: role.clone(),
        used: all.minus(&offered),
        offered,
    };
    roles.into_iter().map(row).collect()
}
