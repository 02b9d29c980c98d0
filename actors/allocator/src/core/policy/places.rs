//! What this shard has of each place, for a gang's proxy to choose by.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bus_schema::Seconds;
use bus_schema::internal::{MAX_PLACES, Place, PlaceProspect, Shape};

use crate::core::policy::view::RequestView;
use crate::core::policy::{fit, forecasts, holds, view};
use crate::core::state::agent::Agent;
use crate::core::state::keys::{AgentKey, RequestKey};
use crate::core::state::{State, clamp};

/// After so many agents with room, a search ends as soon as one place has enough.
const COMPARED: usize = 256;

pub fn of<'a>(agent: &'a Agent, shape: &Shape) -> &'a str {
    shape.grouping.as_ref().map_or("", |grouping| grouping.place_of(&agent.machine))
}

pub fn includes(view: &RequestView<'_>, agent: &Agent) -> bool {
    view.places.is_empty() || {
        let own = of(agent, view.shape);
        view.places.iter().any(|name| name == own)
    }
}

/// The place by which slots are counted together.
pub fn bound<'a>(agent: &'a Agent, shape: &Shape) -> &'a str {
    if shape.within().is_some() { of(agent, shape) } else { "" }
}

/// Of all places, also those that the gang is not waiting for.
pub fn survey(
    state: &State,
    key: RequestKey,
    agents: impl Iterator<Item = AgentKey>,
) -> Vec<Place> {
    let view = RequestView { places: &[], ..view::of(state, key) };
    let size = view.shape.gang.unwrap_or(1);
    let mut places: BTreeMap<&str, Place> = BTreeMap::new();
    let spaces = agents.filter_map(|key| Some((key, fit::space_for(state, &view, key).ok()?)));
    let mut has_enough = false;
    for (seen, (agent, space)) in spaces.enumerate() {
        let slots = clamp(space.slots(&view.shape.resources));
        let place = places.entry(of(&state.fleet[agent], view.shape)).or_default();
        place.free.push(slots.min(size));
        place.all_free = place.all_free.saturating_add(slots);
        has_enough |= place.all_free >= size;
        if has_enough && seen >= COMPARED {
            break;
        }
    }
    for (name, prospect) in &state.requests[key].prospects {
        places.entry(name).or_default().prospect = *prospect;
    }
    let finish = |(name, mut place): (&str, Place)| {
        place.free.sort_unstable_by_key(|&slots| Reverse(slots));
        let mut lacking = size;
        place.free.retain(|&slots| {
            let is_needed = lacking > 0;
            lacking = lacking.saturating_sub(slots);
            is_needed
        });
        Place { name: name.into(), ..place }
    };
    let mut places: Vec<_> = places.into_iter().map(finish).collect();
    places.sort_by_key(|it| (Reverse(it.all_free), Reverse(it.prospect.slots), it.prospect.waits));
    places.truncate(MAX_PLACES);
    places
}

/// For a gang that must wait for one place.
pub fn prospects(state: &State, key: RequestKey) -> BTreeMap<String, PlaceProspect> {
    let view = RequestView { places: &[], ..view::of(state, key) };
    let size = view.shape.gang.unwrap_or(1) as usize;
    let mut waits: BTreeMap<&str, Vec<u64>> = BTreeMap::new();
    for key in state.fleet.big_enough(&view.shape.resources) {
        let agent = &state.fleet[key];
        if fit::admits(state, &view, key).is_ok() {
            let after = holds::wait_for_holder(state, agent, &view);
            let drains =
                forecasts::drains(agent, view.shape, |it| forecasts::remaining(state.now, it));
            let own = drains.take(size).map(|drain| drain.time.as_millis().saturating_add(after));
            waits.entry(of(agent, view.shape)).or_default().extend(own);
        }
    }
    let sum_up = |(name, mut waits): (&str, Vec<u64>)| {
        waits.sort_unstable();
        waits.truncate(size);
        let prospect = PlaceProspect {
            slots: waits.len() as u32,
            at_once: waits.partition_point(|&wait| wait == 0) as u32,
            waits: Seconds::from_millis(waits.into_iter().fold(0, u64::saturating_add)),
        };
        (name.to_owned(), prospect)
    };
    waits.into_iter().filter(|(_, waits)| !waits.is_empty()).map(sum_up).collect()
}
