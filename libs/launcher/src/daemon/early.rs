//! Exits that came before a relay had said whose they were.

use std::collections::VecDeque;

use super::sys::Reaped;

/// Orphans land here too, and a start that hangs must not let them pile up.
const MAX_EXITS: usize = 4096;

#[derive(Default)]
pub(super) struct EarlyExits(VecDeque<Reaped>);

impl EarlyExits {
    pub fn keep(&mut self, reaped: Reaped) {
        if self.0.len() == MAX_EXITS {
            self.0.pop_front();
        }
        self.0.push_back(reaped);
    }

    /// The latest, since a pid can be used again.
    pub fn take(&mut self, pid: u32) -> Option<Reaped> {
        self.0.remove(self.0.iter().rposition(|reaped| reaped.pid == pid)?)
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Outcome, Usage};

    #[test]
    fn the_latest_exit_of_a_pid_is_found_and_the_oldest_are_dropped() {
        let mut exits = EarlyExits::default();
        for (pid, code) in [(1, 0), (2, 0)].into_iter().chain((2..=MAX_EXITS as u32).zip(7..)) {
            exits.keep(Reaped { pid, outcome: Outcome::Exited { code }, usage: Usage::default() });
        }
        assert!(exits.take(1).is_none());
        assert_eq!(exits.take(2).unwrap().outcome, Outcome::Exited { code: 7 });
    }
}
