//! Says, in quantities, what stands between a request and this shard's agents.

pub mod line;
pub mod room;
pub mod start;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bus_schema::internal::{AgentGroup, Inquiry, MAX_PLACES, Orders, Shape, ShardExplanation};
use bus_schema::v1::Cause;

use crate::core::policy::explain::room::{AgentFinding, HAS};
use crate::core::policy::fit::slots_mended;
use crate::core::policy::space::Space;
use crate::core::policy::view::RequestView;
use crate::core::policy::{fit, places, view};
use crate::core::state::State;
use crate::core::state::framework::Topic;
use crate::core::state::keys::FrameworkKey;

pub const EXAMPLES: usize = 3;

/// It stops at the agent that proves it, where an explanation would judge them all.
pub fn could_fit(state: &State, shape: &Shape) -> bool {
    let mut slots: BTreeMap<&str, u64> = BTreeMap::new();
    state.fleet.iter().any(|(_, agent)| {
        let sum = slots.entry(places::bound(agent, shape)).or_default();
        *sum = sum.saturating_add(slots_mended(shape, agent));
        *sum >= shape.gang.unwrap_or(1).into()
    })
}

pub fn explain(
    state: &State,
    framework: Option<FrameworkKey>,
    inquiry: Inquiry,
) -> ShardExplanation {
    let (topic, shape) = match inquiry {
        Inquiry::Want { id, shape } => (Topic::Want(id), shape),
        Inquiry::Classic { role, preemptible } => {
            (Topic::Classic(role.clone()), Shape::classic(role, preemptible))
        }
    };
    let request = framework.and_then(|key| state.frameworks[key].requests.get(&topic).copied());
    let unasked = RequestView {
        request: None,
        framework,
        shape: &shape,
        account: state.accounts.quotas.nearest(&shape.role),
        orders: Orders::default(),
        forecast: None,
        idle: false,
        places: &[],
        least_task: &shape.resources,
    };
    let view = request.map_or(unasked, |key| view::of(state, key));

    let unconstrained = Shape { constraints: Vec::new(), ..shape.clone() };
    let mut explain = ShardExplanation::default();
    let mut groups: BTreeMap<(Cause, (String, String)), AgentGroup> = BTreeMap::new();
    for (key, agent) in state.fleet.iter() {
        let slots =
            fit::space_for(state, &view, key).map_or(0, |space| space.slots(&view.shape.resources));
        let (now, ever) = explain.slots.entry(places::bound(agent, &shape).into()).or_default();
        *now = now.saturating_add(slots);
        *ever = ever.saturating_add(slots_mended(view.shape, agent));
        let AgentFinding { cause, predicate, example } = room::judge(state, &view, key);
        let blank = || AgentGroup {
            cause: cause.clone(),
            predicate: predicate.clone(),
            agents: 0,
            examples: Vec::new(),
            has_room: false,
        };
        let group = groups.entry((cause.clone(), predicate.clone())).or_insert_with(blank);
        group.agents += 1;
        group.has_room |= Space::free(agent, &unconstrained).slots(&shape.resources) > 0;
        group.examples.extend(example);
        group.examples.sort_by(|a, b| (Reverse(a.0), &a.1).cmp(&(Reverse(b.0), &b.1)));
        group.examples.truncate(EXAMPLES);
    }
    explain.groups = groups.into_values().collect();
    if explain.slots.len() > MAX_PLACES {
        let mut all = Vec::from_iter(std::mem::take(&mut explain.slots));
        all.sort_by_key(|&(_, (now, ever))| Reverse((ever, now)));
        explain.slots.extend(all.into_iter().take(MAX_PLACES));
    }
    if !state.roster.absent.is_empty() {
        // Nothing is known of them, so any might be the one that it fits.
        let (_, ever) = explain.slots.entry(String::new()).or_default();
        *ever = (*ever).max(view.shape.gang.unwrap_or(1).into());
        let verdict =
            AgentFinding::new(Cause::Unreachable, HAS, "not reported since a server started");
        let names = state.roster.absent.keys().take(EXAMPLES);
        explain.groups.push(AgentGroup {
            cause: verdict.cause,
            predicate: verdict.predicate,
            agents: state.roster.absent.len() as u32,
            examples: names.map(|name| (0, name.to_string())).collect(),
            has_room: false,
        });
    }
    explain.findings.extend(line::quota_finding(state, &view));
    if let Some(key) = request.filter(|&key| state.requests[key].is_waiting()) {
        match line::share_finding(state, key) {
            Some(finding) => explain.findings.push(finding),
            None => explain.outlook = Some(start::outlook(state, key)),
        }
        explain.findings.extend(line::window_finding(state, key));
        let (now, ever) = explain.most_slots();
        let has_room = (1..=now).contains(&view::slots_at_once(state, key).into());
        if has_room && explain.findings.is_empty() {
            explain.findings.extend(line::pace_finding(state, &view));
        }
        if ever > 0 && explain.findings.is_empty() {
            explain.findings.push(line::place_in_line(state, key));
        }
    }
    explain
}
