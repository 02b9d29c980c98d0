//! What has become possible for the requests that wait, and how much of that some of them take from
//! those behind.

use std::cell::Cell;

use crate::core::index::search::{Claim, Cutoff, Left};
use crate::core::index::{Index, search};
use crate::core::policy::{gpus, holds, quota};
use crate::core::state::State;
use crate::core::state::amounts::{
    Amounts, EVEN, Room, SIZED, Size, WakeCondition, capped, size_of,
};
use crate::core::state::keys::{AgentKey, RequestKey};

/// Each has a bit in a `u8`.
const ROOMS: usize = u8::BITS as usize;
/// With more agents than this, their room is summed up once and not for each slot.
const FEW_AGENTS: usize = 32;
/// So many searches in a row may withhold agents. The next tries every request that fits.
const WITHHELD_FOR: u8 = 16;

/// What there is to meet [`WakeCondition`] with.
pub struct Supply {
    /// They are kept apart, or one agent's CPUs would seem to go with another's memory. If there are
    /// too many, the last merges all that remain.
    gains: Vec<Gain>,
    most: Room,
    unclaimed: Size,
    /// If they may be withheld: a bit for each of the gains that has been.
    withheld: Option<Cell<u8>>,
}

/// The room on an agent that has gained something.
struct Gain {
    /// `None` if it is of several.
    agent: Option<AgentKey>,
    room: Room,
    /// What its hold leaves, and for how many seconds that may be backfilled.
    beside_hold: (Room, u32),
}

impl Supply {
    pub fn whole(&self) -> Left {
        Left { unclaimed: self.unclaimed, with_room: self.unclaimed, ..Left::ALL }
    }

    #[inline]
    pub fn meets(&self, needs: &WakeCondition, left: &Left) -> bool {
        if needs.unclaimed.fits_in(&left.unclaimed) {
            return true;
        }
        if !needs.room.fits_in(&self.most) {
            return false;
        }
        let mut fitting = 0;
        for (at, Gain { room, beside_hold: (beside, window), .. }) in self.gains.iter().enumerate()
        {
            let is_kept_out = left.behind_holds >> at & 1 == 1 && needs.lasts > *window;
            fitting |= u8::from(needs.room.fits_in(if is_kept_out { beside } else { room })) << at;
        }
        match &self.withheld {
            Some(gains) if !needs.with_room.fits_in(&left.with_room) => {
                gains.set(gains.get() | fitting);
                false
            }
            _ => fitting != 0,
        }
    }
}

/// Agents that have room for requests which guarantees bar. Those requests are skipped together, and
/// the agents count as freed again in the next search. Otherwise each would note that it is barred,
/// only to find a moment later that the room has gone.
#[derive(Default)]
pub struct Withholding {
    /// By the last search, until the scan is finished.
    latest: Option<Vec<AgentKey>>,
    pub agents: Vec<AgentKey>,
    searches: u8,
}

impl Withholding {
    /// After a search with this supply.
    pub fn note(&mut self, supply: &Supply) {
        let bits = supply.withheld.as_ref().map_or(0, Cell::get);
        let withheld = supply.gains.iter().enumerate().filter(|(at, _)| bits >> at & 1 == 1);
        self.latest = Some(withheld.filter_map(|(_, gain)| gain.agent).collect());
    }

    pub fn settle(&mut self) {
        if let Some(agents) = self.latest.take() {
            self.searches = if agents.is_empty() { 0 } else { self.searches + 1 };
            self.agents = agents;
        }
    }

    pub fn forget(&mut self, agent: AgentKey) {
        self.agents.retain(|&key| key != agent);
        self.latest.iter_mut().for_each(|agents| agents.retain(|&key| key != agent));
    }
}

/// With the cutoffs that are known before any request is tried.
pub fn gather(state: &State, index: &mut Index) -> (Supply, Vec<Cutoff>) {
    let unclaimed =
        SIZED.map(|kind| quota::unclaimed(&state.accounts.quotas, kind).unwrap_or(u64::MAX));
    let unclaimed = Amounts(unclaimed.map(capped)).plus(&Amounts([EVEN; 3]));
    let free_agents = &index.free_agents;
    let cluster = &state.accounts.cluster;
    let is_many = || free_agents.gained_since(index.scanned_up_to).nth(FEW_AGENTS).is_some();
    let max_freed = index.max_freed.filter(|_| is_many());
    let merged = |room| Gain { agent: None, room, beside_hold: (room, 0) };
    let mut gains: Vec<Gain> = max_freed.map(|(_, room)| merged(room)).into_iter().collect();
    let (since, mut count) = (max_freed.map_or(index.scanned_up_to, |(since, _)| since), 0);
    for summary in free_agents.gained_since(since) {
        count += 1;
        let room = summary.room(cluster);
        match gains.get_mut(ROOMS - 1) {
            Some(last) => *last = merged(last.room.most(&room)),
            None => gains.push(Gain { agent: Some(summary.key()), ..merged(room) }),
        }
    }
    let most = gains.iter().fold(Room::ZERO, |most, gain| most.most(&gain.room));
    if count > FEW_AGENTS || since > index.scanned_up_to {
        index.max_freed = Some((since.max(free_agents.newest()), most));
    }
    let mut cutoffs = Vec::new();
    for (at, gain) in gains.iter_mut().enumerate() {
        if let Some((holder, beside)) = gain.agent.and_then(|it| beside_hold(state, it, gain.room))
        {
            gain.beside_hold = beside;
            cutoffs.push(holder_cutoff(state, holder, Claim::Hold(at)));
        }
    }
    let are_apart = gains.iter().all(|gain| gain.agent.is_some());
    let may_withhold = are_apart && index.withholding.searches < WITHHELD_FOR;
    let supply = Supply { gains, most, unclaimed, withheld: may_withhold.then(Cell::default) };
    cutoffs.extend(
        state.waiting.recent_blockers.iter().filter_map(|&it| waiter_cutoff(state, it, &supply)),
    );
    (supply, cutoffs)
}

pub fn cutoff(state: &State, key: RequestKey, claim: Claim) -> Cutoff {
    search::cutoff(
        &state.accounts.shares,
        (state.requests[key].node, state.requests[key].lane),
        claim,
    )
}

/// `None` unless room is left for this request beside guarantees. `kind` is of a [`Size`].
pub fn waiter_cutoff(
    state: &State,
    (key, kind): (RequestKey, usize),
    supply: &Supply,
) -> Option<Cutoff> {
    let needed = state.requests.get(key).filter(|it| it.is_owed_room)?.at_once_of(SIZED[kind]);
    let left = supply.unclaimed.0[kind].saturating_sub(capped(needed).min(EVEN));
    Some(cutoff(state, key, Claim::Unclaimed { kind, left }))
}

/// An agent's holder, what its hold leaves of `room`, and for how many seconds it may be backfilled.
fn beside_hold(state: &State, key: AgentKey, room: Room) -> Option<(RequestKey, (Room, u32))> {
    let agent = &state.fleet[key];
    let hold = agent.hold.as_ref().filter(|hold| holds::is_in_force(state, hold, agent))?;
    let holder = &state.requests[hold.request].shape;
    let held = holder.resources.times(hold.slots.into());
    let mut gpu_free = agent.gpu_free.clone();
    gpus::set_aside(&mut gpu_free, agent, holder, hold.slots.into());
    let [cpus, mem, _] = size_of(&agent.free.minus(&held)).0;
    let gpus = capped(gpus::most_for_one_task(&gpu_free));
    let until = holds::backfill_until(state, hold).max(holds::expected_until(state, hold));
    let window = until.map_or(0, |until| until.since(state.now).as_millis());
    let beside = room.least(&Amounts([cpus, mem, gpus, cpus, mem]));
    Some((hold.request, (beside, capped(window / 1000))))
}

/// The holder is ahead of, or level with, all that are behind it.
pub fn holder_cutoff(state: &State, holder: RequestKey, claim: Claim) -> Cutoff {
    let cutoff = cutoff(state, holder, claim);
    if state.requests[holder].shape.gang.is_some() { cutoff } else { cutoff.with_leeway() }
}
