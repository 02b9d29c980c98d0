//! The allocator's logic: `handle(now, input) -> posts`, with no clock, I/O or unseeded randomness.
//!
//! It has five layers, and each imports only those above it in this list.
//!
//! | Layer | What it does |
//! |---|---|
//! | [`state`] | Holds the data: agents, requests, offers and usage. |
//! | [`policy`] | Reads the state and decides: what fits, who is next, what to hold or preempt. |
//! | [`index`] | Makes searches fast, by ruling out what a policy would rule out. |
//! | [`scheduler`] | Carries decisions out, and keeps the state and the index in step. |
//! | [`events`] | Takes in one family of messages in each file. |

mod events;
mod index;
mod outbox;
mod policy;
mod scheduler;
mod state;
#[cfg(test)]
mod tests;

use bus_schema::AgentName;
use bus_schema::internal::timing::AGENT_HEARTBEAT;
use bus_schema::internal::{
    Epoch, Post, RoleTable, ShardAnswer, ShardQuery, ShardRun, Time, ToAgent, ToShard,
};

use self::events::{agent, budget, framework, peer, query, roster, silence, tick};
use self::index::Index;
use self::outbox::Outbox;
use self::policy::ledger::QuotaLedger;
use self::scheduler::{capacity, review, schedule};
use self::state::State;
pub use self::state::TICK;
pub use self::state::roster::{RosterChange, RosterRecord};
use self::state::shares::Rules;

const FAIR_QUEUE: Rules =
    Rules { rank: policy::fair_share::rank, summarize: index::wake::summarize };
/// Bounds the work that one heap of inputs can cause; the rest are next in line.
const REVIEWS_AT_ONCE: usize = 256;
/// With so many inputs at once, more are waiting. Reviews fall due by the clock, and are dearest when
/// the picture is stale, so a shard that put them first could fall ever further behind.
const BACKLOG: usize = 100;
const REVIEWS_IN_A_BACKLOG: usize = 8;

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every input is a message")]
pub enum Input {
    Message(ToShard),
    /// The store has these agents' records, as [`Allocator::take_roster_changes`] last gave them.
    Stored(Vec<AgentName>),
    Tick {
        /// Whether it can hear the bus.
        connected: bool,
    },
}

/// One shard of the cluster: its agents, the demand on them, and its open offers.
pub struct Allocator {
    state: State,
    index: Index,
    /// Only the first shard's is used.
    ledger: QuotaLedger,
    out: Outbox,
}

impl Allocator {
    pub fn new(run: ShardRun, shards: u16, roles: RoleTable, seed: u64) -> Self {
        let mut state = State::new(run, shards, FAIR_QUEUE, seed);
        let mut index = Index::default();
        let mut ledger = QuotaLedger::default();
        let mut out = Outbox::default();
        out.posts.push(Post::AllAgents(ToAgent::RollCall { from: run, shards }));
        budget::adopt_roles(&mut state, &mut index, &mut ledger, roles);
        Self { state, index, ledger, out }
    }

    pub fn handle(&mut self, now: Time, input: Input) -> Vec<Post> {
        self.handle_all(now, [input])
    }

    /// As [`Self::handle`] for each in turn, but what is for one proxy or the ledger goes together.
    pub fn handle_all(&mut self, now: Time, inputs: impl IntoIterator<Item = Input>) -> Vec<Post> {
        let mut ticked = false;
        let inputs: Vec<_> = inputs.into_iter().collect();
        let mut reviews =
            if inputs.len() < BACKLOG { REVIEWS_AT_ONCE } else { REVIEWS_IN_A_BACKLOG };
        for input in inputs {
            // A proxy reads a message's availabilities last, and would take them to allow for later offers.
            if self.out.news_has_availabilities {
                self.out.post_news(&self.state);
            }
            ticked |= matches!(input, Input::Tick { .. });
            self.take_in(now, input, &mut reviews);
        }
        let Self { state, out, .. } = self;
        budget::request_budget(state, out, ticked);
        if ticked {
            peer::send_digest(state, out);
        }
        out.post_news(state);
        std::mem::take(&mut out.posts)
    }

    fn take_in(&mut self, now: Time, input: Input, reviews: &mut usize) {
        let Self { state, index, ledger, out } = self;
        let elapsed = now.since(state.now);
        state.now = state.now.max(now);
        // Nobody can be heard by an allocator that is itself paused or cut off.
        if elapsed > AGENT_HEARTBEAT || matches!(input, Input::Tick { connected: false }) {
            silence::excuse_silence(state, elapsed);
        }
        let ticked = matches!(input, Input::Tick { .. });
        match input {
            Input::Message(message) => match message {
                ToShard::Agent(report) => agent::on_agent_report(state, index, out, report),
                ToShard::Framework(note) => framework::on_framework_note(state, index, out, note),
                ToShard::Digest(digest) => peer::on_digest(state, index, digest, true),
                ToShard::DigestChange(digest) => peer::on_digest(state, index, digest, false),
                ToShard::BudgetRequest(request) => {
                    budget::on_budget_request(state, ledger, out, request, None)
                }
                ToShard::BudgetChange { since, request } => {
                    budget::on_budget_request(state, ledger, out, request, Some(since))
                }
                ToShard::BudgetVerdict(verdict) => {
                    budget::on_budget_verdict(state, index, out, verdict)
                }
                ToShard::PastUse(past) => peer::on_past_use(state, index, past),
                ToShard::Roles(table) => budget::adopt_roles(state, index, ledger, table),
            },
            Input::Stored(names) => roster::on_stored(state, index, out, names),
            Input::Tick { .. } => tick::on_tick(state, index, out),
        }
        capacity::refresh(state, index, ticked);
        schedule::run(state, index, out);
        if review::review_due_requests(state, index, out, reviews) {
            schedule::run(state, index, out);
        }
    }

    /// For a simulator that jumps over a time in which nothing happens: nobody counts as silent for it.
    pub fn skip_to(&mut self, now: Time) {
        let span = now.since(self.state.now);
        self.state.now = self.state.now.max(now);
        silence::excuse_silence(&mut self.state, span);
    }

    /// Whatever adopting roles makes possible goes out with the next [`Self::handle`].
    pub fn answer(&mut self, query: ShardQuery) -> ShardAnswer {
        query::answer(&mut self.state, &mut self.index, &mut self.ledger, &mut self.out, query)
    }

    /// Takes the stored records, of every shard's agents.
    pub fn expect_agents(&mut self, records: impl Iterator<Item = (AgentName, RosterRecord)>) {
        roster::expect_agents(&mut self.state, records);
    }

    /// Store these, and say so with [`Input::Stored`] before taking more.
    pub fn take_roster_changes(&mut self) -> Vec<RosterChange> {
        roster::take_roster_changes(&mut self.state)
    }

    pub fn is_stored(&self, name: &AgentName) -> bool {
        roster::is_stored(&self.state, name)
    }

    /// An epoch, higher than this allocator's, that its agents have seen. They refuse its launches.
    pub fn superseded_by(&self) -> Option<Epoch> {
        self.state.superseded_by
    }
}
