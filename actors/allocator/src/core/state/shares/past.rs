//! Past use, summed for each level of the fair queue.

use std::collections::BTreeMap;

use bus_schema::internal::{Epoch, PastUse, ResourceSeconds, Time};
use bus_schema::{RoleName, Seconds};

use super::node::{PastOwner, ShareOwner};

#[derive(Default)]
pub struct Past {
    /// Older news is passed over.
    pub version: (Epoch, Time),
    /// As in [`PastUse`].
    pub horizon: Seconds,
    sums: BTreeMap<PastOwner, ResourceSeconds>,
}

impl From<PastUse> for Past {
    fn from(news: PastUse) -> Self {
        let mut sums: BTreeMap<_, ResourceSeconds> = BTreeMap::new();
        for (role, user, used) in news.rows {
            let roles = std::iter::successors(Some(role.clone()), RoleName::parent);
            let own =
                [PastOwner::All, PastOwner::Members(role.clone()), PastOwner::User(role, user)];
            for owner in roles.map(PastOwner::Role).chain(own) {
                sums.entry(owner).or_default().add(&used);
            }
        }
        Self { version: (news.epoch, news.at), horizon: news.horizon, sums }
    }
}

impl Past {
    pub fn of(&self, owner: &ShareOwner) -> ResourceSeconds {
        owner.past_owner().and_then(|it| self.sums.get(&it).copied()).unwrap_or_default()
    }
}
