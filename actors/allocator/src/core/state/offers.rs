//! The offers that are open, and those of them that wait for the quota ledger.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Index;

use bus_schema::internal::timing::PROMPT_ANSWER;
use bus_schema::internal::{Forecast, OfferId, Time};
use bus_schema::{AgentName, FrameworkId, Resources, RoleName};

use crate::core::state::agent::AssignedResources;
use crate::core::state::framework::Topic;
use crate::core::state::keys::{AgentKey, FrameworkKey, OfferKey, RequestKey, TenantKey};

/// A shard makes no more offers while so many that are younger than [`PROMPT_ANSWER`] are open. More would
/// only queue at their proxies until they seemed to be ignored.
const MOST_YOUNG: usize = 1024;

pub struct Offer {
    pub framework: FrameworkKey,
    pub topic: Topic,
    pub round: u64,
    pub agent: AgentKey,
    pub role: RoleName,
    pub tenant: TenantKey,
    pub assigned: AssignedResources,
    pub slots: u32,
    /// As in [`bus_schema::internal::Grant`], with each GPU's place in the agent's list.
    pub gpu_shares: Vec<(usize, u64)>,
    /// The part that tasks without GPUs may use.
    pub plain: Resources,
    pub preemptible: bool,
    pub backfills: bool,
    pub forecast: Option<Forecast>,
    pub gang: bool,
    pub to_idle: bool,
    pub made: Time,
    /// Offers are numbered as they are sent, so that "all up to this one" means something to a proxy.
    pub number: Option<u64>,
    pub recalled: Option<Time>,
}

/// A spent offer whose slots may pass to more tasks. It may outlive what it names.
pub struct GivenAhead {
    pub offer: OfferId,
    pub agent: AgentName,
    pub request: (FrameworkId, Topic),
    pub resources: Resources,
    pub until: Time,
}

#[derive(Default)]
pub struct Offers {
    pub open: BTreeMap<OfferKey, Box<Offer>>,
    /// Offers that this run of the scheduler may still add to.
    pub drafts: BTreeMap<(RequestKey, AgentKey), OfferKey>,
    pub held_by_idle: Resources,
    /// How many offers from `young_from` on are open: to busy frameworks, and to idle ones. They are
    /// counted apart so that idle frameworks delay only each other.
    pub young: [usize; 2],
    pub young_from: OfferKey,
    pub made: u64,
    pub sent: u64,
    /// The latest first.
    pub ahead: VecDeque<GivenAhead>,
}

impl Index<OfferKey> for Offers {
    type Output = Offer;

    fn index(&self, key: OfferKey) -> &Offer {
        &self.open[&key]
    }
}

impl Offers {
    pub fn oldest_first(&self) -> impl Iterator<Item = (OfferKey, &Offer)> {
        self.open.iter().map(|(&key, offer)| (key, &**offer))
    }

    /// Whether further offers to idle frameworks, or to the others, must wait for answers.
    pub fn are_paced(&mut self, now: Time, to_idle: bool) -> bool {
        while self.young[usize::from(to_idle)] >= MOST_YOUNG
            && let Some((key, oldest)) = self.open.range(self.young_from..).next()
        {
            if now < oldest.made + PROMPT_ANSWER {
                return true;
            }
            self.young[usize::from(oldest.to_idle)] -= 1;
            self.young_from = key + 1;
        }
        false
    }

    /// How many young offers the pace waits for, as of the last [`Self::are_paced`], if it does.
    pub fn awaited(&self, to_idle: bool) -> Option<usize> {
        Some(self.young[usize::from(to_idle)]).filter(|&young| young >= MOST_YOUNG)
    }

    /// Those from `first` on that their frameworks have had long enough to answer.
    pub fn unanswered(
        &self,
        now: Time,
        first: OfferKey,
    ) -> impl Iterator<Item = (OfferKey, &Offer)> {
        let offers = self.open.range(first..).map(|(&key, offer)| (key, &**offer));
        let old = offers.take_while(move |(_, offer)| now >= offer.made + PROMPT_ANSWER);
        old.filter(|(_, offer)| offer.number.is_some())
    }
}

#[derive(Default)]
pub struct Budget {
    /// Offers that wait for the ledger.
    pub pending: BTreeSet<OfferKey>,
    /// Those of them in the request that is not yet answered.
    pub asked: Option<Vec<OfferKey>>,
    pub seq: u64,
    pub sent: Option<Time>,
    /// While the ledger answers, only changes are sent.
    pub agreed: Option<Agreed>,
}

pub struct Agreed {
    /// The last request that was answered.
    pub seq: u64,
    /// When the first since then was sent, and the roles that those have named.
    pub unanswered_since: Option<Time>,
    pub roles: BTreeSet<RoleName>,
}
