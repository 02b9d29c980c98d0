//! One node of the fair queue, and where it stands among its siblings.

use std::cell::OnceCell;
use std::cmp::Reverse;

use bus_schema::internal::{Party, ResourceSeconds, Time, Usage};
use bus_schema::{Kind, Milli, Resources, RoleName, UserName};

use super::queue::Queue;
use crate::core::state::amounts::WakeCondition;
use crate::core::state::keys::{NodeKey, RequestKey};

/// The share of a node of weight 1 that holds all of something.
pub const FULL_SHARE: u64 = 1 << 32;

/// For each rank of a party's requests, from the best: the latest that any up to there began to wait.
pub type Seniorities = Vec<(Rank, Time)>;

/// What sort of request it is. Every request of one class goes before all of a later one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Urgent,
    /// Only in a rank: of a role that is below its guarantee.
    Guaranteed,
    Overdue,
    Ordinary,
    /// As [`Self::Guaranteed`].
    GuaranteedPreemptible,
    Preemptible,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    /// Its place in [`Kind::BUILT_IN`]. `None` stands for any custom resource.
    pub dominant: Option<u8>,
    /// GPUs that a role holds weigh only on its requests for GPUs.
    pub gpus: bool,
    pub class: Class,
}

impl Lane {
    pub fn of(shape: &Resources, class: Class, total: &Resources) -> Self {
        let part =
            |&(kind, amount): &(Kind<'_>, u64)| share_of(amount, total.get(kind), Milli::ONE);
        let dominant = shape.iter().filter(|(kind, _)| *kind != Kind::Ports).max_by_key(part);
        let dominant = dominant.map_or(Kind::Cpus, |(kind, _)| kind);
        Self {
            dominant: (0..).zip(Kind::BUILT_IN).find(|&(_, kind)| kind == dominant).map(|it| it.0),
            gpus: shape.gpus > Milli::ZERO,
            class,
        }
    }
}

pub fn share_of(amount: u64, total: u64, weight: Milli) -> u64 {
    if weight == Milli::ONE && amount < FULL_SHARE {
        return (amount * FULL_SHARE).checked_div(total).unwrap_or(0);
    }
    let scaled = u128::from(amount) * u128::from(FULL_SHARE) * u128::from(Milli::ONE.0);
    let share = scaled.checked_div(u128::from(total) * u128::from(weight.0)).unwrap_or(0);
    u64::try_from(share).unwrap_or(u64::MAX)
}

/// Lower goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub class: Class,
    pub priority: Reverse<i32>,
    /// Of a request, this is its [`Node::score`].
    pub share: u64,
    pub leeway: u64,
}

impl Rank {
    /// That of a request which holds an agent. Roles that share evenly pass each other with every
    /// task, and a hold that gave way each time would never fill.
    pub fn with_leeway(self) -> Self {
        Self { share: self.share.saturating_sub(self.leeway), leeway: 0, ..self }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShareOwner {
    Root,
    Role(RoleName),
    /// The parties directly in a role.
    Members(RoleName),
    /// With how far these of its requests outrank other users'.
    Party(Party, i32),
    Request(RequestKey),
}

/// Whose past use a node has. A user's counts for all their frameworks in a role.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum PastOwner {
    All,
    Role(RoleName),
    Members(RoleName),
    User(RoleName, UserName),
}

impl ShareOwner {
    pub fn past_owner(&self) -> Option<PastOwner> {
        Some(match self {
            Self::Root => PastOwner::All,
            Self::Role(role) => PastOwner::Role(role.clone()),
            Self::Members(role) => PastOwner::Members(role.clone()),
            Self::Party(Party(role, _, user), _) => PastOwner::User(role.clone(), user.clone()),
            Self::Request(_) => return None,
        })
    }
}

/// Where a node stands among its siblings.
pub type Place = (Rank, Time, NodeKey);

/// A node's part in one lane.
pub struct InLane {
    pub lane: Lane,
    /// Its children that have a request queued.
    pub queue: Queue<Place>,
    /// Its own entry in its parent's queue.
    pub entry: Option<(Place, WakeCondition)>,
}

pub struct Node {
    pub owner: ShareOwner,
    pub parent: NodeKey,
    pub depth: u8,
    pub children: u32,
    pub sub_roles: u32,
    pub priority: i32,
    /// Only a request has one, which orders it among its party's of one priority.
    pub score: u64,
    pub weight: Milli,
    pub guarantee: Resources,
    pub usage: Usage,
    pub past: ResourceSeconds,
    /// In order.
    pub lanes: Vec<InLane>,
    /// Of a party's requests. It is worked out when needed, and kept until one of them moves.
    pub seniorities: OnceCell<Seniorities>,
    /// The weights of its children that contend for resources, and whether it does itself.
    pub contending_weight: u64,
    pub contends: bool,
}

impl Node {
    pub fn lane(&self, lane: Lane) -> Option<&InLane> {
        self.lanes.iter().find(|it| it.lane == lane)
    }

    pub(super) fn join(&mut self, lane: Lane) -> usize {
        self.lanes.binary_search_by_key(&lane, |it| it.lane).unwrap_or_else(|at| {
            self.lanes.reserve_exact(1);
            self.lanes.insert(at, InLane { lane, queue: Queue::default(), entry: None });
            at
        })
    }

    /// What it is guaranteed of the kinds that requests in this lane may ask for.
    pub fn promised(&self, lane: Lane) -> impl Iterator<Item = (Kind<'_>, u64)> {
        self.guarantee.iter().filter(move |&(kind, _)| lane.gpus || kind != Kind::Gpus)
    }
}
