//! Chooses a gang's places, and its machines there, from what each shard has said.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bus_schema::internal::{Grouping, Place};

/// A gang waits for another place only if room is expected there so many times as soon.
const CLEARLY_BETTER: u64 = 2;

/// An agent's free slots, and its shard.
type Room = (u32, usize);

#[derive(Default)]
struct Whole {
    rooms: Vec<Room>,
    free: u64,
}

/// Takes the agents with the most room first, until `size` members have a slot. Ties go to the earlier.
fn fewest_machines(rooms: &[Room], size: u32) -> Vec<Room> {
    let mut rooms = rooms.to_vec();
    rooms.sort_by_key(|&(slots, _)| Reverse(slots));
    let mut lacking = size;
    let taken = rooms.into_iter().map_while(|(slots, shard)| {
        let slots = slots.min(lacking);
        lacking -= slots;
        (slots > 0).then_some((slots, shard))
    });
    taken.collect()
}

/// The fewest places that have room for the gang now, and the slots to take on each of its agents there.
pub fn with_room<'a>(
    grouping: Option<&Grouping>,
    size: u32,
    told: impl Iterator<Item = (usize, &'a Place)>,
) -> Option<(Vec<String>, Vec<Room>)> {
    let mut places: BTreeMap<&str, Whole> = BTreeMap::new();
    for (shard, place) in told.filter(|(_, place)| !place.free.is_empty()) {
        let whole = places.entry(&place.name).or_default();
        whole.rooms.extend(place.free.iter().map(|&slots| (slots, shard)));
        whole.free += u64::from(place.all_free);
    }
    let (mut names, mut rooms, mut lacking) = (Vec::new(), Vec::new(), size);
    while lacking > 0 {
        // The tightest rack leaves the roomy ones to larger gangs, but a scarce model is left to work that names it.
        let rank = |(name, whole): &(&&str, &Whole)| {
            let left = if grouping == Some(&Grouping::ByModel) { !whole.free } else { whole.free };
            let machines = fewest_machines(&whole.rooms, lacking).len();
            (name.is_empty(), Reverse(whole.free.min(lacking.into())), machines, left)
        };
        let name = *places.iter().min_by_key(rank)?.0;
        let whole = places.remove(name)?;
        lacking = lacking.saturating_sub(whole.rooms.iter().map(|it| it.0).sum());
        if lacking > 0 && matches!(grouping, Some(Grouping::Within(_))) {
            return None;
        }
        names.push(name.to_owned());
        rooms.extend(whole.rooms);
    }
    Some((names, fewest_machines(&rooms, size)))
}

/// The place that could hold the whole gang, and in which it can expect room first.
pub fn to_wait_for<'a>(
    size: u32,
    present: &[String],
    told: impl Iterator<Item = (usize, &'a Place)>,
) -> Option<String> {
    let mut places: BTreeMap<&String, [u64; 3]> = BTreeMap::new();
    for (_, Place { name, prospect, .. }) in told {
        let own = [prospect.slots.into(), prospect.at_once.into(), prospect.waits.as_millis()];
        let sums = places.entry(name).or_default().iter_mut().zip(own);
        sums.for_each(|(sum, own)| *sum = sum.saturating_add(own));
    }
    let large = places.into_iter().filter(|&(_, [slots, ..])| slots >= size.into());
    let ranked = large.map(|(name, [slots, at_once, waits])| {
        let wait = if at_once >= size.into() { 0 } else { (waits / slots).max(CLEARLY_BETTER) };
        let is_present = present.contains(name);
        (if is_present { wait / CLEARLY_BETTER } else { wait }, !is_present, name)
    });
    ranked.min().map(|(.., name)| name.clone())
}
