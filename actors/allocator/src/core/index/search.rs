//! Walks the tree of shares in fair order, past all that what there is cannot serve.

use crate::core::index::wake;
use crate::core::index::wake::Credit;
use crate::core::state::amounts::{Size, WakeCondition};
use crate::core::state::keys::{NodeKey, RequestKey};
use crate::core::state::shares::{Lane, Place, ROOT, Rank, ShareOwner, Shares};

/// From beneath the root down.
type Path = Vec<(NodeKey, Rank)>;

/// What a request takes from those that are behind it.
#[derive(Debug, Clone, Copy)]
pub enum Claim {
    /// It waits beside guarantees, and leaves so much of a kind of a [`Size`].
    Unclaimed { kind: usize, left: u32 },
    /// It holds the agent of this gain.
    Hold(usize),
    /// Those behind it are of no interest.
    All,
}

/// What claims have left of a supply.
#[derive(Debug, Clone, Copy)]
pub struct Left {
    /// These two are equal until [`Self::with`] adds to each its credit.
    pub unclaimed: Size,
    pub with_room: Size,
    /// A bit for each gain whose owner is ahead or level.
    pub behind_holds: u8,
    pub is_nothing: bool,
}

impl Left {
    pub const ALL: Self =
        Self { unclaimed: Size::AMPLE, with_room: Size::AMPLE, behind_holds: 0, is_nothing: false };

    pub fn with(&self, credit: &Credit) -> Self {
        let with_room = self.unclaimed.plus(&credit.with_room);
        Self { with_room, unclaimed: self.unclaimed.plus(&credit.unclaimed), ..*self }
    }

    pub fn take(&mut self, claim: Claim) {
        match claim {
            Claim::Unclaimed { kind, left } => {
                self.unclaimed.0[kind] = self.unclaimed.0[kind].min(left)
            }
            Claim::Hold(gain) => self.behind_holds |= 1 << gain,
            Claim::All => self.is_nothing = true,
        }
    }
}

/// A request, and what it takes from those whose rank is behind its own.
pub struct Cutoff {
    path: Path,
    claim: Claim,
    has_leeway: bool,
}

impl Cutoff {
    pub fn with_leeway(self) -> Self {
        Self { has_leeway: true, ..self }
    }
}

struct Walk<'a, M, F> {
    lane: Lane,
    path: Path,
    cutoffs: &'a mut Vec<Cutoff>,
    meets: &'a M,
    accept: &'a mut F,
}

pub fn cutoff(shares: &Shares, (request, lane): (NodeKey, Lane), claim: Claim) -> Cutoff {
    let mut path = Path::with_capacity(shares.nodes[request].depth.into());
    path.extend(shares.lineage(request).map(|key| (key, shares.known_rank(key, lane))));
    path.reverse();
    Cutoff { path, claim, has_leeway: false }
}

/// The first request of a lane, in fair order, that `accept` takes. It is not asked about those
/// whose needs are not met by what the cutoffs ahead of them leave of the supply.
pub fn find(
    shares: &Shares,
    lane: Lane,
    (whole, meets): (Left, &impl Fn(&WakeCondition, &Left) -> bool),
    cutoffs: &mut Vec<Cutoff>,
    accept: &mut impl FnMut(RequestKey, &mut Vec<Cutoff>) -> bool,
) -> Option<RequestKey> {
    debug_assert!(shares.changed.is_empty());
    let mut walk = Walk { lane, path: Path::with_capacity(8), cutoffs, meets, accept };
    find_under(shares, ROOT, whole, Credit::NONE, &mut walk)
}

fn find_under<
    M: Fn(&WakeCondition, &Left) -> bool,
    F: FnMut(RequestKey, &mut Vec<Cutoff>) -> bool,
>(
    shares: &Shares,
    key: NodeKey,
    mut for_rest: Left,
    mut credit: Credit,
    walk: &mut Walk<'_, M, F>,
) -> Option<RequestKey> {
    let node = &shares.nodes[key];
    if let ShareOwner::Request(request) = node.owner {
        return (walk.accept)(request, walk.cutoffs).then_some(request);
    }
    let queue = &node.lane(walk.lane)?.queue;
    credit = credit.plus(&wake::credit(node, walk.lane, queue.least()?));
    let meets = walk.meets;
    let mut after = None;
    while !for_rest.is_nothing {
        let left = for_rest.with(&credit);
        let (place, needs) = queue.next(after, &|needs| meets(needs, &left))?;
        walk.path.push((place.2, place.0));
        let for_it = pass_cutoffs(shares, place, &mut for_rest, walk);
        if !for_it.is_nothing
            && meets(needs, &for_it.with(&credit))
            && let Some(found) = find_under(shares, place.2, for_it, credit, walk)
        {
            return Some(found);
        }
        walk.path.pop();
        after = Some(place);
    }
    None
}

/// What the cutoffs leave for the place that the walk has come to. They may also lessen what is
/// left for the rest of its queue.
fn pass_cutoffs<M, F>(
    shares: &Shares,
    place: &Place,
    for_rest: &mut Left,
    walk: &Walk<'_, M, F>,
) -> Left {
    let mut for_it = *for_rest;
    for Cutoff { path, claim, has_leeway } in walk.cutoffs.iter() {
        let parting = path.iter().zip(&walk.path).find(|(theirs, ours)| {
            theirs.0 != ours.0 || shares.are_apart(ours.0, theirs.1, ours.1)
        });
        let Some((theirs, ours)) = parting else { continue };
        let rank = if *has_leeway { theirs.1.with_leeway() } else { theirs.1 };
        if rank >= ours.1 {
            continue;
        }
        // In this lane the cutoff's own branch may be still to come, and is not behind it.
        let entry = || shares.nodes[theirs.0].lane(walk.lane).and_then(|it| it.entry.as_ref());
        let binds_rest = ours.0 != place.2 || entry().is_none_or(|(own, _)| own < place);
        for_it.take(*claim);
        if binds_rest {
            for_rest.take(*claim);
        }
    }
    for_it
}

#[cfg(test)]
mod tests {
    use bus_schema::internal::{Party, RoleTable, Time, Usage};
    use bus_schema::v1::RoleSettings;
    use bus_schema::{Milli, Resources};
    use fastrand::Rng;

    use super::*;
    use crate::core::FAIR_QUEUE;
    use crate::core::policy::order;
    use crate::core::state::shares::Class;
    use crate::core::state::usage::usage_of;

    type Request = ((NodeKey, Lane), Time);

    /// Amounts are coarse, so that many shares are equal.
    fn random_tree(seed: u64) -> (Shares, Vec<Request>) {
        let rng = &mut Rng::with_seed(seed);
        let mut shares = Shares::new(FAIR_QUEUE);
        let amounts = |rng: &mut Rng| {
            Resources::new(Milli(rng.u64(1..3)), rng.u64(1..3)).with_gpus(Milli(rng.u64(..2) * 3))
        };
        let total = Resources::new(Milli(100), 100).with_gpus(Milli(100));
        let mut settings = RoleSettings::new();
        settings.guarantee = "gpus=0.004".parse().unwrap();
        let guaranteed = ["a", "a/x", "unused"][rng.usize(..3)].parse().unwrap();
        shares.reconfigure(
            &total,
            Some(&RoleTable {
                half_life: None,
                revision: 1,
                roles: [(guaranteed, settings)].into(),
            }),
        );
        let busy = rng.u8(..4);
        let add = |request| {
            let role = ["a", "a/x", "a/y", "b", "b/x", "c"][rng.usize(..6)].parse().unwrap();
            let (name, user) = (format!("u.f{}", rng.u8(..4) / 3), "u".parse().unwrap());
            let framework = shares.pin(&Party(role, name.parse().unwrap(), user));
            let used = amounts(rng).times((rng.u8(..4) < busy).into());
            shares.change_usage(framework, &Usage::default(), &usage_of(&used, false));
            let key = shares.add_request(framework, request, rng.i32(0..3));
            let classes = [Class::Urgent, Class::Overdue, Class::Preemptible];
            let class = classes.get(rng.usize(..9)).copied().unwrap_or(Class::Ordinary);
            let lane = Lane::of(&amounts(rng), class, &total);
            let since = Time(rng.u64(..10));
            shares.queue(key, rng.u64(..3), Some((lane, since, WakeCondition::NOTHING)));
            ((key, lane), since)
        };
        let requests = (0..2 + seed as usize % 12).map(add).collect();
        shares.rerank_changed();
        (shares, requests)
    }

    fn is_ahead(shares: &Shares, a: Request, b: Request) -> bool {
        order::by_share(shares, a.0, b.0).then((a.1, a.0.0).cmp(&(b.1, b.0.0))).is_lt()
    }

    #[test]
    fn the_order_is_total() {
        for seed in 0..2000 {
            let (shares, requests) = random_tree(seed);
            let ahead_of =
                |&b: &Request| requests.iter().filter(|&&a| is_ahead(&shares, a, b)).count();
            let mut places: Vec<_> = requests.iter().map(ahead_of).collect();
            places.sort_unstable();
            // In a ring, some would have equally many ahead of them.
            assert!(places.into_iter().eq(0..requests.len()), "seed {seed}");
        }
    }

    #[test]
    fn a_search_skips_only_requests_that_are_behind_a_cutoff_and_finds_all_that_are_ahead() {
        let mut skipped = 0;
        for seed in 0..500 {
            let (shares, requests) = random_tree(seed);
            for &cutoff in &requests {
                for (at, &other) in requests.iter().enumerate() {
                    let mut cutoffs = vec![super::cutoff(&shares, cutoff.0, Claim::All)];
                    let supply = (Left::ALL, &|_: &WakeCondition, _: &Left| true);
                    let found =
                        find(&shares, other.0.1, supply, &mut cutoffs, &mut |it, _| it == at);
                    assert!(found.is_some() || is_ahead(&shares, cutoff, other), "seed {seed}");
                    skipped += usize::from(found.is_none());
                    let found = shares.find_ahead(cutoff.0, &|_| true, &|it| it == at);
                    assert!(found.is_some() || !is_ahead(&shares, other, cutoff), "seed {seed}");
                }
            }
        }
        assert!(skipped > 5000, "{skipped}");
    }
}
