//! Adds and removes requests, and keeps each where its state says that it belongs.

use bus_schema::Milli;
use bus_schema::internal::Shape;

use crate::core::index::{Index, wake};
use crate::core::policy::{order, view};
use crate::core::scheduler::{holding, quota_lines};
use crate::core::state::State;
use crate::core::state::framework::Topic;
use crate::core::state::keys::{FrameworkKey, RequestKey};
use crate::core::state::request::{Request, Standing, WaitReason};
use crate::core::state::shares::Lane;
use crate::core::state::window::Window;

pub fn add_request(
    state: &mut State,
    framework: FrameworkKey,
    topic: Topic,
    shape: Shape,
) -> RequestKey {
    let key = state.requests.vacant_key();
    let owner = &mut state.frameworks[framework];
    owner.requests.insert(topic.clone(), key);
    let mut request =
        Request::new(&mut state.accounts, (framework, &owner.id), (key, topic), shape, state.now);
    // A newcomer goes to the front: it is likelier to have work than those that had a turn.
    state.waiting.turns_given += 1;
    request.turn = -state.waiting.turns_given;
    state.requests.insert(request)
}

pub fn remove_request(state: &mut State, index: &mut Index, key: RequestKey) {
    holding::release_holds(state, index, key);
    quota_lines::forget_quota_waiter(state, index, key);
    wake::set_wait_reason(state, index, key, WaitReason::Woken);
    set_standing(state, key, Standing::default());
    let request = state.requests.remove(key);
    request.next_review.map(|at| state.waiting.reviews.remove(&(at, key)));
    state.accounts.shares.remove_request(request.node);
    state.accounts.let_go(request.tenant);
    state.frameworks[request.framework].requests.remove(&request.topic);
}

/// Puts a request where its present state says that it belongs.
pub fn requeue(state: &mut State, index: &mut Index, key: RequestKey) {
    let request = &state.requests[key];
    let framework = &state.frameworks[request.framework];
    let idle = view::is_idle(state, request);
    let classic = request.is_classic();
    let waiting = request.is_waiting();
    let window_full = (classic || idle) && framework.open_offers() >= framework.window.most_open();
    let ready = waiting && framework.window.paused_until.is_none() && !window_full;
    let standing = Standing {
        queued: ready && !idle,
        in_rotation: (ready && idle).then_some((framework.window.slow, request.turn)),
        busy_classic: classic && !idle,
        waits_for_gpus: waiting
            && !idle
            && request.orders.feasible
            && !request.barred
            && request.shape.resources.gpus > Milli::ZERO,
    };
    let lane = match &framework.habits.last_task {
        _ if !classic => Lane { class: request.class(), ..request.lane },
        task => Lane::of(
            task.as_ref().unwrap_or(&request.shape.resources),
            request.class(),
            &state.accounts.cluster.total,
        ),
    };
    let contends = waiting && !framework.window.is_shrunken();
    if !standing.queued {
        wake::set_wait_reason(state, index, key, WaitReason::Woken);
    }
    state.requests[key].lane = lane;
    set_standing(state, key, standing);
    let request = &state.requests[key];
    // Windows differ between shards, and the order must not, so each that waits has its place.
    // A gang that has its part here still needs room under its quotas for the parts elsewhere.
    let in_line = waiting || request.shape.gang.is_some();
    let place = in_line.then(|| (lane, request.since, wake::condition(request)));
    let score = order::score(state, request);
    state.accounts.shares.queue(request.node, score, place);
    state.accounts.shares.set_contending(request.node, contends);
    if !in_line || idle {
        quota_lines::forget_quota_waiter(state, index, key);
    }
    if !waiting || (idle && !ready) {
        holding::release_holds(state, index, key);
    }
}

fn set_standing(state: &mut State, key: RequestKey, new: Standing) {
    let old = std::mem::replace(&mut state.requests[key].standing, new);
    old.in_rotation.map(|turn| state.waiting.rotation.remove(&(turn, key)));
    new.in_rotation.map(|turn| state.waiting.rotation.insert((turn, key)));
    state.waiting.busy_classic_requests += usize::from(new.busy_classic);
    state.waiting.busy_classic_requests -= usize::from(old.busy_classic);
    state.waiting.waiting_gpu_requests += usize::from(new.waits_for_gpus);
    state.waiting.waiting_gpu_requests -= usize::from(old.waits_for_gpus);
}

/// After a change in a framework's window or open offers. Trusted wants depend on neither, so
/// they are left alone unless `was` says that the trust has changed.
pub fn requeue_framework(state: &mut State, index: &mut Index, key: FrameworkKey, was: Window) {
    let framework = &state.frameworks[key];
    let window = framework.window;
    if was.paused_until != window.paused_until {
        was.paused_until.map(|until| state.timeouts.pause_ends.remove(&(until, key)));
        window.paused_until.map(|until| state.timeouts.pause_ends.insert((until, key)));
    }
    let all = was.is_shrunken() || window.is_shrunken();
    let requests = framework.requests.iter().rev();
    let affected = requests.take_while(|(topic, _)| all || matches!(topic, Topic::Classic(_)));
    for request in affected.map(|(_, &request)| request).collect::<Vec<_>>() {
        requeue(state, index, request);
        index.needs_rescan = true;
    }
}

/// Moves the requests whose scores have changed with their ages.
pub fn age_requests(state: &mut State, index: &mut Index) {
    state.waiting.scored_at = state.now;
    let has_moved =
        |it: &Request| order::score(state, it) != state.accounts.shares.nodes[it.node].score;
    let moved = state.requests.iter().filter(|(_, it)| !it.is_classic() && has_moved(it));
    for key in moved.map(|(key, _)| key).collect::<Vec<_>>() {
        requeue(state, index, key);
        quota_lines::note_reordering(state, key);
    }
}

pub fn wake_all_requests(state: &mut State, index: &mut Index) {
    for key in state.requests.iter().map(|(key, _)| key).collect::<Vec<_>>() {
        let request = &mut state.requests[key];
        request.lane =
            Lane::of(&request.shape.resources, request.class(), &state.accounts.cluster.total);
        requeue(state, index, key);
        wake::wake(state, index, key);
    }
}
