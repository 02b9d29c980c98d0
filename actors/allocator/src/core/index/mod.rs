//! What makes searches fast. It only rules out agents and requests that a policy would rule out too, and
//! the policies have the last word on the rest. Debug builds check that it rules out nothing more.

pub mod candidates;
pub mod free_agents;
pub mod max_free;
pub mod search;
pub mod summary;
pub mod supply;
pub mod wake;

use std::cell::OnceCell;

use self::candidates::HOLD_SCANS_A_TICK;
use self::free_agents::FreeAgents;
use self::max_free::MaxFree;
use self::supply::Withholding;
use crate::core::state::amounts::Room;

pub struct Index {
    /// Each has a stamp, which rises whenever the agent gains something.
    pub free_agents: FreeAgents,
    /// Every waiting request has been tried on what was freed up to this stamp.
    pub scanned_up_to: u64,
    /// Something other than freed resources may have made an offer possible.
    pub needs_rescan: bool,
    /// Of the agents that were scanned. Headroom moves, so it is kept only until the next tick.
    pub max_free: OnceCell<MaxFree>,
    /// While many agents have gained something at once: the most room on any, up to a stamp.
    pub max_freed: Option<(u64, Room)>,
    pub withholding: Withholding,
    /// Even if offers are paced, it is time to serve the frameworks that have few. Finding those costs too
    /// much to do at every input.
    pub few_offers_due: bool,
    /// How many more agents the searches for holds may look at in this tick.
    pub hold_scans_left: u64,
}

impl Default for Index {
    fn default() -> Self {
        Self {
            free_agents: FreeAgents::default(),
            scanned_up_to: 0,
            needs_rescan: false,
            max_free: OnceCell::new(),
            max_freed: None,
            withholding: Withholding::default(),
            few_offers_due: false,
            hold_scans_left: HOLD_SCANS_A_TICK,
        }
    }
}

impl Index {
    pub fn on_tick(&mut self) {
        self.max_free.take();
        self.few_offers_due = true;
        self.hold_scans_left = HOLD_SCANS_A_TICK;
    }
}
