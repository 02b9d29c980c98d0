//! Where internal messages go.

use super::{ShardId, ToAgent, ToProxy, ToShard};
use crate::{AgentName, FrameworkId, subject};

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
                ["tender.internal.shard", &shard.to_string(), "agent", report.agent.as_str()]
                    .join(".")
            }
            Post::Shard(shard, _) => format!("tender.internal.shard.{shard}.server"),
            Post::AllShards(_) => ALL_SHARDS.to_owned(),
            Post::Agent(agent, _) => agent_subject(agent),
            Post::AllAgents(_) => ALL_AGENTS.to_owned(),
            Post::Proxy(
                FrameworkId { user, name },
                ToProxy::Statuses { agent, .. } | ToProxy::NeverStarted { agent, .. },
            ) => ["tender.internal.proxy", user.as_str(), name.as_str(), "agent", agent.as_str()]
                .join("."),
            Post::Proxy(FrameworkId { user, name }, _) => {
                ["tender.internal.proxy", user.as_str(), name.as_str(), "other"].join(".")
            }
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
    ["tender.internal.agent", agent.as_str()].join(".")
}

/// The [`super::Directory`], for servers.
pub const DIRECTORY: &str = "tender.internal.directory.servers";
/// [`super::Directory::for_agents`].
pub const AGENTS_DIRECTORY: &str = "tender.internal.directory.agents";
/// An agent that has just started asks for it, and is answered on [`directory_subject`].
pub const DIRECTORY_ASKS: &str = "tender.internal.directory.ask.agent.*";

pub fn directory_ask_subject(agent: &AgentName) -> String {
    format!("tender.internal.directory.ask.agent.{agent}")
}

pub fn directory_subject(agent: &AgentName) -> String {
    format!("tender.internal.directory.agent.{agent}")
}

/// All that an agent publishes to, but for inboxes.
pub fn agent_says(agent: &AgentName) -> Vec<String> {
    vec![
        format!("tender.internal.shard.*.agent.{agent}"),
        format!("tender.internal.proxy.*.*.agent.{agent}"),
        directory_ask_subject(agent),
    ]
}

/// All that an agent subscribes to.
pub fn agent_hears(agent: &AgentName) -> Vec<String> {
    vec![
        agent_subject(agent),
        ALL_AGENTS.into(),
        directory_subject(agent),
        AGENTS_DIRECTORY.into(),
        super::agent_inbox(agent.as_str()) + ">",
        subject::logs_requests(agent),
        subject::attach_requests(agent),
    ]
}

/// The agent that NATS vouches for as the sender, if the subject is one of [`agent_says`].
pub fn sending_agent(subject: &str) -> Option<&str> {
    let (rest, name) = subject.strip_prefix("tender.internal.")?.rsplit_once('.')?;
    let rest = rest.strip_suffix(".agent")?;
    // The count of tokens tells it from a subject with a framework that is named `agent`.
    match (rest.split_once('.')?.0, rest.split('.').count()) {
        ("shard" | "directory", 2) | ("proxy", 3) => Some(name),
        _ => None,
    }
}

/// The framework whose proxy a message on [`PROXIES`] is for.
pub fn parse_proxy_subject(subject: &str) -> Option<FrameworkId> {
    let mut tokens = subject.strip_prefix("tender.internal.proxy.")?.split('.');
    Some(FrameworkId::new(tokens.next()?.parse().ok()?, tokens.next()?.parse().ok()?))
}
