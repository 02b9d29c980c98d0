//! A request for resources, and the lists that it is on while it waits.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bus_schema::internal::{
    Availability, Forecast, Orders, Party, PassedOver, Place, PlaceProspect, Rooms, Shape, Time,
};
use bus_schema::{AgentName, FrameworkId, Kind, Milli, Resources, UserName};

use crate::core::state::amounts::Size;
use crate::core::state::framework::Topic;
use crate::core::state::keys::{
    AccountKey, AgentKey, FrameworkKey, NodeKey, OfferKey, RequestKey, TenantKey,
};
use crate::core::state::shares::{Class, Lane, ShareOwner};
use crate::core::state::usage::Accounts;

/// A place in the rotation. Those that sat on their last offer come after all that answered theirs.
pub type Turn = (bool, i64);

/// How a request is counted, so that [`requests::requeue`] can undo it.
#[derive(Default, Clone, Copy)]
pub struct Standing {
    pub queued: bool,
    pub in_rotation: Option<Turn>,
    pub busy_classic: bool,
    pub waits_for_gpus: bool,
}

/// A want, or a framework's call for classic offers in one role.
pub struct Request {
    pub framework: FrameworkKey,
    pub topic: Topic,
    /// A classic request's has no resources.
    pub shape: Shape,
    pub orders: Orders,
    pub round: u64,
    /// These three are as in [`bus_schema::internal::Ask`].
    pub places: Vec<String>,
    pub kept: BTreeMap<AgentName, u32>,
    pub has_tasks: bool,
    /// The least that a task counts as in quotas, which for a shape that is sized by the GPU depends on
    /// this shard's, and the edition of the fleet in which that was found.
    pub least_task: (Resources, Option<u64>),
    /// For such a gang, the most of a GPU that each member could have when the shard was last asked.
    pub most_share: Milli,
    /// What waiting for each place would come to.
    pub prospects: BTreeMap<String, PlaceProspect>,
    /// Slots still to offer.
    pub left: u32,
    pub running: u32,
    pub since: Time,
    pub forecast: Option<Forecast>,
    pub is_overdue: bool,
    /// As in [`Availability`], and when the first was worked out.
    pub room: Rooms,
    pub passed_over: Option<PassedOver>,
    pub looked_at: Time,
    pub tenant: TenantKey,
    pub node: NodeKey,
    pub lane: Lane,
    /// It fits on no agent with a stamp up to this.
    pub searched: u64,
    pub wait_reason: WaitReason,
    /// It is one of the waiters for room beside guarantees.
    pub is_owed_room: bool,
    pub denied_until: Time,
    /// At its last review, free resources would not have helped it.
    pub barred: bool,
    pub next_review: Option<Time>,
    pub availability_sent: Option<(Availability, Vec<Place>)>,
    /// The slots on empty agents, without and with headroom, and the cluster that they were counted in.
    pub ever: Option<((u64, Resources), (u32, u32))>,
    pub held: BTreeSet<AgentKey>,
    /// Agents to hold were looked for since its last review. Losing a hold does not clear this,
    /// which bounds the searches.
    pub hold_sought: bool,
    /// [`holds::wants_hold`], as the fair queue knows it.
    pub seeks_hold: bool,
    /// It has waited so long that it may pass a hold which has only its leeway against it.
    pub is_stalled: bool,
    /// Until then it looks only at a shortlist for agents to hold.
    pub next_hold_scan: Time,
    pub turn: i64,
    /// Where its classic offers go on from.
    pub cursor: AgentKey,
    /// Where the search for offers to recall for it goes on from.
    pub recall_from: OfferKey,
    pub standing: Standing,
}

fn class_of(shape: &Shape, is_overdue: bool) -> Class {
    match () {
        () if shape.preemptible => Class::Preemptible,
        () if shape.preempts_after.is_some() => Class::Urgent,
        () if is_overdue => Class::Overdue,
        () => Class::Ordinary,
    }
}

impl Request {
    /// It gets a node in the fair queue, but no place in line yet. `key` is where it will be kept.
    pub fn new(
        accounts: &mut Accounts,
        (framework, id): (FrameworkKey, &FrameworkId),
        (key, topic): (RequestKey, Topic),
        shape: Shape,
        now: Time,
    ) -> Self {
        let user = shape.owner.as_ref().unwrap_or(&id.user);
        let party = Party(shape.role.clone(), id.clone(), user.clone());
        let tenant = accounts.tenant(&party);
        let parent = accounts.shares.node(ShareOwner::Party(party, shape.outranks));
        Self {
            framework,
            topic,
            orders: Orders::default(),
            round: 0,
            places: Vec::new(),
            kept: BTreeMap::new(),
            has_tasks: false,
            least_task: (shape.resources.clone(), None),
            most_share: Milli::ONE,
            prospects: BTreeMap::new(),
            left: 0,
            running: 0,
            since: now,
            forecast: None,
            is_overdue: false,
            room: Rooms::default(),
            passed_over: None,
            looked_at: Time(0),
            tenant,
            node: accounts.shares.add_request(parent, key, shape.priority),
            lane: Lane::of(&shape.resources, class_of(&shape, false), &accounts.cluster.total),
            shape,
            searched: 0,
            wait_reason: WaitReason::Woken,
            is_owed_room: false,
            denied_until: Time(0),
            barred: false,
            next_review: None,
            availability_sent: None,
            ever: None,
            held: BTreeSet::new(),
            hold_sought: false,
            seeks_hold: false,
            is_stalled: false,
            next_hold_scan: Time(0),
            turn: 0,
            cursor: 0,
            recall_from: 0,
            standing: Standing::default(),
        }
    }

    pub fn class(&self) -> Class {
        class_of(&self.shape, self.is_overdue)
    }

    pub fn is_classic(&self) -> bool {
        matches!(self.topic, Topic::Classic(_))
    }

    /// A gang waits also while this shard is only asked how it would fare.
    pub fn is_waiting(&self) -> bool {
        self.is_classic() || self.left > 0 || (self.shape.gang.is_some() && self.orders.take == 0)
    }

    /// It is served from the fair queue. Other requests that wait only keep their places there.
    pub fn is_queued(&self) -> bool {
        self.standing.queued
    }

    pub fn at_once_of(&self, kind: Kind<'_>) -> u64 {
        self.least_task.0.get(kind).saturating_mul(self.shape.gang.unwrap_or(1).into())
    }

    /// The least that is of use to it, over the whole cluster.
    pub fn at_once(&self) -> Resources {
        self.least_task.0.times(self.shape.gang.unwrap_or(1).into())
    }

    /// That, as all shards count it alike for their order.
    pub fn size(&self) -> Resources {
        self.shape.resources.times(self.shape.gang.unwrap_or(1).into())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WaitReason {
    /// It is tried whenever its turn comes. So is every request outside the fair queue.
    Woken,
    /// It fits on no agent with a stamp up to [`Allocator::scanned`], but for any that is withheld.
    NoRoom,
    /// It is tried once so much is unclaimed by guarantees.
    Barred(Size),
    /// The ledger has just refused it, and its next review wakes it.
    Denied,
    /// It is woken when something changes under this limit.
    Parked(AccountKey),
}

/// Of one scope.
#[derive(Default)]
pub struct QuotaLine {
    /// Those for which room is left, and at least what any one of them needs.
    pub waiters: BTreeSet<RequestKey>,
    pub most: Resources,
    /// Those that are not tried until something changes under this limit.
    pub parked: BTreeSet<RequestKey>,
}

/// The lists and counts of waiting requests, besides the fair queue.
#[derive(Default)]
pub struct Waiting {
    /// Requests of frameworks that are not launching, by whose turn it is. They are not served from the
    /// fair queue, where their empty shares would put them all ahead of every busy framework.
    pub rotation: BTreeSet<(Turn, RequestKey)>,
    pub turns_given: i64,
    /// Requests with something left to ask, by when they are next looked at.
    pub reviews: BTreeSet<(Time, RequestKey)>,
    /// Requests for which agents are held.
    pub holders: BTreeSet<RequestKey>,
    /// The requests for which others were last made to leave room beside guarantees, each with the place
    /// of that resource in [`super::amounts::SIZED`]. They will likely block the next ones too, so they are tried first.
    pub recent_blockers: VecDeque<(RequestKey, usize)>,
    /// Requests are scored by their ages at this time, so that all age together.
    pub scored_at: Time,
    /// The last slots that were served, of work without GPUs and with: when, to whom and how large.
    pub last_served: [VecDeque<(Time, UserName, u64)>; 2],
    pub busy_classic_requests: usize,
    pub waiting_gpu_requests: usize,
}
