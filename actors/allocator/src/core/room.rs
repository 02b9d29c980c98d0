//! Rough sizes, by which many requests or agents can be ruled out at once. They only ever err
//! towards a fit, and [`super::access`] has the last word.

use bus_schema::{Kind, Resources};

/// Amounts stop here, so that one value is left for what nothing satisfies.
pub const MOST: u32 = u32::MAX - 1;

pub fn capped(amount: u64) -> u32 {
    amount.min(MOST.into()) as u32
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Amounts<const N: usize>(pub [u32; N]);

impl<const N: usize> Amounts<N> {
    pub const ZERO: Self = Self([0; N]);
    pub const AMPLE: Self = Self([MOST; N]);
    pub const UNMEETABLE: Self = Self([u32::MAX; N]);

    pub fn fits_in(&self, other: &Self) -> bool {
        let mut fits = true;
        for at in 0..N {
            fits &= self.0[at] <= other.0[at];
        }
        fits
    }

    pub fn least(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].min(other.0[at])))
    }

    pub fn most(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].max(other.0[at])))
    }

    pub fn plus(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].saturating_add(other.0[at]).min(MOST)))
    }

    pub fn minus(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].saturating_sub(other.0[at])))
    }
}

/// What one task could have on one agent, or needs: CPUs, memory and GPUs, and then CPUs and memory
/// outside headroom.
pub type Room = Amounts<5>;

/// Of the kinds in [`SIZED`].
pub type Size = Amounts<3>;
pub const SIZED: [Kind<'static>; 3] = [Kind::Cpus, Kind::Mem, Kind::Gpus];

pub fn size_of(resources: &Resources) -> Size {
    Amounts([capped(resources.cpus.0), capped(resources.mem_mib), capped(resources.gpus.0)])
}

/// The zero point of unclaimed amounts, which can be negative once room is left for a waiter or a
/// guarantee is allowed for.
pub const EVEN: u32 = 1 << 30;

/// As [`Needs::unclaimed`]. No shortage of a kind that it does not use can bar it.
pub fn unclaimed_for(resources: &Resources) -> Size {
    Amounts(size_of(resources).0.map(|it| if it == 0 { 0 } else { EVEN + it.min(EVEN) }))
}

/// What would make a request worth trying again. Of several requests, the least of each amount.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Needs {
    /// An agent that has gained something, with this much.
    pub room: Room,
    /// For how many seconds it would keep a hold from its holder, or 0 if it may pass holds anyway.
    pub lasts: u32,
    /// Together with `room`, this much that no guarantee lays claim to, counted from [`EVEN`].
    pub with_room: Size,
    /// Or else, with no new room, this much that is unclaimed, counted likewise.
    pub unclaimed: Size,
    /// If room is left for it beside guarantees: how far short of `u32::MAX` that is, so that the
    /// least of these is of the largest.
    pub owed: Size,
    /// It lacks room, and would look for an agent to hold if it were overtaken. Of several requests, whether any would.
    pub seeks_hold: bool,
}

impl Needs {
    /// Whether room might be left for it of more than `spare` of a kind.
    pub fn is_owed_more(&self, kind: Kind<'_>, spare: u64) -> bool {
        let owed = SIZED.iter().position(|&it| it == kind).map(|at| u32::MAX - self.owed.0[at]);
        owed.is_none_or(|owed| owed == MOST || u64::from(owed) > spare)
    }

    pub const NOTHING: Self = Self { unclaimed: Size::ZERO, ..Self::UNMEETABLE };
    pub const UNMEETABLE: Self = Self {
        room: Room::UNMEETABLE,
        lasts: u32::MAX,
        with_room: Size::UNMEETABLE,
        unclaimed: Size::UNMEETABLE,
        owed: Size::UNMEETABLE,
        seeks_hold: false,
    };

    pub fn least(&self, other: &Self) -> Self {
        Self {
            room: self.room.least(&other.room),
            lasts: self.lasts.min(other.lasts),
            with_room: self.with_room.least(&other.with_room),
            unclaimed: self.unclaimed.least(&other.unclaimed),
            owed: self.owed.least(&other.owed),
            seeks_hold: self.seeks_hold || other.seeks_hold,
        }
    }
}

/// What guarantees add to what is unclaimed, for each of the two ways to meet [`Needs`].
#[derive(Debug, Clone, Copy)]
pub struct Credit {
    pub with_room: Size,
    pub unclaimed: Size,
}

impl Credit {
    pub const NONE: Self = Self { with_room: Size::ZERO, unclaimed: Size::ZERO };

    pub fn plus(&self, other: &Self) -> Self {
        let with_room = self.with_room.plus(&other.with_room);
        Self { with_room, unclaimed: self.unclaimed.plus(&other.unclaimed) }
    }

    pub fn lessen(&self, needs: &Needs) -> Needs {
        let with_room = needs.with_room.minus(&self.with_room);
        Needs { with_room, unclaimed: needs.unclaimed.minus(&self.unclaimed), ..*needs }
    }
}

/// The roomiest of a set of agents: what fits none of these fits no agent of the set.
#[derive(Debug, Default)]
pub struct Frontier(Vec<Room>);

impl Frontier {
    const MOST_POINTS: usize = 32;

    pub fn admits(&self, need: &Room) -> bool {
        self.0.iter().any(|point| need.fits_in(point))
    }

    pub fn add(&mut self, room: Room) {
        if self.admits(&room) {
            return;
        }
        self.0.retain(|point| !point.fits_in(&room));
        let is_full = self.0.len() >= Self::MOST_POINTS;
        let distance =
            |point: &&mut Room| (point.0[2] != room.0[2], point.0[0].abs_diff(room.0[0]));
        match self.0.iter_mut().filter(|_| is_full).min_by_key(distance) {
            Some(nearest) => *nearest = nearest.most(&room),
            None => self.0.push(room),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frontier_admits_all_that_fits_and_while_it_is_short_nothing_else() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut any = || Amounts([(); 5].map(|()| rng.u32(..20)));
            let (mut frontier, mut rooms) = (Frontier::default(), Vec::new());
            for _ in 0..300 {
                rooms.push(any());
                frontier.add(rooms[rooms.len() - 1]);
                let need = any();
                let fits = rooms.iter().any(|room| need.fits_in(room));
                let is_exact = rooms.len() <= Frontier::MOST_POINTS;
                assert!(frontier.admits(&need) == fits || !(fits || is_exact), "seed {seed}");
                assert!(frontier.0.len() <= Frontier::MOST_POINTS);
            }
        }
    }
}
