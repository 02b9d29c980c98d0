//! How many of an array's indexes are given to an agent ahead, to follow those that it has room for.

use std::collections::BTreeSet;

use bus_schema::internal::timing::AHEAD_WAIT;
use bus_schema::limits::MAX_ARRAY_RANGES;
use bus_schema::{Indexes, Seconds};

use super::Job;

const MOST_FOR_A_SLOT: u64 = 15;
/// What they are expected to take, which leaves time for starting them and for slower ones.
const PLANNED_MS: u64 = AHEAD_WAIT.as_millis() / 2;
/// One that comes back counts as a run of so long, since run times leave out such things as a prolog.
const SETBACK_MS: u64 = 4 * AHEAD_WAIT.as_millis();
/// A long run loses this part of its weight with each later one.
const FADING: u64 = 16;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Ahead {
    /// Live, and not known to have started.
    pub waiting: BTreeSet<u32>,
    /// About the longest of the latest runs.
    longest_ms: Option<u64>,
}

impl Ahead {
    pub(super) fn note_run(&mut self, ran: Seconds) {
        let faded = self.longest_ms.map_or(0, |it| it - it.div_ceil(FADING));
        self.longest_ms = Some(faded.max(ran.as_millis()));
    }

    pub(super) fn note_return(&mut self) {
        self.longest_ms = self.longest_ms.max(Some(SETBACK_MS));
    }
}

impl Job {
    /// The live indexes that to users are still queued.
    pub fn waiting_ahead(&self) -> impl Iterator<Item = u32> {
        let waits = |index: &u32| self.live.get(index).is_some_and(|it| !it.is_heard_of);
        self.ahead.waiting.iter().copied().filter(waits)
    }

    /// The others, if there are any of those. Many of those may have ended unheard.
    pub fn all_but_waiting_ahead(&self) -> Option<Indexes> {
        let waiting: BTreeSet<_> = self.waiting_ahead().collect();
        let others = self.live.keys().copied().filter(|index| !waiting.contains(index));
        // A longer list could not be read back.
        let is_short = self.live.len().saturating_sub(waiting.len()) <= MAX_ARRAY_RANGES;
        (is_short && !waiting.is_empty()).then(|| others.collect())
    }

    /// For so many slots, whose own tasks have been launched.
    pub fn count_to_give_ahead(&self, slots: u64) -> u64 {
        let spec = &self.submission.spec;
        // One that waits on an agent that is lost may have run, for all that is known.
        let is_suited = self.has_long_queue()
            && !(spec.placement().has_gpus() || spec.resources.ports > 0 || spec.no_requeue);
        // Only a first try is given ahead, so no index comes back twice.
        let longest = self.ahead.longest_ms.filter(|_| is_suited && self.again.is_empty());
        let by_time = longest.map_or(0, |longest| PLANNED_MS / longest.max(1));
        // Every slot that the job has must still find work until its end.
        let in_use = self.live.len().saturating_sub(self.ahead.waiting.len()).max(1) as u64;
        slots * by_time.min(self.launchable() / in_use).min(MOST_FOR_A_SLOT)
    }
}
