//! The most that any one agent has free, by which a search in vain is known beforehand.

use crate::core::state::amounts::Room;

/// The roomiest of a set of agents: what fits none of these fits no agent of the set.
#[derive(Debug, Default)]
pub struct MaxFree(Vec<Room>);

impl MaxFree {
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
    use crate::core::state::amounts::Amounts;

    #[test]
    fn it_admits_all_that_fits_and_while_it_is_short_nothing_else() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut any = || Amounts([(); 5].map(|()| rng.u32(..20)));
            let mut max_free = MaxFree::default();
            let mut rooms = Vec::new();
            for _ in 0..300 {
                rooms.push(any());
                max_free.add(rooms[rooms.len() - 1]);
                let need = any();
                let fits = rooms.iter().any(|room| need.fits_in(room));
                let is_exact = rooms.len() <= MaxFree::MOST_POINTS;
                assert!(max_free.admits(&need) == fits || !(fits || is_exact), "seed {seed}");
                assert!(max_free.0.len() <= MaxFree::MOST_POINTS);
            }
        }
    }
}
