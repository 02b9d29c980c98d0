//! What proxies and allocators say to each other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    Epoch, Forecast, KillOrder, Launch, LaunchId, OfferId, Permit, Place, Shape, ShardId, ShardRun,
    Status, Time,
};
use crate::v1::{Offer, RescindReason};
use crate::{AgentName, FrameworkId, Milli, RoleName, Seconds, WantId};

/// What a proxy asks of one shard for one want.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub want: WantId,
    pub shape: Shape,
    /// When the work that it would launch next began to wait.
    pub since: Time,
    /// Of its tasks, if any like them have ended.
    pub forecast: Option<Forecast>,
    /// Smaller requests have passed it for too long, so it goes before them.
    pub is_overdue: bool,
    /// Its tasks and offered slots, cluster-wide, unless each of those was a job by itself.
    pub running: u32,
    /// Availabilities repeat this, so that a late one is not taken for an answer.
    pub round: u64,
    pub orders: Orders,
    /// The places that a gang is to take or to wait for, by their names. None means any.
    pub places: Vec<String>,
    /// If a gang has lost a member: how many of its members are or were on each of this shard's agents.
    pub kept: BTreeMap<AgentName, u32>,
    /// Some of such a gang's members have not ended, and take up the quota that it will need.
    pub has_tasks: bool,
}

/// The part of an [`Ask`] that differs between shards.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders {
    /// Slots to offer now. A gang's are offered all together or not at all.
    pub take: u32,
    /// Slots for which freed resources may be held.
    pub hold: u32,
    /// It has waited long enough for that to be worth what it leaves idle.
    pub may_hold: bool,
    /// It has held for so long that it holds one more, in case the others never drain.
    pub holds_spare: bool,
    /// It has held for so long that work which backfills no longer makes room for more such work.
    pub is_out_of_patience: bool,
    /// Slots for which lent resources may be taken back.
    pub reclaim: u32,
    /// It asks for GPU memory, and takes only a GPU that is begun or a device of at most twice its size.
    /// Every shard is asked so first, since one may have only far larger ones.
    pub is_choosy: bool,
    /// No shard had room on the agents that suit it best, so work without GPUs may go to GPU machines,
    /// and a fraction to a GPU that another user is on.
    pub spilled: bool,
    /// Headroom would keep it out of even an empty cluster.
    pub needs_headroom: bool,
    /// The cluster could run it if it were empty, so it is worth making others wait for it.
    pub feasible: bool,
    /// When time limits will have readied all of a gang's holds, on every shard; 0 if they do not say.
    pub ready_by: Time,
    /// The same by forecasts.
    pub expected_by: Time,
}

/// Smaller requests are passing one that waits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PassedOver {
    /// Some are another user's.
    pub by_others: bool,
    /// If it goes before them, no other request of its user may do so for this long.
    pub price: Seconds,
}

/// When holds would give a request the slots that it is to hold on a shard, and one more.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rooms {
    /// A gang's [`Orders::hold`] when this was worked out, and otherwise 1.
    pub slots: u32,
    pub last: RoomOutlook,
    pub next: RoomOutlook,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RoomOutlook {
    #[default]
    NotAsked,
    /// There is nothing to judge by.
    Unknown,
    By(Time),
}

/// A shard's answer to an [`Ask`] that it cannot meet now, or that only asks how a gang would fare.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Availability {
    pub round: u64,
    /// Slots that are free for it.
    pub free: u32,
    /// The same, with those that can be taken back for it.
    pub soon: u32,
    /// Those of them for which no ordinary job would end.
    pub gentle: u32,
    /// How many tasks would end for the cheapest slot that is not free: ordinary jobs, preemptible tasks
    /// within their guarantee, and others.
    pub least_harm: [u32; 3],
    /// If a guarantee is the ground for that: the slots left of it, which all shards together may take back.
    pub guaranteed: Option<u32>,
    /// When time limits will have readied its holds here, if they say.
    pub ready_by: Option<Time>,
    pub room: Rooms,
    pub passed_over: Option<PassedOver>,
    /// Slots that it would have on empty agents.
    pub ever: u32,
    /// The same, if it could take headroom.
    pub ever_with_headroom: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct DemandUpdate {
    /// The roles in which it takes classic offers.
    pub classic: Vec<RoleName>,
    pub preemptible: bool,
    pub asks: Vec<Ask>,
    pub withdrawn: Vec<WantId>,
    /// If set, `asks` is complete and these are all of this shard's offers that the proxy holds.
    pub whole: Option<Vec<OfferId>>,
    /// The last offer from this shard that `asks` takes account of.
    pub seen: Option<OfferId>,
    /// Counters rather than commands, so that a lost message loses nothing. A rise in the first clears
    /// filters, in the second reopens the window, and in the third says that it launched somewhere.
    pub changes: u64,
    pub revivals: u64,
    pub launches: u64,
    /// The roles that were revived by name, each with `revivals` as of then. Older filters spare them.
    pub revived: BTreeMap<RoleName, u64>,
}

/// What became of an offer.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Outcome<L = Launch> {
    /// A launch for whole GPUs names none, and the allocator picks the best-connected of the offer's.
    Launched {
        launches: Vec<L>,
        hit_headroom: bool,
    },
    Declined {
        refuse: Seconds,
        hit_headroom: bool,
    },
    /// It expired or was recalled while the framework sat on it.
    Lapsed,
    /// It is returned through no fault of the framework.
    Surplus,
}

/// From a proxy to an allocator.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FrameworkNote {
    pub framework: FrameworkId,
    /// Rises with each session and each life of the proxy, and voids what an earlier term asked or held.
    pub term: u64,
    /// Of the proxies' lease. It counts before `term`, which a proxy that was replaced can still raise.
    pub epoch: Epoch,
    /// Rises with each note of a term.
    pub seq: u64,
    #[serde(with = "super::packing::outcomes")]
    pub outcomes: Vec<(OfferId, Outcome)>,
    pub demand: Option<DemandUpdate>,
    /// Asks for a [`ToProxy::Census`].
    pub census: bool,
    /// Asks that the census list [`AgentPage`].
    pub page: Option<AgentPageQuery>,
    /// Agents of this shard that do not answer. Those that are silent get a [`ToProxy::AgentSilent`].
    pub missing: Vec<AgentName>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AgentPageQuery {
    /// The answer repeats it, so that a late one is not taken for news.
    pub round: u64,
    pub after: Option<AgentName>,
}

/// A page, by name, of the agents that may have a framework's launches or final statuses.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AgentPage {
    pub query: AgentPageQuery,
    pub agents: Vec<AgentName>,
    pub more: bool,
    /// Every agent on the roster has registered with this allocator.
    pub whole: bool,
    /// None of them will start another launch of an earlier proxy, so the list can lack no agent.
    pub fenced: bool,
    /// When this allocator began, as in its offers' ids.
    pub started: Time,
}

/// Which message of an answer to [`super::ToAgent::Count`] this is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct CountPart {
    pub round: Time,
    pub index: u32,
    pub parts: u32,
}

/// An offer on its way to a proxy.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub id: OfferId,
    pub permit: Permit,
    /// Of the ask that it answers.
    pub round: u64,
    pub offer: Offer,
    /// If its want is [sized by the GPU](Shape::is_sized_by_gpu): each slot's GPU, and how much of it.
    pub gpu_shares: Vec<(String, Milli)>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardNews {
    pub grants: Vec<Grant>,
    /// The proxy gives these back unless they are already accepted.
    pub recalls: Vec<(OfferId, RescindReason)>,
    /// Only a gang's has places.
    pub availabilities: Vec<(WantId, Availability, Vec<Place>)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToProxy {
    Shard {
        from: ShardRun,
        term: u64,
        news: ShardNews,
    },
    /// The shard has missed some of this framework's demand, and needs it whole.
    Resync(ShardId),
    /// The shard has passed over a note, since it knows of this later epoch of the proxies' lease.
    Outranked(Epoch),
    /// Whether every agent of the shard is being heard, so that no task can be running unseen.
    Census {
        shard: ShardId,
        all_heard: bool,
        page: Option<AgentPage>,
    },
    Statuses {
        agent: AgentName,
        statuses: Vec<Status>,
        part: Option<CountPart>,
    },
    /// This member of a gang is being preempted, so the other members should have their grace now too.
    Preempting(LaunchId, KillOrder),
    /// These launches have not started and never will.
    NeverStarted {
        agent: AgentName,
        launches: Vec<LaunchId>,
        message: String,
    },
    /// From an allocator, repeated while the agent is silent. `silence` reaches
    /// [`super::timing::AGENT_LOST_AFTER`] only once it is stored that the agent is given up.
    AgentSilent {
        agent: AgentName,
        silence: Seconds,
        /// It was an administrator who gave it up.
        forgotten: bool,
    },
}
