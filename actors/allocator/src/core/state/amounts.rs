//! Rough amounts, and the wake conditions that the fair queue keeps for the index.

use bus_schema::{Kind, Resources};

/// Amounts stop here, so that one value is left for what nothing satisfies.
pub const MOST: u32 = u32::MAX - 1;
pub const SIZED: [Kind<'static>; 3] = [Kind::Cpus, Kind::Mem, Kind::Gpus];
/// The zero point of unclaimed amounts, which can be negative once room is left for a waiter or a
/// guarantee is allowed for.
pub const EVEN: u32 = 1 << 30;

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

pub fn size_of(resources: &Resources) -> Size {
    Amounts([capped(resources.cpus.0), capped(resources.mem_mib), capped(resources.gpus.0)])
}

/// As [`WakeCondition::unclaimed`]. No shortage of a kind that it does not use can bar it.
pub fn unclaimed_for(resources: &Resources) -> Size {
    Amounts(size_of(resources).0.map(|it| if it == 0 { 0 } else { EVEN + it.min(EVEN) }))
}

/// What would make a request worth trying again. Of several requests, the least of each amount.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct WakeCondition {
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

impl WakeCondition {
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
