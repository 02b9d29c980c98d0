//! What a shard can be sure of about its agents, after a failover or a loss.

use bus_schema::internal::{Epoch, LaunchId, ShardId};
use bus_schema::{AgentName, FrameworkId};

use crate::core::state::State;
use crate::core::state::keys::AgentKey;

/// What an agent still runs of the tasks that were lost with it. Batch decides for its own, unless
/// the agent was forgotten.
pub fn lost_tasks(state: &State, key: AgentKey) -> impl Iterator<Item = (&FrameworkId, LaunchId)> {
    let agent = &state.fleet[key];
    state.roster.loss(&agent.name).into_iter().flat_map(move |loss| {
        let launches = agent.launches.iter();
        let all = launches.map(|(&launch, it)| (&state.accounts[it.tenant].framework, launch));
        all.filter(move |(framework, _)| loss.forgotten || !framework.is_batch())
    })
}

pub fn owns(state: &State, name: &AgentName) -> bool {
    ShardId::of(name, state.shards) == state.run.shard
}

/// Whether it took over so lately that some of its agents may not have reported yet.
pub fn is_recovering(state: &State) -> bool {
    let expects_more = state.roster.began_empty || !state.roster.absent.is_empty();
    state.run.epoch > Epoch(1) && state.now < state.silence.recovers_until && expects_more
}

/// Whether no agent will start a launch of a replaced proxy, even by way of another allocator.
pub fn is_fenced(state: &State) -> bool {
    state.proxy_fence.epoch <= state.proxy_fence.seen_by_all.max(Epoch(1))
}
