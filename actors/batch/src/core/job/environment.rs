//! A waiting job's variables, which are most of its size and nearly all the same as its neighbours'.

use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Environment {
    /// The neighbour's whole, if it was much the same.
    shared: Arc<BTreeMap<String, String>>,
    /// `None` for a variable that it lacks.
    changes: Box<[(String, Option<String>)]>,
}

impl Environment {
    pub fn beside(neighbour: Option<&Self>, own: BTreeMap<String, String>) -> Self {
        if let Some(Self { shared, .. }) = neighbour {
            let set = own.iter().filter(|&(name, value)| shared.get(name) != Some(value));
            let set = set.map(|(name, value)| (name.clone(), Some(value.clone())));
            let unset = shared.keys().filter(|&name| !own.contains_key(name));
            let changes: Box<[_]> = set.chain(unset.map(|name| (name.clone(), None))).collect();
            // What it keeps alive must not be much more than what its user's limit counts.
            let bytes = |all: &BTreeMap<String, String>| -> usize {
                all.iter().map(|(name, value)| name.len() + value.len()).sum()
            };
            if changes.len() <= own.len() / 8 && bytes(shared) <= 2 * bytes(&own) {
                return Self { shared: shared.clone(), changes };
            }
        }
        Self { shared: own.into(), changes: Box::default() }
    }

    pub fn whole(&self) -> BTreeMap<String, String> {
        let mut all = (*self.shared).clone();
        for (name, value) in &self.changes {
            match value {
                Some(value) => all.insert(name.clone(), value.clone()),
                None => all.remove(name),
            };
        }
        all
    }

    pub fn is_empty(&self) -> bool {
        self.shared.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_comes_back_as_it_was_whatever_it_shares() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut own, mut last, mut sharing) = (BTreeMap::new(), None, 0);
        for _ in 0..2000 {
            for _ in 0..rng.u8(..4) {
                let name = format!("V{}", rng.u8(..60));
                match rng.u8(..4) {
                    0 => own.remove(&name),
                    length => own.insert(name, "x".repeat(length.into())),
                };
            }
            let kept = Environment::beside(last.as_ref(), own.clone());
            assert_eq!((kept.whole(), kept.is_empty()), (own.clone(), own.is_empty()));
            sharing += usize::from(!kept.changes.is_empty());
            last = Some(kept);
        }
        assert!(sharing > 1000, "{sharing}");
    }
}
