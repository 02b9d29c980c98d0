//! What keeps a request waiting besides room: quotas, its framework's window, and those ahead of it.

use bus_schema::internal::Party;
use bus_schema::v1::{Cause, Finding};
use bus_schema::{Resources, WantId};

use crate::core::policy::explain::EXAMPLES;
use crate::core::policy::view::RequestView;
use crate::core::policy::{classic, order, quota, view, waiters};
use crate::core::state::State;
use crate::core::state::framework::Topic;
use crate::core::state::keys::RequestKey;
use crate::core::state::shares::{Class, ShareOwner};

pub fn describe_request(state: &State, key: RequestKey) -> String {
    let request = &state.requests[key];
    let framework = &state.frameworks[request.framework].id;
    let role = &request.shape.role;
    let want = |want: &WantId| bus_schema::quote(want.as_str());
    match &request.topic {
        _ if framework.is_batch() => format!("a job in role {role}"),
        Topic::Want(id) => format!("want {} of {framework}", want(id)),
        Topic::Classic(_) => format!("{framework} in role {role}"),
    }
}

pub fn quota_finding(state: &State, view: &RequestView<'_>) -> Option<Finding> {
    let shape = view.shape;
    let quotas = &state.accounts.quotas;
    let least = Resources::new(bus_schema::Milli(1), 1);
    let wanted = if shape.resources.is_empty() {
        least
    } else {
        view.least_task.times(shape.gang.unwrap_or(1).into())
    };
    let Some(obstacle) = quota::obstacle(quotas, view.account, shape.preemptible, &wanted) else {
        let allowed = waiters::within_quota(state, view, &wanted);
        let kind = wanted.shortage_in(&allowed)?;
        let waiting = |scope| Some((scope, waiters::quota_waiter_ahead(state, view, scope, kind)?));
        let (scope, (waiter, needed)) = quotas.scopes(view.account).find_map(waiting)?;
        let room = scope.map_or("beside other roles' guarantees".to_owned(), |limit| {
            format!("under the limit of role {}", quotas.name(limit))
        });
        let waiter = describe_request(state, waiter);
        let needed = kind.describe(needed);
        return Some(Finding::new(
            Cause::Hold,
            format!("the room {room} is held for {waiter}, which is ahead and needs {needed}"),
        ));
    };
    let kind = obstacle.kind;
    let asked = wanted.get(obstacle.kind);
    let more = if shape.resources.is_empty() {
        String::new()
    } else {
        format!(", and it needs {}", kind.number(asked))
    };
    if let Some(account) = obstacle.scope {
        let role = quotas.name(account);
        let limit = kind.describe(quotas.limit(account, kind)?);
        let used = kind.number(quotas.used(account, kind));
        return Some(Finding::new(
            Cause::Limit,
            format!("role {role} has a limit of {limit} and holds {used}{more}"),
        ));
    }
    let owed = quota::unused_by_others(quotas, &shape.role, kind);
    let describe = |(role, unused, promised): &(_, u64, u64)| {
        format!(
            "role {role} has {} of its guaranteed {} unused",
            kind.number(*unused),
            kind.describe(*promised)
        )
    };
    let named: Vec<String> = owed.iter().take(EXAMPLES).map(describe).collect();
    let (named, room) = (named.join(", "), kind.describe(obstacle.room));
    let message = format!("{named}; that leaves {room} for work that is not preemptible{more}");
    (!owed.is_empty()).then(|| Finding::new(Cause::Guarantee, message))
}

/// For a gang that is sized by the GPU, and that could be placed if its members might have larger shares.
pub fn share_finding(state: &State, key: RequestKey) -> Option<Finding> {
    let request = &state.requests[key];
    let members = request.shape.gang.filter(|_| request.shape.is_sized_by_gpu)?;
    let most = request.most_share;
    let message = format!(
        "its role's quotas leave {most} of a GPU to each of its {members} members, and too few GPUs \
         give it enough memory for that"
    );
    let is_cause = !request.orders.feasible && !request.barred && most < bus_schema::Milli::ONE;
    is_cause.then(|| Finding::new(Cause::Limit, message))
}

pub fn window_finding(state: &State, key: RequestKey) -> Option<Finding> {
    let request = &state.requests[key];
    let framework = &state.frameworks[request.framework];
    let window = framework.window;
    let open = framework.open_offers();
    let message = if let Some(until) = window.paused_until {
        format!(
            "it has declined or ignored its offers, so the next is {} away; `revive` ends the wait",
            until.since(state.now)
        )
    } else if (request.is_classic() || window.is_shrunken()) && open >= window.most_open() {
        format!("its offer window is full, with {open} open: accept or decline them to get more")
    } else if view::is_idle(state, request) && !classic::idle_may_have_offer(state) {
        let held = &state.offers.held_by_idle;
        let others = state.waiting.rotation.len();
        format!(
            "it has not launched lately, so it takes turns with {others} like it at 0.5% of the cluster; they hold {held}"
        )
    } else {
        return None;
    };
    Some(Finding::new(Cause::OfferWindow, message))
}

pub fn pace_finding(state: &State, view: &RequestView<'_>) -> Option<Finding> {
    let shard = state.run.shard;
    let open = state.offers.awaited(view.idle)?;
    let message = format!(
        "shard {shard} has {open} new offers open, and makes more as those are answered or grow a second old"
    );
    Some(Finding::new(Cause::Pace, message))
}

pub fn place_in_line(state: &State, key: RequestKey) -> Finding {
    let request = &state.requests[key];
    let holds = || {
        request
            .held
            .iter()
            .filter_map(|&agent| Some((&state.fleet[agent], state.fleet[agent].hold.as_ref()?)))
    };
    let names: Vec<&str> = holds().take(EXAMPLES).map(|(agent, _)| agent.name.as_str()).collect();
    if holds().any(|(_, hold)| hold.reclaiming) {
        let ending = holds()
            .flat_map(|(agent, _)| agent.launches.values())
            .filter(|tracked| tracked.evicted.is_some())
            .count();
        return Finding::new(
            Cause::Reclaiming,
            format!("tasks on {} are making way for it: {ending} still to end", names.join(", ")),
        );
    }
    let ready = holds()
        .map(|(_, hold)| hold.ready_by)
        .collect::<Option<Vec<_>>>()
        .and_then(|times| times.into_iter().max())
        .filter(|&ready| ready > state.now);
    let ending = ready.map_or(String::new(), |ready| {
        format!(", and time limits make room within {}", ready.since(state.now))
    });
    // Whatever is freed would do for a request that needs no more than most tasks hold.
    let is_large =
        request.shape.gang.is_some() || request.shape.resources.gpus > bus_schema::Milli::ONE;
    let held = match names.len() {
        0 if !request.orders.may_hold && request.orders.feasible && is_large => {
            "; nothing is held for it yet, since that would leave too much idle".into()
        }
        0 => String::new(),
        count => format!(
            "; {} {} being held for it{ending}",
            names.join(", "),
            if count == 1 { "is" } else { "are" }
        ),
    };

    let contends = |other: RequestKey| {
        let rival = &state.requests[other];
        rival.is_waiting()
            && !rival.barred
            && !view::is_idle(state, rival)
            && (rival.is_classic() || rival.orders.feasible)
    };
    let ahead = state
        .requests
        .iter()
        .map(|(other, _)| other)
        .filter(|&other| contends(other) && order::compare(state, other, key).is_lt());
    let Some(first) = ahead.clone().min_by(|&a, &b| order::compare(state, a, b)) else {
        return Finding::new(Cause::NextInLine, format!("it is next in line{held}"));
    };
    let (rule, grounds) = grounds_for_order(state, first, key);
    let count = match ahead.count() {
        1 => "1 request is".to_owned(),
        count => format!("{count} requests are"),
    };
    Finding::new(Cause::FairShare, format!("{count} ahead of it by {rule}: {grounds}{held}"))
}

/// The rule by which `first` goes before `own`, and how it applies to them.
fn grounds_for_order(state: &State, first: RequestKey, own: RequestKey) -> (&'static str, String) {
    let [rival, request] = [first, own].map(|key| &state.requests[key]);
    let [(theirs, their), (mine, my)] = order::rivals(
        &state.accounts.shares,
        (rival.node, rival.lane),
        (request.node, request.lane),
    );
    let described = describe_request(state, first);
    let name = |owner: &ShareOwner| match owner {
        ShareOwner::Role(role) | ShareOwner::Members(role) => format!("role {role}"),
        ShareOwner::Party(Party(role, framework, user), _) if framework.is_batch() => {
            format!("user {user} in role {role}")
        }
        ShareOwner::Party(Party(_, framework, _), _) => framework.to_string(),
        ShareOwner::Root | ShareOwner::Request(_) => described.clone(),
    };
    let waited = state.now.since(rival.since);
    let grounds = match their.class {
        Class::Urgent if their.class < my.class => {
            return ("urgency", format!("{described} is urgent"));
        }
        Class::Overdue => {
            return ("age", format!("smaller requests have passed {described} for {waited}"));
        }
        Class::Ordinary if their.class < my.class => {
            return ("kind", "preemptible work goes after all other work".into());
        }
        _ if their.class < my.class => format!("{} is below its guarantee", name(theirs)),
        _ if their.priority < my.priority => {
            let (their, my) = (rival.shape.priority, request.shape.priority);
            return ("priority", format!("{described} has priority {their} and this one has {my}"));
        }
        _ if their.share >= my.share => {
            format!("{described} has an equal share and has waited {waited}")
        }
        _ if matches!(mine, ShareOwner::Request(_)) => {
            let grounds = "of the same user, is smaller or shorter for how long it has waited";
            return ("size and age", format!("{described}, {grounds}"));
        }
        _ if theirs == mine => {
            format!(
                "{} has used less lately of what {described} needs than of what this one needs",
                name(mine)
            )
        }
        _ if their.share == 0 => {
            format!("{} has used nothing lately, and {} has", name(theirs), name(mine))
        }
        _ => format!(
            "for its weight, {} has used {:.2} times as much lately as {}",
            name(mine),
            my.share as f64 / their.share as f64,
            name(theirs)
        ),
    };
    ("fair share", grounds)
}
