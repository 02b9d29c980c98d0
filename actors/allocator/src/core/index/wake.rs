//! Which waiting requests are worth trying again.
//!
//! Each has a wake condition in the fair queue, so those that cannot use what was freed are skipped together.

use bus_schema::Milli;
use bus_schema::internal::timing::HOLD_STALLS_AFTER;

use crate::core::index::Index;
use crate::core::index::max_free::MaxFree;
use crate::core::index::summary::AgentSummary;
use crate::core::policy::{fit, holds, view};
use crate::core::state::State;
use crate::core::state::amounts::{
    Amounts, EVEN, Room, SIZED, Size, WakeCondition, capped, size_of, unclaimed_for,
};
use crate::core::state::keys::RequestKey;
use crate::core::state::request::{Request, WaitReason};
use crate::core::state::shares::{Lane, Node, Shares};

/// What guarantees add to what is unclaimed, for each of the two ways to meet [`WakeCondition`].
#[derive(Debug, Clone, Copy)]
pub struct Credit {
    pub with_room: Size,
    pub unclaimed: Size,
}

impl Credit {
    pub const NONE: Self = Self { with_room: Size::ZERO, unclaimed: Size::ZERO };

    pub fn plus(&self, other: &Self) -> Self {
        let with_room = self.with_room.plus(&other.with_room);
        Self { with_room, unclaimed: self.unclaimed.plus(&other.unclaimed) }
    }

    pub fn lessen(&self, needs: &WakeCondition) -> WakeCondition {
        let with_room = needs.with_room.minus(&self.with_room);
        WakeCondition { with_room, unclaimed: needs.unclaimed.minus(&self.unclaimed), ..*needs }
    }
}

fn room_needed(request: &Request) -> Room {
    let shape = &request.shape;
    let [cpus, mem, gpus] = size_of(&request.shape.resources).0;
    let may_use_headroom =
        shape.resources.gpus > Milli::ZERO || shape.preemptible || request.orders.needs_headroom;
    let outside = |amount| if may_use_headroom { 0 } else { amount };
    Amounts([cpus, mem, gpus, outside(cpus), outside(mem)])
}

pub fn condition(request: &Request) -> WakeCondition {
    let needs = match request.wait_reason {
        _ if !request.is_queued() => WakeCondition::UNMEETABLE,
        WaitReason::Woken => WakeCondition::NOTHING,
        WaitReason::NoRoom => {
            let runs =
                request.shape.time_limit.into_iter().chain(request.forecast.map(|it| it.long()));
            let limit = runs.min().map(|limit| capped(limit.as_millis() / 1000));
            let may_pass_holds = request.shape.preemptible || request.is_stalled;
            let lasts = if may_pass_holds { 0 } else { limit.unwrap_or(u32::MAX) };
            // One that reclaims gives way to no waiter.
            let is_exempt = request.shape.preemptible || !request.held.is_empty();
            let with_room =
                if is_exempt { Size::ZERO } else { unclaimed_for(&request.shape.resources) };
            let room = room_needed(request);
            let seeks_hold = request.seeks_hold;
            WakeCondition { room, lasts, with_room, seeks_hold, ..WakeCondition::UNMEETABLE }
        }
        WaitReason::Barred(unclaimed) => WakeCondition { unclaimed, ..WakeCondition::UNMEETABLE },
        WaitReason::Denied | WaitReason::Parked(_) => WakeCondition::UNMEETABLE,
    };
    if !request.is_owed_room {
        return needs;
    }
    WakeCondition {
        owed: Amounts(SIZED.map(|kind| u32::MAX - capped(request.at_once_of(kind)))),
        ..needs
    }
}

/// The stamp up to which the request is known to fit on no agent.
pub fn tried_until(index: &Index, request: &Request) -> u64 {
    let scanned = if request.wait_reason == WaitReason::NoRoom { index.scanned_up_to } else { 0 };
    request.searched.max(scanned)
}

pub fn set_wait_reason(state: &mut State, index: &Index, key: RequestKey, wait_reason: WaitReason) {
    let request = &state.requests[key];
    let old = request.wait_reason;
    let searched = tried_until(index, request);
    if old == wait_reason || !request.is_queued() {
        return;
    }
    if let WaitReason::Parked(limit) = old {
        state.quota_lines.get_mut(&Some(limit)).map(|line| line.parked.remove(&key));
    }
    if let WaitReason::Parked(limit) = wait_reason {
        state.quota_lines.entry(Some(limit)).or_default().parked.insert(key);
    }
    let request = &mut state.requests[key];
    request.wait_reason = wait_reason;
    request.searched = searched;
    on_request_changed(&mut state.accounts.shares, request);
}

/// Has the request tried on every agent again, and not only on those that gain something.
pub fn wake(state: &mut State, index: &mut Index, key: RequestKey) {
    set_wait_reason(state, index, key, WaitReason::Woken);
    state.requests[key].searched = 0;
    index.needs_rescan = true;
}

/// As [`wake`], unless its review has shown that it would only go back to waiting.
pub fn wake_after_review(state: &mut State, index: &mut Index, key: RequestKey) {
    let request = &state.requests[key];
    match request.wait_reason {
        WaitReason::NoRoom if !request.barred && is_known_not_to_fit(state, index, key) => {}
        WaitReason::Barred(_) | WaitReason::Parked(_) if request.barred => {
            state.requests[key].searched = 0;
        }
        _ => wake(state, index, key),
    }
}

/// Whether a search of the agents that were scanned would be in vain, as far as is known without one.
pub fn is_known_not_to_fit(state: &State, index: &Index, key: RequestKey) -> bool {
    let needed = room_needed(&state.requests[key]);
    if index.max_free.get().is_none_or(|max_free| max_free.admits(&needed)) {
        return false;
    }
    let view = view::of(state, key);
    !index.free_agents.held().any(|agent| fit::space_in_turn(state, &view, agent).is_some())
}

/// After a search has failed, so that the next ones need not be made.
pub fn measure_max_free(state: &State, index: &Index) {
    index.max_free.get_or_init(|| {
        let mut max_free = MaxFree::default();
        let scanned =
            index.free_agents.iter().filter(|summary| summary.stamp <= index.scanned_up_to);
        rooms(state, scanned).for_each(|room| max_free.add(room));
        max_free
    });
}

/// Held agents are left out: they are few, and would make it seem that there is room for most.
fn rooms<'a>(
    state: &State,
    agents: impl Iterator<Item = &'a AgentSummary>,
) -> impl Iterator<Item = Room> {
    agents.filter(|summary| !summary.is_held()).map(|summary| summary.room(&state.accounts.cluster))
}

/// Once every request has been tried on what was freed.
pub fn finish_scan(state: &State, index: &mut Index) {
    index.withholding.settle();
    let newest = index.free_agents.newest();
    if newest > index.scanned_up_to
        && let Some(mut max_free) = index.max_free.take()
    {
        let fresh = index.free_agents.gained_since(index.scanned_up_to);
        rooms(state, fresh).for_each(|room| max_free.add(room));
        index.max_free = max_free.into();
    }
    index.needs_rescan = false;
    index.scanned_up_to = index.scanned_up_to.max(newest);
    index.max_freed = None;
}

/// Call it after any change that bears on the request's [`condition`].
pub fn on_request_changed(shares: &mut Shares, request: &Request) {
    shares.set_wake_condition(request.node, condition(request));
}

/// What stands for a node of the fair queue in its parent's, if the requests beneath it need `least` or more.
pub fn summarize(node: &Node, lane: Lane, least: &WakeCondition) -> WakeCondition {
    credit(node, lane, least).lessen(least)
}

/// After whatever may change [`holds::wants_hold`], or how long the request has waited.
pub fn note_hold_wish(state: &mut State, key: RequestKey) {
    let new =
        (holds::wants_hold(state, key), state.now >= state.requests[key].since + HOLD_STALLS_AFTER);
    let request = &mut state.requests[key];
    if (request.seeks_hold, request.is_stalled) != new {
        (request.seeks_hold, request.is_stalled) = new;
        on_request_changed(&mut state.accounts.shares, request);
    }
}

/// At least as much as its guarantee adds for the requests beneath it, which need `least` or more.
pub fn credit(node: &Node, lane: Lane, least: &WakeCondition) -> Credit {
    if node.guarantee.fits_in(&node.usage.firm) {
        return Credit::NONE;
    }
    let of = |least: &Size| match *least {
        Size::UNMEETABLE => Size::ZERO,
        _ => credit_for(node, lane, least),
    };
    Credit { with_room: of(&least.with_room), unclaimed: of(&least.unclaimed) }
}

/// A request that it covers whole gives way to no waiter of any kind.
fn credit_for(node: &Node, lane: Lane, least: &Size) -> Size {
    let mut credit = Size::ZERO;
    let mut any_unused = false;
    let mut may_cover = true;
    for (kind, amount) in node.promised(lane) {
        let unused = capped(amount.saturating_sub(node.usage.firm.get(kind)));
        any_unused |= unused > 0;
        if let Some(at) = SIZED.iter().position(|&it| it == kind) {
            credit.0[at] = unused;
            may_cover &= least.0[at] <= EVEN.saturating_add(unused);
        }
    }
    if any_unused && may_cover { Size::AMPLE } else { credit }
}
