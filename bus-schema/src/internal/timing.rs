//! Every protocol timer: a span that one actor waits, and that another's behaviour must suit.
//!
//! How they relate is asserted at the end, so a change that breaks a relation does not compile. A span
//! that only tunes one actor, such as a policy's threshold or a polling period, stays beside its code.

use std::time::Duration;

use super::Backoff;
use crate::Seconds;

// An agent and its allocator.

pub const AGENT_HEARTBEAT: Seconds = Seconds::new(2);
/// The longest pause between heartbeats that the allocator of a large shard may ask for.
pub const SLOWEST_HEARTBEAT: Seconds = Seconds::new(5);
/// How long an agent of a large shard at first waits for a welcome before it asks again.
pub const LARGE_SHARD_ANSWER_TIME: Seconds = Seconds::new(4);
/// The same, once it has asked many times.
pub const LONGEST_WAIT_FOR_WELCOME: Seconds = Seconds::new(30);
pub const AGENT_UNREACHABLE_AFTER: Seconds = Seconds::new(15);
pub const AGENT_LOST_AFTER: Seconds = Seconds::new(600);
/// How long an agent must be absent from a new allocator before an administrator can forget it.
pub const ABSENT_BEFORE_FORGETTING: Seconds = Seconds::new(3);

// Demand and offers.

/// How often a proxy repeats its whole demand.
pub const DEMAND_REFRESH: Seconds = Seconds::new(2);
/// An allocator forgets a framework whose proxy has said nothing for so long.
pub const PROXY_GONE_AFTER: Seconds = Seconds::new(10);
/// How long a proxy waits for a shard to say how many slots it has for a want.
pub const SHARD_ANSWER_TIME: Seconds = Seconds::from_millis(250);
/// How long a framework may take over an offer before others' needs come first. A shard with many
/// younger offers open makes no more.
pub const PROMPT_ANSWER: Seconds = Seconds::new(1);
/// Such a shard says nothing meanwhile, and may well have room, so a proxy waits so long for it.
pub const PACED_SHARD_ANSWER_TIME: Seconds = Seconds::from_millis(1250);
/// How often an allocator looks again at each request that waits.
pub const REVIEW_EVERY: Seconds = Seconds::from_millis(500);
/// How long an offer on one shard takes to show in what the others say that they have.
pub const OFFER_SHOWS_ELSEWHERE_AFTER: Seconds = Seconds::from_millis(750);
/// An offer that its proxy has still not seen after this long was lost on the way.
pub const OFFER_TRANSIT: Seconds = Seconds::new(5);
/// The proxy expires offers, so that an accept never races with its offer's end.
pub const OFFER_LIFETIME: Seconds = Seconds::new(10);
/// When the allocator takes back an offer of which its proxy has said nothing.
pub const OFFER_BACKSTOP: Seconds = Seconds::new(25);
/// If room is expected this soon, a request holds it at once, and no forecast lets other work into it.
pub const BRIEF_WAIT: Seconds = Seconds::new(60);
/// A request that has held agents this long, and as long as it waited before, holds one more.
pub const HOLD_STALLS_AFTER: Seconds = Seconds::new(30);
/// For how long a gang that has lost a member keeps its other machines. A reboot fits in it.
pub const GANG_KEEPS_FOR: Seconds = Seconds::new(1800);
/// How long a want starts no preemption after it has left unused what it may have preempted for.
pub const RECLAIM_PAUSE: Backoff = Backoff::new(Seconds::new(2), Seconds::new(60));
/// Shards that had no part in a framework's launch hear of it at most this often.
pub const ANNOUNCE_LAUNCHES_EVERY: Seconds = Seconds::new(1);
/// For so long after a launch, a shard treats the framework as busy.
pub const LAUNCH_COUNTS_FOR: Seconds = Seconds::new(10);

// Launches and their statuses.

/// From the offer, by the agent's clock, to the last moment at which a launch from it may start.
pub const LAUNCH_WINDOW: Seconds = Seconds::new(45);
/// How long a launch that is given ahead waits on its agent. So long at most is a slot kept from others,
/// even if their allocator's recall is lost.
pub const AHEAD_WAIT: Seconds = Seconds::from_millis(500);
/// When a proxy first asks an agent about a launch. Asking ends one that is still on its way.
pub const FIRST_QUERY_AFTER: Seconds = Seconds::new(8);
/// A gang gets so much longer for each member. Its launches take longer to pass on, and one that is
/// ended ends them all, so on a slow server a large gang would never start.
pub const FIRST_QUERY_PER_MEMBER: Seconds = Seconds::from_millis(25);
/// How often an agent is asked about a task that has not started, is being killed or is unreachable.
pub const QUERY_EVERY: Seconds = Seconds::new(3);
/// How often it is asked about one that runs, in case the agent has lost its journal.
pub const QUERY_RUNNING_EVERY: Seconds = Seconds::new(60);
/// A gang fails if one of its members has not started after so long.
pub const GANG_START: Seconds = Seconds::new(60);
/// How often an agent repeats a final status that is not acknowledged.
pub const STATUS_RESEND: Seconds = Seconds::new(5);
/// The same of a proxy and a final update.
pub const UPDATE_RESEND: Backoff = Backoff::new(Seconds::new(2), Seconds::new(30));

// A framework and its proxy.

/// How often each shows the other a sign of life, if it has nothing else to say.
pub const FRAMEWORK_HEARTBEAT: Seconds = Seconds::new(5);
/// Offers to a framework stop once it has made no call for so long.
pub const FRAMEWORK_SILENT_AFTER: Seconds = Seconds::new(30);
/// How long a client waits to repeat a request that found no server.
pub const REQUEST_RETRY: Backoff =
    Backoff::new(Seconds::from_millis(10), Seconds::from_millis(500));
/// How long a server waits for a shard to answer a query.
pub const SHARD_QUERY_TIMEOUT: Seconds = Seconds::new(3);

// Batch.

/// How long batch waits for the answer to a call.
pub const BATCH_CALL_TIMEOUT: Seconds = Seconds::new(4);
/// How long it waits for one shard to vouch that a job fits, before it asks the proxies' `fit`.
pub const VOUCH_TIMEOUT: Seconds = Seconds::from_millis(250);
/// How often it shows a sign of life, and repeats the kills and questions that are still open.
pub const BATCH_SWEEP_EVERY: Seconds = Seconds::new(2);
/// A proxy forgets an unknown task that batch has not asked about for so long.
pub const AWAITED_TASK_KEPT_FOR: Seconds = Seconds::new(30);
/// Past its time limit and grace, a silent task counts as ended only after this too, which is for SIGKILL
/// to work and for servers' clocks to differ.
pub const TIME_LIMIT_MARGIN: Seconds = Seconds::new(60);

// Between servers.

/// How often roles and users are sent again, for whoever was away when they changed.
pub const SETTINGS_REFRESH: Seconds = Seconds::new(5);
/// How often attempts are written to the accounts, and the shards are told of past use.
pub const ACCOUNT_EVERY: Seconds = Seconds::new(1);
/// A peer that was silent for longer may have been replaced by another build.
pub const SCHEMA_TRUSTED_FOR: Duration = Duration::from_secs(10);
/// How often a shard sends its whole digest, and reports to the quota ledger.
pub const DIGEST_EVERY: Seconds = Seconds::new(1);
/// A shard asks the ledger again if it has had no answer for so long.
pub const LEDGER_ANSWER_TIME: Seconds = Seconds::from_millis(250);

// After a failover.

/// How long after an allocator or a proxy starts its agents may still be reporting in.
pub const RECOVERY: Seconds = Seconds::new(3);
/// Recovery goes on while agents keep arriving, but for no longer than this.
pub const LONGEST_RECOVERY: Seconds = Seconds::new(60);
/// Agents have stopped arriving, or answering, once none has for so long.
pub const ARRIVALS_END_AFTER: Seconds = Seconds::new(1);
/// The same for the registrations of a large shard's agents.
pub const LARGE_SHARD_ARRIVALS_END_AFTER: Seconds = Seconds::new(5);
/// A large shard's agents keep their statuses for so long, and up to as long again, unless a new proxy
/// asks first. It is longer than the proxies of the largest cluster take to ask.
pub const STATUSES_HELD_BACK_FOR: Seconds = Seconds::new(30);
/// How often a proxy with unknown tasks asks whether every agent is heard.
pub const CENSUS_EVERY: Seconds = Seconds::new(1);

// Leases.

pub const LEASE_BEAT: Duration = Duration::from_millis(500);
/// A rival takes a lease whose holder has not beaten for so long.
pub const LEASE_SILENCE: Duration = Duration::from_secs(3);
/// How long after its last beat a holder can be sure that no rival has taken over.
pub const LEASE_SURE_FOR: Duration = Duration::from_millis(2500);
/// After that, it listens for a successor for so long before it goes on.
pub const LEASE_LISTEN_FOR: Duration = Duration::from_secs(1);

const _: () = {
    const fn ms(span: Seconds) -> u64 {
        span.as_millis()
    }

    // Two lost heartbeats make no agent unreachable.
    assert!(ms(AGENT_HEARTBEAT) <= ms(SLOWEST_HEARTBEAT));
    assert!(ms(SLOWEST_HEARTBEAT) + 2 * ms(LARGE_SHARD_ANSWER_TIME) < ms(AGENT_UNREACHABLE_AFTER));
    // An agent that a new allocator has not heard yet asks again before it is given up or forgotten.
    assert!(ms(LONGEST_WAIT_FOR_WELCOME) < ms(LONGEST_RECOVERY));
    assert!(ms(LONGEST_RECOVERY) < ms(AGENT_LOST_AFTER));
    assert!(ms(AGENT_HEARTBEAT) < ms(ABSENT_BEFORE_FORGETTING));
    assert!(ms(AGENT_HEARTBEAT) < ms(RECOVERY));
    assert!(ms(LARGE_SHARD_ANSWER_TIME) < ms(LARGE_SHARD_ARRIVALS_END_AFTER));

    // A proxy outlives three lost refreshes, and one comes while an offer counts as on its way.
    assert!(4 * ms(DEMAND_REFRESH) < ms(PROXY_GONE_AFTER));
    assert!(2 * ms(DEMAND_REFRESH) < ms(OFFER_TRANSIT));
    // A shard has had its turn before its silence is taken for a no.
    assert!(ms(PROMPT_ANSWER) + ms(SHARD_ANSWER_TIME) <= ms(PACED_SHARD_ANSWER_TIME));
    assert!(ms(REVIEW_EVERY) + ms(SHARD_ANSWER_TIME) <= ms(OFFER_SHOWS_ELSEWHERE_AFTER));
    // A part of a gang may wait a lifetime for the others before its own begins.
    assert!(ms(OFFER_TRANSIT) + 2 * ms(OFFER_LIFETIME) <= ms(OFFER_BACKSTOP));
    // The last accept still has a permit, by a clock that is a few heartbeats old.
    assert!(ms(OFFER_BACKSTOP) + ms(AGENT_UNREACHABLE_AFTER) < ms(LAUNCH_WINDOW));
    // No launch can start on an agent that was given up.
    assert!(ms(LAUNCH_WINDOW) < ms(AGENT_LOST_AFTER));

    // A launch that was lost is found out before its gang is called late, and after a slow one has come.
    assert!(ms(OFFER_TRANSIT) < ms(FIRST_QUERY_AFTER));
    let largest_gang = crate::limits::MAX_GANG as u64 * ms(FIRST_QUERY_PER_MEMBER);
    assert!(ms(FIRST_QUERY_AFTER) + largest_gang + ms(QUERY_EVERY) < ms(GANG_START));
    assert!(3 * ms(QUERY_EVERY) < ms(AGENT_UNREACHABLE_AFTER));

    // An agent's final status is acknowledged once it is in the accounts.
    assert!(2 * ms(ACCOUNT_EVERY) < ms(STATUS_RESEND));

    assert!(ms(ANNOUNCE_LAUNCHES_EVERY) + ms(DEMAND_REFRESH) < ms(LAUNCH_COUNTS_FOR));
    assert!((ms(SLOWEST_HEARTBEAT) as u128) < SCHEMA_TRUSTED_FOR.as_millis());

    assert!(3 * ms(FRAMEWORK_HEARTBEAT) < ms(FRAMEWORK_SILENT_AFTER));
    assert!(3 * ms(BATCH_SWEEP_EVERY) < ms(FRAMEWORK_SILENT_AFTER));
    assert!(3 * ms(BATCH_SWEEP_EVERY) < ms(AWAITED_TASK_KEPT_FOR));
    // A submit is answered even if both ways to learn that it fits wait for a silent shard.
    assert!(ms(VOUCH_TIMEOUT) + ms(SHARD_QUERY_TIMEOUT) < ms(BATCH_CALL_TIMEOUT));

    // A holder doubts itself before a rival can take over, and then hears a successor beat twice.
    assert!(LEASE_SURE_FOR.as_millis() + LEASE_BEAT.as_millis() <= LEASE_SILENCE.as_millis());
    assert!(2 * LEASE_BEAT.as_millis() <= LEASE_LISTEN_FOR.as_millis());
};
