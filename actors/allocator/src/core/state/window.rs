//! How many offers a framework may have open, and how soon after the last: it earns more by
//! launching, and an idle one ends up costing almost nothing.

use bus_schema::Seconds;
use bus_schema::internal::timing::{LAUNCH_COUNTS_FOR, PROMPT_ANSWER};
use bus_schema::internal::{Backoff, Time};

const INITIAL: u32 = 256;
const LARGEST: u32 = 4096;
const AFTER_FIRST_LAUNCH: u32 = 16;
const SHORTEST_PAUSE: Seconds = Seconds::from_millis(50);
/// Between the offers that an idle framework gets from the whole cluster.
const LONGEST_PAUSE_MS: u64 = 1500;

#[derive(Debug, Clone, Copy)]
pub struct Window {
    /// At 0 it gets one offer at a time, with pauses.
    size: u32,
    /// How many it has had since it last launched.
    pauses: u32,
    pub paused_until: Option<Time>,
    /// Cleared once it declines without having launched lately, so a framework that waits on a full
    /// cluster keeps its standing however long that takes.
    launched: Option<Time>,
    /// It sat on its last offer.
    pub slow: bool,
}

impl Default for Window {
    fn default() -> Self {
        Self { size: INITIAL, pauses: 0, paused_until: None, launched: None, slow: false }
    }
}

impl Window {
    pub fn is_shrunken(&self) -> bool {
        self.size == 0
    }

    pub fn is_busy(&self) -> bool {
        self.launched.is_some()
    }

    pub fn most_open(&self) -> usize {
        self.size.max(1) as usize
    }

    pub fn on_launch(&mut self, now: Time) {
        let size = (self.size * 2).clamp(AFTER_FIRST_LAUNCH, LARGEST);
        *self = Self { size, launched: Some(now), ..Self::default() };
    }

    pub fn on_revive(&mut self) {
        *self = Self { size: self.size.max(INITIAL), launched: self.launched, ..Self::default() };
    }

    pub fn on_decline(&mut self, now: Time, held: Seconds, shards: u16) {
        self.size -= self.size.div_ceil(4);
        self.slow = held > PROMPT_ANSWER;
        self.launched = self.launched.filter(|&at| now < at + LAUNCH_COUNTS_FOR && self.size > 0);
        if self.size == 0 {
            let longest = Seconds::from_millis(LONGEST_PAUSE_MS * u64::from(shards.max(1)));
            self.pause(now + Backoff::new(SHORTEST_PAUSE, longest).pause(self.pauses));
            self.pauses = self.pauses.saturating_add(1);
        }
    }

    pub fn on_lapse(&mut self, now: Time, shards: u16) {
        self.size = 0;
        self.on_decline(now, Seconds::from_millis(u64::MAX), shards);
    }

    pub fn pause(&mut self, until: Time) {
        self.paused_until = self.paused_until.max(Some(until));
    }
}
