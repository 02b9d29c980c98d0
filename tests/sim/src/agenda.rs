//! What is to happen, in the order of its time and then of its adding.

use std::collections::BTreeMap;

use bus_schema::internal::Time;

pub const START: Time = Time(1_800_000_000_000);

pub struct Agenda<T> {
    items: BTreeMap<(Time, u64), T>,
    added: u64,
}

impl<T> Default for Agenda<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), added: 0 }
    }
}

impl<T> Agenda<T> {
    pub fn add(&mut self, at: Time, item: T) {
        self.added += 1;
        self.items.insert((at, self.added), item);
    }

    pub fn next_time(&self) -> Option<Time> {
        self.items.first_key_value().map(|(&(at, _), _)| at)
    }

    /// Takes out those that are due by `now` and that `picks`.
    pub fn take_due(&mut self, now: Time, picks: impl Fn(&T) -> bool) -> Vec<T> {
        self.items.extract_if(..=(now, u64::MAX), |_, item| picks(item)).map(|it| it.1).collect()
    }

    pub fn first_time(&self, picks: impl Fn(&T) -> bool) -> Option<Time> {
        self.items.iter().find(|(_, item)| picks(item)).map(|(&(at, _), _)| at)
    }

    /// Takes out all that are due before then, with their times.
    pub fn take_before(&mut self, time: Time) -> Vec<(Time, T)> {
        let later = self.items.split_off(&(time, 0));
        let due = std::mem::replace(&mut self.items, later);
        due.into_iter().map(|((at, _), item)| (at, item)).collect()
    }

    pub fn pop(&mut self) -> Option<(Time, T)> {
        self.items.pop_first().map(|((at, _), item)| (at, item))
    }
}
