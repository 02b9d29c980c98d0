//! A range for a request's start, from what the shards expect of running and waiting work.

use bus_schema::internal::StartOutlook;
use bus_schema::limits::MAX_QUANTITY;
use bus_schema::v1::{DEFAULT_GRACE, Standing, TimeRange};
use bus_schema::{Milli, Seconds};

/// Most other waiting work is either behind a request, or runs beside it.
const PART_OF_OTHER_WORK: f64 = 0.25;
/// The latest start is so many times the expected one, and the earliest so many times sooner than if all
/// tasks were short. Run times have long tails, and work that is yet to come may go first.
const LATE: f64 = 3.0;
const EARLY: f64 = 2.0;

fn millis(span: Seconds) -> f64 {
    span.as_millis() as f64
}

fn range(soonest: f64, expected: f64) -> TimeRange {
    let span = |millis: f64| Seconds::from_millis((millis as u64).min(MAX_QUANTITY));
    TimeRange::new(span(soonest.min(expected) / EARLY), span(expected * LATE))
}

/// `slots_ever` are those that it would have on an empty cluster.
pub fn estimate(standing: &mut Standing, outlooks: &[StartOutlook], members: u64, slots_ever: u64) {
    let room = |rooms: fn(&StartOutlook) -> &Vec<Seconds>| {
        let mut all: Vec<_> = outlooks.iter().flat_map(rooms).copied().collect();
        all.sort_unstable();
        all.get(usize::try_from(members).ok()?.checked_sub(1)?).copied().map(millis)
    };
    let Some((soonest, expected)) = room(|it| &it.soonest_rooms).zip(room(|it| &it.expected_rooms))
    else {
        return;
    };
    let Some(outlook) = outlooks.iter().max_by_key(|it| it.other_work) else { return };
    let quota_frees_in = outlooks.iter().filter_map(|it| it.quota_frees_in).min();
    // Whatever is ended for it still has its grace.
    let expected =
        quota_frees_in.map_or(expected, |it| expected.max(millis(it))).max(millis(DEFAULT_GRACE));
    // Only a shard with GPUs that would do knows how much of one a task counts as.
    let allowed = outlooks.iter().filter(|it| !it.expected_rooms.is_empty());
    let round_size = slots_ever.min(allowed.map(|it| it.most_allowed).max().unwrap_or(0)) / members;
    if round_size == 0 {
        return;
    }
    let own_slots =
        (slots_ever as f64 * outlook.part.0 as f64 / Milli::ONE.0 as f64).max(f64::MIN_POSITIVE);
    let slowdown = ((round_size * members) as f64 / own_slots).max(1.0);
    standing.start =
        Some(range(soonest, expected + PART_OF_OTHER_WORK * millis(outlook.other_work)));
    standing.round = Some(range(millis(outlook.short_run), millis(outlook.run) * slowdown));
    standing.round_size = round_size;
}
