//! The spans of time that more than one actor relies on.

use crate::Seconds;

pub const AGENT_HEARTBEAT: Seconds = Seconds::new(2);
/// The longest pause between heartbeats that the allocator of a large shard may ask for.
pub const SLOWEST_HEARTBEAT: Seconds = Seconds::new(5);
pub const AGENT_UNREACHABLE_AFTER: Seconds = Seconds::new(15);
pub const AGENT_LOST_AFTER: Seconds = Seconds::new(600);

/// The proxy expires offers, so that an accept never races with its offer's end.
pub const OFFER_LIFETIME: Seconds = Seconds::new(10);
/// When the allocator takes back an offer of which its proxy has said nothing. A part of a gang may
/// wait a lifetime for the others before its own begins.
pub const OFFER_BACKSTOP: Seconds = Seconds::new(25);
/// From the offer, by the agent's clock, to the last moment at which a launch from it may start.
pub const LAUNCH_WINDOW: Seconds = Seconds::new(45);

/// A request that has waited this long holds more agents, in case those that it holds never drain.
pub const HOLD_STALLS_AFTER: Seconds = Seconds::new(30);

/// How often a proxy repeats its whole demand.
pub const DEMAND_REFRESH: Seconds = Seconds::new(2);
/// How often an agent repeats a final status that is not acknowledged.
pub const STATUS_RESEND: Seconds = Seconds::new(5);
/// How long after an allocator or a proxy starts its agents may still be reporting in.
pub const RECOVERY: Seconds = Seconds::new(3);
