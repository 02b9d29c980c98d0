//! Which waiting requests are worth trying. Each says what it needs, so that those which are ahead
//! and cannot use what was freed are skipped together, and not one by one.

use bus_schema::Milli;

use super::Allocator;
use super::fleet::AgentKey;
use super::framework::{Request, RequestKey};
use super::glance::Glance;
use super::gpus;
use super::quota::AccountKey;
use super::room::{Amounts, Frontier, Needs, Room, SIZED, Size, Supply, capped, size_of};
use super::shares::Fence;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Attention {
    /// It is tried whenever its turn comes. So is every request outside the fair queue.
    Woken,
    /// It fits on no agent with a stamp up to [`Allocator::settled`].
    NoRoom,
    /// It is tried once so much is unclaimed by guarantees.
    Barred(Size),
    /// The ledger has just refused it, and its next review wakes it.
    Denied,
    /// It is woken when something changes under this limit.
    Parked(AccountKey),
}

impl Request {
    fn room_needed(&self) -> Room {
        let (shape, [cpus, mem, gpus]) = (&self.shape, size_of(&self.shape.resources).0);
        let may_use_headroom =
            shape.resources.gpus > Milli::ZERO || shape.preemptible || self.orders.needs_headroom;
        let outside = |amount| if may_use_headroom { 0 } else { amount };
        Amounts([cpus, mem, gpus, outside(cpus), outside(mem)])
    }

    pub fn needs(&self) -> Needs {
        let needs = match self.attention {
            Attention::Woken => Needs::NOTHING,
            Attention::NoRoom => {
                let limit = self.shape.time_limit.map(|limit| capped(limit.as_millis() / 1000));
                let lasts = if self.shape.preemptible { 0 } else { limit.unwrap_or(u32::MAX) };
                Needs { room: self.room_needed(), lasts, ..Needs::UNMEETABLE }
            }
            Attention::Barred(unclaimed) => Needs { unclaimed, ..Needs::UNMEETABLE },
            Attention::Denied | Attention::Parked(_) => Needs::UNMEETABLE,
        };
        if !self.is_owed_room {
            return needs;
        }
        Needs { owed: Amounts(SIZED.map(|kind| u32::MAX - capped(self.at_once_of(kind)))), ..needs }
    }
}

impl Allocator {
    /// The stamp up to which the request is known to fit on no agent.
    pub(super) fn tried_until(&self, request: &Request) -> u64 {
        let settled = if request.attention == Attention::NoRoom { self.settled } else { 0 };
        request.searched.max(settled)
    }

    pub(super) fn set_attention(&mut self, key: RequestKey, attention: Attention) {
        let request = &self.requests[key];
        let (old, searched) = (request.attention, self.tried_until(request));
        if old == attention || !request.is_queued() {
            return;
        }
        if let Attention::Parked(limit) = old {
            self.quota_lines.get_mut(&Some(limit)).map(|line| line.parked.remove(&key));
        }
        if let Attention::Parked(limit) = attention {
            self.quota_lines.entry(Some(limit)).or_default().parked.insert(key);
        }
        let request = &mut self.requests[key];
        (request.attention, request.searched) = (attention, searched);
        self.accounts.shares.set_needs(request.node, request.needs());
    }

    /// Has the request tried on every agent again, and not only on those that gain something.
    pub(super) fn wake(&mut self, key: RequestKey) {
        self.set_attention(key, Attention::Woken);
        self.requests[key].searched = 0;
        self.stirred = true;
    }

    /// As [`Self::wake`], unless its review has shown that it would only go back to waiting.
    pub(super) fn wake_after_review(&mut self, key: RequestKey) {
        let request = &self.requests[key];
        match request.attention {
            Attention::NoRoom if !request.barred && self.is_known_not_to_fit(key) => {}
            Attention::Barred(_) | Attention::Parked(_) if request.barred => {
                self.requests[key].searched = 0;
            }
            _ => self.wake(key),
        }
    }

    /// Whether a search of the settled agents would be in vain, as far as is known without one.
    pub(super) fn is_known_not_to_fit(&self, key: RequestKey) -> bool {
        let needed = self.requests[key].room_needed();
        if self.frontier.get().is_none_or(|frontier| frontier.admits(&needed)) {
            return false;
        }
        let mut held = self.holders.iter().flat_map(|&holder| &self.requests[holder].held);
        let seeker = self.seeker(key);
        !held.any(|&agent| self.turn_space(&seeker, agent).is_some())
    }

    /// After a search has failed, so that the next ones need not be made.
    pub(super) fn map_frontier(&self) {
        self.frontier.get_or_init(|| {
            let mut frontier = Frontier::default();
            let settled = self.fleet.openings.iter().filter(|glance| glance.stamp <= self.settled);
            self.rooms(settled).for_each(|room| frontier.add(room));
            frontier
        });
    }

    /// Held agents are left out: they are few, and would make it seem that there is room for most.
    fn rooms<'a>(&self, agents: impl Iterator<Item = &'a Glance>) -> impl Iterator<Item = Room> {
        agents.filter(|glance| !glance.is_held()).map(|glance| glance.room(&self.accounts.cluster))
    }

    /// Once every request has been tried on what was freed.
    pub(super) fn settle(&mut self) {
        let newest = self.fleet.openings.newest();
        if newest > self.settled
            && let Some(mut frontier) = self.frontier.take()
        {
            let fresh = self.fleet.openings.gained_since(self.settled);
            self.rooms(fresh).for_each(|room| frontier.add(room));
            self.frontier = frontier.into();
        }
        (self.stirred, self.settled, self.windfall) = (false, self.settled.max(newest), None);
    }

    /// What has become possible for the requests that wait, and the less that is left for those
    /// behind the holder of an agent that has gained something.
    pub(super) fn supply(&mut self) -> (Supply, Option<Fence>) {
        /// With more agents than this, their room is summed up once and not for each slot.
        const FEW_AGENTS: usize = 32;
        let unclaimed = SIZED.map(|kind| self.accounts.quotas.unclaimed(kind).unwrap_or(u64::MAX));
        let unclaimed = Amounts(unclaimed.map(capped));
        let supply = |room| Supply { room, backfill: (room, 0), unclaimed };
        let (openings, cluster) = (&self.fleet.openings, &self.accounts.cluster);
        let is_many = || openings.gained_since(self.settled).nth(FEW_AGENTS).is_some();
        let (since, mut unheld) =
            self.windfall.filter(|_| is_many()).unwrap_or((self.settled, Room::ZERO));
        let (mut held, mut count) = (None, 0);
        for glance in openings.gained_since(since) {
            count += 1;
            if glance.is_held() && held.is_none() {
                held = Some((glance.key(), glance.room(cluster)));
            } else {
                unheld = unheld.most(&glance.room(cluster));
            }
        }
        let all = held.map_or(unheld, |(_, room)| unheld.most(&room));
        if count > FEW_AGENTS || since > self.settled {
            self.windfall = Some((since.max(openings.newest()), all));
        }
        let fence = held.and_then(|(agent, room)| {
            let (holder, beside, window) = self.beside_hold(agent, room)?;
            let supply = Supply { room: unheld.most(&beside), backfill: (all, window), unclaimed };
            Some(self.fence(holder, supply))
        });
        (supply(all), fence)
    }

    pub(super) fn fence(&self, key: RequestKey, supply: Supply) -> Fence {
        Fence { request: (self.requests[key].node, self.requests[key].lane), supply }
    }

    /// An agent's holder, what its hold leaves of `room`, and for how many seconds it may be backfilled.
    fn beside_hold(&self, key: AgentKey, room: Room) -> Option<(RequestKey, Room, u32)> {
        let agent = &self.fleet[key];
        let hold = agent.hold.as_ref().filter(|hold| self.is_in_force(hold, agent))?;
        let held = self.requests[hold.request].shape.resources.times(hold.slots.into());
        let mut gpu_free = agent.gpu_free.clone();
        gpus::set_aside(&mut gpu_free, held.gpus.0.div_ceil(gpus::WHOLE));
        let ([cpus, mem, _], gpus) =
            (size_of(&agent.free.minus(&held)).0, capped(gpus::most_for_one_task(&gpu_free)));
        let window = self.backfill_until(hold).map_or(0, |until| until.since(self.now).as_millis());
        Some((
            hold.request,
            room.least(&Amounts([cpus, mem, gpus, cpus, mem])),
            capped(window / 1000),
        ))
    }
}
