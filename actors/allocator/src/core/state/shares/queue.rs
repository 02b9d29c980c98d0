//! A sorted queue that can skip, in logarithmic time, the entries whose needs are not met.
//!
//! It is a treap in which each entry knows the least needs beneath it.

use std::cmp::Ordering;

use crate::core::state::amounts::WakeCondition;

pub struct Queue<K> {
    tree: Tree<K>,
    /// Kept here, since the way down to it is seldom in the cache.
    first: Option<K>,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self { tree: Tree(None), first: None }
    }
}

impl<K: Ord + Copy> Queue<K> {
    pub fn least(&self) -> Option<&WakeCondition> {
        self.tree.least()
    }

    pub fn first(&self) -> Option<&K> {
        self.first.as_ref()
    }

    /// Goes through the keys whose needs are met, in order, until `found` gives something.
    pub fn find_map<T>(
        &self,
        meets: &impl Fn(&WakeCondition) -> bool,
        found: &mut impl FnMut(&K) -> Option<T>,
    ) -> Option<T> {
        self.tree.find_map(meets, found)
    }

    /// The first key past `after` whose needs are met. What meets some needs must meet all lesser ones.
    pub fn next(
        &self,
        after: Option<&K>,
        meets: &impl Fn(&WakeCondition) -> bool,
    ) -> Option<(&K, &WakeCondition)> {
        self.tree.next(after, meets)
    }

    pub fn keys_after<'a>(&'a self, after: Option<&K>) -> impl Iterator<Item = &'a K> + use<'a, K> {
        let mut after = after.copied();
        std::iter::from_fn(move || {
            let (key, _) = self.next(after.as_ref(), &|_| true)?;
            after = Some(*key);
            Some(key)
        })
    }

    /// `id` should differ between entries, and only keeps the tree balanced.
    pub fn insert(&mut self, key: K, needs: WakeCondition, id: usize) {
        self.tree.insert(key, needs, id);
        self.note_move(None, Some(key));
    }

    pub fn remove(&mut self, key: &K) {
        self.tree.take(key);
        self.note_move(Some(*key), None);
    }

    pub fn replace(&mut self, old: &K, key: K, needs: WakeCondition) {
        self.tree.replace(old, key, needs);
        self.note_move(Some(*old), Some(key));
    }

    fn note_move(&mut self, old: Option<K>, new: Option<K>) {
        if new.is_some_and(|new| self.first.is_none_or(|first| new <= first)) {
            self.first = new;
        } else if old == self.first {
            self.first = self.tree.first().copied();
        }
    }
}

struct Tree<K>(Option<Box<Entry<K>>>);

struct Entry<K> {
    key: K,
    /// Higher is nearer the root.
    height: u32,
    before: Tree<K>,
    after: Tree<K>,
    least: WakeCondition,
    needs: WakeCondition,
}

impl<K> Default for Tree<K> {
    fn default() -> Self {
        Self(None)
    }
}

impl<K: Ord + Copy> Entry<K> {
    fn recount(&mut self) {
        let sides = [&self.before, &self.after].into_iter().filter_map(Tree::least);
        self.least = sides.fold(self.needs, |least, side| least.least(side));
    }
}

impl<K: Ord + Copy> Tree<K> {
    fn least(&self) -> Option<&WakeCondition> {
        self.0.as_ref().map(|entry| &entry.least)
    }

    fn first(&self) -> Option<&K> {
        let lefts = std::iter::successors(self.0.as_deref(), |entry| entry.before.0.as_deref());
        lefts.last().map(|entry| &entry.key)
    }

    fn last(&self) -> Option<&K> {
        let rights = std::iter::successors(self.0.as_deref(), |entry| entry.after.0.as_deref());
        rights.last().map(|entry| &entry.key)
    }

    fn find_map<T>(
        &self,
        meets: &impl Fn(&WakeCondition) -> bool,
        found: &mut impl FnMut(&K) -> Option<T>,
    ) -> Option<T> {
        let entry = self.0.as_deref().filter(|entry| meets(&entry.least))?;
        (entry.before.find_map(meets, found))
            .or_else(|| if meets(&entry.needs) { found(&entry.key) } else { None })
            .or_else(|| entry.after.find_map(meets, found))
    }

    fn next(
        &self,
        after: Option<&K>,
        meets: &impl Fn(&WakeCondition) -> bool,
    ) -> Option<(&K, &WakeCondition)> {
        let entry = self.0.as_deref().filter(|entry| meets(&entry.least))?;
        if after.is_some_and(|after| entry.key <= *after) {
            return entry.after.next(after, meets);
        }
        (entry.before.next(after, meets))
            .or_else(|| meets(&entry.needs).then_some((&entry.key, &entry.needs)))
            .or_else(|| entry.after.next(None, meets))
    }

    fn insert(&mut self, key: K, needs: WakeCondition, id: usize) {
        let mixed = (id as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let height = ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32;
        let (before, after) = Default::default();
        self.put(Box::new(Entry { key, height, before, after, least: needs, needs }));
    }

    fn replace(&mut self, old: &K, key: K, needs: WakeCondition) {
        if let Some(entry) = &mut self.0
            && entry.before.0.is_none()
            && entry.after.0.is_none()
        {
            entry.key = key;
            entry.needs = needs;
            entry.least = needs;
        } else if self.replace_in_place(old, key, needs, (None, None)).is_none()
            && let Some(mut entry) = self.take(old)
        {
            entry.key = key;
            entry.needs = needs;
            self.put(entry);
        }
    }

    /// Tells whether the least needs have changed. `None`, and no change, if it would have to move.
    fn replace_in_place(
        &mut self,
        old: &K,
        key: K,
        needs: WakeCondition,
        (low, high): (Option<K>, Option<K>),
    ) -> Option<bool> {
        let entry = self.0.as_mut()?;
        let changed = match old.cmp(&entry.key) {
            Ordering::Less => {
                entry.before.replace_in_place(old, key, needs, (low, Some(entry.key)))?
            }
            Ordering::Greater => {
                entry.after.replace_in_place(old, key, needs, (Some(entry.key), high))?
            }
            Ordering::Equal => {
                let stays = match key.cmp(old) {
                    Ordering::Less => {
                        entry.before.last().or(low.as_ref()).is_none_or(|it| *it < key)
                    }
                    Ordering::Greater => {
                        entry.after.first().or(high.as_ref()).is_none_or(|it| key < *it)
                    }
                    Ordering::Equal => true,
                };
                entry.key = stays.then_some(key)?;
                std::mem::replace(&mut entry.needs, needs) != needs
            }
        };
        let least = entry.least;
        if changed {
            entry.recount();
        }
        Some(entry.least != least)
    }

    fn put(&mut self, mut new: Box<Entry<K>>) {
        match &mut self.0 {
            Some(entry) if entry.height >= new.height => {
                entry.least = entry.least.least(&new.needs);
                if new.key < entry.key { entry.before.put(new) } else { entry.after.put(new) }
            }
            _ => {
                (new.before, new.after) = std::mem::take(self).split(&new.key);
                new.recount();
                self.0 = Some(new);
            }
        }
    }

    fn take(&mut self, key: &K) -> Option<Box<Entry<K>>> {
        let entry = self.0.as_mut()?;
        let taken = match key.cmp(&entry.key) {
            Ordering::Less => entry.before.take(key)?,
            Ordering::Greater => entry.after.take(key)?,
            Ordering::Equal => {
                let rest = std::mem::take(&mut entry.before).join(std::mem::take(&mut entry.after));
                return std::mem::replace(self, rest).0;
            }
        };
        entry.recount();
        Some(taken)
    }

    fn split(self, key: &K) -> (Self, Self) {
        let Some(mut entry) = self.0 else { return Default::default() };
        let other;
        if entry.key < *key {
            (entry.after, other) = std::mem::take(&mut entry.after).split(key);
            entry.recount();
            (Self(Some(entry)), other)
        } else {
            (other, entry.before) = std::mem::take(&mut entry.before).split(key);
            entry.recount();
            (other, Self(Some(entry)))
        }
    }

    fn join(self, later: Self) -> Self {
        let mut top = match (self.0, later.0) {
            (Some(mut first), Some(second)) if first.height >= second.height => {
                first.after = std::mem::take(&mut first.after).join(Self(Some(second)));
                first
            }
            (Some(first), Some(mut second)) => {
                second.before = Self(Some(first)).join(std::mem::take(&mut second.before));
                second
            }
            (first, second) => return Self(first.or(second)),
        };
        top.recount();
        Self(Some(top))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, btree_map};

    use super::*;
    use crate::core::state::amounts::{Amounts, Room};

    fn depth(queue: &Tree<u32>) -> u32 {
        queue.0.as_ref().map_or(0, |entry| 1 + depth(&entry.before).max(depth(&entry.after)))
    }

    #[test]
    fn it_finds_what_a_scan_finds() {
        for seed in 0..20 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let room =
                |rng: &mut fastrand::Rng| -> Room { Amounts([(); 5].map(|()| rng.u32(..6))) };
            let mut queue = Queue::default();
            let mut model = BTreeMap::new();
            for id in 0..1000 {
                let key = rng.u32(..200);
                let other = if rng.bool() {
                    rng.u32(..200)
                } else {
                    rng.u32(key.saturating_sub(3)..key + 4)
                };
                let needs = WakeCondition { room: room(rng), ..WakeCondition::UNMEETABLE };
                if model.remove(&key).is_none() {
                    queue.insert(key, needs, id);
                    model.insert(key, needs);
                } else if let btree_map::Entry::Vacant(place) = model.entry(other) {
                    queue.replace(&key, other, needs);
                    place.insert(needs);
                } else {
                    queue.remove(&key);
                }
                let (free, after) = (room(rng), rng.bool().then(|| rng.u32(..200)));
                let meets = |needs: &WakeCondition| needs.room.fits_in(&free);
                let scanned = model.iter().find(|&(&key, needs)| Some(key) > after && meets(needs));
                assert_eq!(queue.next(after.as_ref(), &meets), scanned);
                assert_eq!(
                    queue.find_map(&meets, &mut |&key| (Some(key) > after).then_some(key)),
                    scanned.map(|(&key, _)| key)
                );
                assert_eq!(queue.first(), model.keys().next());
                assert_eq!(
                    queue.least().copied(),
                    model.values().copied().reduce(|a, b| a.least(&b))
                );
            }
        }
    }

    #[test]
    fn it_stays_shallow_when_filled_in_order() {
        let mut queue = Queue::default();
        (0..50_000).for_each(|key| queue.insert(key, WakeCondition::NOTHING, key as usize));
        assert!(depth(&queue.tree) < 60, "{}", depth(&queue.tree));
    }
}
