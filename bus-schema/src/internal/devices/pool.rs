//! Amounts of numbered devices, and the one way to choose among them.

use std::cmp::Reverse;

use crate::{Milli, PortSet};

/// How well two devices are connected. Higher is better.
type Closeness<'a> = &'a dyn Fn(u16, u16) -> u64;

/// Devices from `first` to `last`, with the same amount of each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Run {
    first: u16,
    last: u16,
    amount: Milli,
}

/// An amount of each device of one kind, kept as sorted runs so that a thousand ports take one entry.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pool(Vec<Run>);

impl Pool {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, number: u16) -> Milli {
        let at = self.0.partition_point(|run| run.last < number);
        self.0.get(at).filter(|run| run.first <= number).map_or(Milli::ZERO, |run| run.amount)
    }

    /// Each device of which it has any, by rising number.
    pub fn iter(&self) -> impl Iterator<Item = (u16, Milli)> + '_ {
        self.0.iter().flat_map(|run| (run.first..=run.last).map(|number| (number, run.amount)))
    }

    pub fn numbers(&self) -> impl Iterator<Item = u16> + '_ {
        self.iter().map(|(number, _)| number)
    }

    /// Only the devices whose amount passes the test.
    #[must_use]
    pub fn only(&self, keeps: impl Fn(Milli) -> bool) -> Self {
        Self(self.0.iter().copied().filter(|run| keeps(run.amount)).collect())
    }

    pub fn whole_count(&self) -> u64 {
        let whole = self.0.iter().filter(|run| run.amount == Milli::ONE);
        whole.map(|run| u64::from(run.last - run.first) + 1).sum()
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    /// No amount goes below nothing.
    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u64::saturating_sub);
    }

    /// What one task gets that asks for `amount`, or `None` if there is no room.
    ///
    /// A fraction goes on the fullest device that has room for it. Whole devices are the best
    /// connected ones, or the lowest if there is no `closeness`.
    pub fn choose(&self, amount: Milli, closeness: Option<Closeness>) -> Option<Self> {
        if amount == Milli::ZERO {
            return Some(Self::default());
        }
        let shared = self.0.iter().filter(|run| (amount..Milli::ONE).contains(&run.amount));
        if let Some(fullest) = shared.min_by_key(|run| run.amount) {
            return Some(Self::from_iter([(fullest.first, amount)]));
        }
        let count = usize::try_from(amount.0.div_ceil(Milli::ONE.0)).ok()?;
        let whole = self.iter().filter(|&(_, free)| free == Milli::ONE).map(|(number, _)| number);
        let chosen = match closeness {
            Some(closeness) => best_connected(&whole.collect::<Vec<_>>(), count, closeness)?,
            None => whole.take(count).collect(),
        };
        let share = amount.min(Milli::ONE);
        (chosen.len() == count).then(|| chosen.into_iter().map(|number| (number, share)).collect())
    }

    fn combine(&mut self, other: &Self, operation: impl Fn(u64, u64) -> u64) {
        if other.is_empty() {
            return;
        }
        let before = std::mem::take(&mut self.0);
        let (mut left, mut right) = (&before[..], &other.0[..]);
        let mut next = Some(0);
        while let Some(first) = next {
            let (own, theirs) = (run_from(&mut left, first), run_from(&mut right, first));
            let last = own.last.min(theirs.last);
            self.push(Run { first, last, amount: Milli(operation(own.amount.0, theirs.amount.0)) });
            next = last.checked_add(1);
        }
    }

    /// It must lie above all that is there.
    fn push(&mut self, run: Run) {
        match self.0.last_mut() {
            _ if run.amount == Milli::ZERO => {}
            Some(below) if below.amount == run.amount && below.last + 1 == run.first => {
                below.last = run.last;
            }
            _ => self.0.push(run),
        }
    }
}

/// The run that begins at `first`, which may be a gap. Drops the runs that end before it.
fn run_from(runs: &mut &[Run], first: u16) -> Run {
    while let [passed, rest @ ..] = runs
        && passed.last < first
    {
        *runs = rest;
    }
    match runs.first() {
        Some(run) if run.first <= first => Run { first, ..*run },
        Some(run) => Run { first, last: run.first - 1, amount: Milli::ZERO },
        None => Run { first, last: u16::MAX, amount: Milli::ZERO },
    }
}

/// The best `count` of the idle devices: by weakest link, then by all links. Of equally good sets it
/// takes the one least tied to the devices left over, so that small tasks use up one island of NVLink
/// before they break another.
fn best_connected(idle: &[u16], count: usize, closeness: Closeness) -> Option<Vec<u16>> {
    if idle.len() <= count {
        return Some(idle.into());
    }
    // The weakest of a device's links to the others, and their sum.
    let ties = |device: u16, others: &[u16]| -> (u64, u64) {
        let links = others.iter().filter(|&&it| it != device).map(|&it| closeness(device, it));
        (links.clone().min().unwrap_or(u64::MAX), links.sum())
    };
    let grown_from = |seed: u16| {
        let mut set = vec![seed];
        while set.len() < count {
            let outside = idle.iter().copied().filter(|device| !set.contains(device));
            set.push(outside.max_by_key(|&device| (ties(device, &set), Reverse(device)))?);
        }
        set.sort_unstable();
        Some(set)
    };
    let merit = |set: &Vec<u16>| {
        let weakest = set.iter().map(|&device| ties(device, set).0).min();
        let inside: u64 = set.iter().map(|&device| ties(device, set).1).sum();
        let with_all: u64 = set.iter().map(|&device| ties(device, idle).1).sum();
        Reverse((weakest, inside, Reverse(with_all)))
    };
    idle.iter().filter_map(|&seed| grown_from(seed)).min_by_key(merit)
}

/// In any order. The amounts of a device that comes twice add up.
impl FromIterator<(u16, Milli)> for Pool {
    fn from_iter<I: IntoIterator<Item = (u16, Milli)>>(amounts: I) -> Self {
        let mut amounts = Vec::from_iter(amounts);
        amounts.sort_unstable_by_key(|&(number, _)| number);
        let mut pool = Self::default();
        for same in amounts.chunk_by(|a, b| a.0 == b.0) {
            let amount = same.iter().map(|(_, amount)| amount.0).fold(0, u64::saturating_add);
            pool.push(Run { first: same[0].0, last: same[0].0, amount: Milli(amount) });
        }
        pool
    }
}

impl From<&PortSet> for Pool {
    fn from(ports: &PortSet) -> Self {
        let run = |&(first, last): &(u16, u16)| Run { first, last, amount: Milli::ONE };
        Self(ports.ranges().iter().map(run).collect())
    }
}

impl From<&Pool> for PortSet {
    fn from(pool: &Pool) -> Self {
        pool.0.iter().map(|run| (run.first, run.last)).collect::<Vec<_>>().into()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn pool(amounts: &[u64]) -> Pool {
        (0..).zip(amounts.iter().copied().map(Milli)).collect()
    }

    fn chosen(free: &Pool, amount: u64, closeness: Option<Closeness>) -> Option<Vec<u16>> {
        Some(free.choose(Milli(amount), closeness)?.numbers().collect())
    }

    #[test]
    fn single_devices_leave_an_island_whole() {
        // The islands interleave, so that taking the devices in order is wrong.
        let link = |a: u16, b: u16| if a % 2 == b % 2 { 3 } else { 1 };
        let mut free = pool(&[1000; 8]);
        for _ in 0..3 {
            free.subtract(&free.choose(Milli::ONE, Some(&link)).unwrap());
        }
        assert_eq!(chosen(&free, 4000, Some(&link)), Some(vec![1, 3, 5, 7]));
        assert_eq!(chosen(&free, 6000, Some(&link)), None);
    }

    #[test]
    fn a_fraction_goes_on_the_fullest_device_with_room_and_never_spans_two() {
        let free = pool(&[1000, 900, 400, 600]);
        assert_eq!(chosen(&free, 500, None), Some(vec![3]));
        assert_eq!(chosen(&free, 950, None), Some(vec![0]));
        assert_eq!(chosen(&pool(&[400, 400]), 500, None), None);
    }

    #[test]
    fn without_distances_the_lowest_are_taken() {
        let free = Pool::from(&PortSet::from(vec![(7, 8), (65_534, 65_535)]));
        assert_eq!(chosen(&free, 3000, None), Some(vec![7, 8, 65_534]));
        assert_eq!(chosen(&free, 5000, None), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn sums_are_those_of_a_plain_map(
            changes in prop::collection::vec(
                (any::<bool>(), prop::collection::vec((prop_oneof![0..6_u16, 65_533..=65_535_u16], 0..3_u64), 0..6)),
                0..12,
            ),
        ) {
            let (mut pool, mut map) = (Pool::default(), BTreeMap::<u16, u64>::new());
            for (adds, amounts) in changes {
                let other: Pool = amounts.iter().map(|&(at, amount)| (at, Milli(amount))).collect();
                if adds { pool.add(&other) } else { pool.subtract(&other) }
                for (at, amount) in amounts {
                    let kept = map.entry(at).or_default();
                    *kept = if adds { *kept + amount } else { kept.saturating_sub(amount) };
                }
                let expected: Pool = map.iter().map(|(&at, &amount)| (at, Milli(amount))).collect();
                prop_assert_eq!(&pool, &expected);
                prop_assert!(map.iter().all(|(&at, &amount)| pool.get(at) == Milli(amount)));
            }
        }
    }
}
