//! What is kept of users' ended work. When there is too much, it is taken from whoever keeps the most,
//! so nobody is pushed below an equal share by another.

use std::collections::BTreeMap;

use bus_schema::UserName;
use bus_schema::internal::Time;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Amount {
    pub items: usize,
    pub bytes: u64,
}

#[derive(Debug)]
struct Share<K> {
    /// With their sizes.
    oldest_first: BTreeMap<(Time, K), u64>,
    bytes: u64,
}

#[derive(Debug)]
pub struct Shares<K> {
    users: BTreeMap<UserName, Share<K>>,
    total: Amount,
}

impl<K> Default for Shares<K> {
    fn default() -> Self {
        Self { users: BTreeMap::new(), total: Amount::default() }
    }
}

impl<K: Ord + Copy> Shares<K> {
    pub fn total(&self) -> Amount {
        self.total
    }

    /// Adds an item, or gives it another size.
    pub fn keep(&mut self, user: &UserName, item: (Time, K), bytes: u64) {
        self.remove(user, item);
        let new = || Share { oldest_first: BTreeMap::new(), bytes: 0 };
        let share = self.users.entry(user.clone()).or_insert_with(new);
        share.oldest_first.insert(item, bytes);
        share.bytes += bytes;
        self.total = Amount { items: self.total.items + 1, bytes: self.total.bytes + bytes };
    }

    pub fn remove(&mut self, user: &UserName, item: (Time, K)) {
        let Some(share) = self.users.get_mut(user) else { return };
        let Some(bytes) = share.oldest_first.remove(&item) else { return };
        share.bytes -= bytes;
        self.total = Amount { items: self.total.items - 1, bytes: self.total.bytes - bytes };
        if share.oldest_first.is_empty() {
            self.users.remove(user);
        }
    }

    /// If more than `room` is kept: who has the most of what is short, and their items, oldest first.
    pub fn excess(&self, room: Amount) -> Option<(&UserName, impl Iterator<Item = (Time, K)>)> {
        let shares = self.users.iter();
        let (user, share) = if self.total.bytes > room.bytes {
            shares.max_by_key(|(_, share)| share.bytes)?
        } else if self.total.items > room.items {
            shares.max_by_key(|(_, share)| share.oldest_first.len())?
        } else {
            return None;
        };
        Some((user, share.oldest_first.keys().copied()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nobody_within_an_equal_share_loses_anything() {
        let users = ["a", "b", "c"].map(|name| name.parse::<UserName>().unwrap());
        let room = Amount { items: 30, bytes: 3000 };
        for seed in 0..50 {
            let (mut rng, mut shares) = (fastrand::Rng::with_seed(seed), Shares::default());
            (0..10).for_each(|at| shares.keep(&users[0], (Time(at), at), 100));
            for at in 10..500 {
                let most = [2, 400][seed as usize % 2];
                shares.keep(&users[rng.usize(1..3)], (Time(at), at), rng.u64(..most));
                let oldest = |shares: &Shares<u64>| {
                    shares
                        .excess(room)
                        .and_then(|(user, mut all)| Some((user.clone(), all.next()?)))
                };
                while let Some((user, item)) = oldest(&shares) {
                    assert_ne!(user, users[0], "seed {seed}");
                    shares.remove(&user, item);
                }
                assert!(shares.total.items <= room.items && shares.total.bytes <= room.bytes);
            }
        }
    }
}
