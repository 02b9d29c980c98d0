//! Where internal messages go.

use super::{ShardId, ToAgent, ToProxy, ToShard};
use crate::{AgentName, FrameworkId};

/// A message that a core wants sent. Delivery is at most once.
#[derive(Debug, Clone, PartialEq)]
pub enum Post {
    Shard(ShardId, ToShard),
    AllShards(ToShard),
    Agent(AgentName, ToAgent),
    AllAgents(ToAgent),
    Proxy(FrameworkId, ToProxy),
}

impl Post {
    /// What an agent sends has its name in the subject, so that NATS permissions can vouch for it.
    pub fn subject(&self) -> String {
        match self {
            Post::Shard(shard, ToShard::Agent(report)) => {
                format!("tender.internal.shard.{shard}.agent.{}", report.agent)
            }
            Post::Shard(shard, _) => format!("tender.internal.shard.{shard}.server"),
            Post::AllShards(_) => ALL_SHARDS.to_owned(),
            Post::Agent(agent, _) => agent_subject(agent),
            Post::AllAgents(_) => ALL_AGENTS.to_owned(),
            Post::Proxy(framework, ToProxy::Statuses { agent, .. }) => {
                format!("tender.internal.proxy.{framework}.agent.{agent}")
            }
            Post::Proxy(framework, _) => format!("tender.internal.proxy.{framework}.other"),
        }
    }
}

pub const ALL_SHARDS: &str = "tender.internal.shards";
pub const ALL_AGENTS: &str = "tender.internal.agents";
/// Everything for any proxy.
pub const PROXIES: &str = "tender.internal.proxy.>";

/// Everything for one shard, in one subscription so that each sender's order holds.
pub fn shard_subjects(shard: ShardId) -> String {
    format!("tender.internal.shard.{shard}.>")
}

/// Takes a [`super::ShardQuery`].
pub fn shard_query_subject(shard: ShardId) -> String {
    format!("tender.internal.query.{shard}")
}

pub fn agent_subject(agent: &AgentName) -> String {
    format!("tender.internal.agent.{agent}")
}

/// The framework whose proxy a message on [`PROXIES`] is for.
pub fn parse_proxy_subject(subject: &str) -> Option<FrameworkId> {
    let mut tokens = subject.strip_prefix("tender.internal.proxy.")?.split('.');
    Some(FrameworkId::new(tokens.next()?.parse().ok()?, tokens.next()?.parse().ok()?))
}
