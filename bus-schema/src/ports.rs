//! Sets of ports, kept as ranges.

use serde::{Deserialize, Serialize};

/// Sorted, disjoint, inclusive ranges: `[[31000, 31009]]` in JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u16, u16)>")]
pub struct PortSet(Vec<(u16, u16)>);

impl PortSet {
    /// `first` to `last`, inclusive.
    pub fn range(first: u16, last: u16) -> Self {
        vec![(first, last)].into()
    }

    pub fn ranges(&self) -> &[(u16, u16)] {
        &self.0
    }

    pub fn iter(&self) -> impl Iterator<Item = u16> + '_ {
        self.0.iter().flat_map(|&(first, last)| first..=last)
    }

    pub fn len(&self) -> u64 {
        self.0.iter().map(|&(first, last)| u64::from(last - first) + 1).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn range_of(&self, port: u16) -> Option<usize> {
        let at = self.0.partition_point(|&(_, last)| last < port);
        self.0.get(at).is_some_and(|&(first, _)| first <= port).then_some(at)
    }

    pub fn contains(&self, port: u16) -> bool {
        self.range_of(port).is_some()
    }

    /// Tells whether the port was there.
    pub fn remove(&mut self, port: u16) -> bool {
        let Some(at) = self.range_of(port) else { return false };
        let (first, last) = self.0[at];
        let below = (first < port).then(|| (first, port - 1));
        let above = (port < last).then(|| (port + 1, last));
        self.0.splice(at..=at, below.into_iter().chain(above));
        true
    }

    pub fn add(&mut self, other: &PortSet) {
        if !other.is_empty() {
            *self = [self.ranges(), other.ranges()].concat().into();
        }
    }

    /// Removes and returns the lowest `count` ports, or all if there are fewer.
    #[must_use]
    pub fn take(&mut self, count: u64) -> PortSet {
        let (mut taken, mut wanted) = (Vec::new(), count);
        while wanted > 0
            && let Some(&(first, last)) = self.0.first()
        {
            let end = u64::from(first).saturating_add(wanted - 1).min(last.into()) as u16;
            taken.push((first, end));
            wanted -= u64::from(end - first) + 1;
            self.0.splice(..1, (end < last).then(|| (end + 1, last)));
        }
        PortSet(taken)
    }
}

impl From<Vec<(u16, u16)>> for PortSet {
    fn from(mut ranges: Vec<(u16, u16)>) -> Self {
        ranges.retain(|(first, last)| first <= last);
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Self(ranges)
    }
}

impl FromIterator<u16> for PortSet {
    fn from_iter<I: IntoIterator<Item = u16>>(ports: I) -> Self {
        ports.into_iter().map(|port| (port, port)).collect::<Vec<_>>().into()
    }
}
