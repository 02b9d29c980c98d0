//! How long the sandboxes and output of acknowledged launches are kept.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{LaunchId, Time};
use bus_schema::{Seconds, UserName};

use super::{Agent, Effect, Record};

pub const SANDBOX_LIFETIME: Seconds = Seconds::new(7 * 86_400);
pub const MAX_SANDBOXES: usize = 20_000;
/// Well above the rate at which a machine can start tasks.
const COLLECTED_PER_TICK: usize = 2048;

#[derive(Debug, Default)]
pub(super) struct Sandboxes {
    owners: BTreeMap<LaunchId, UserName>,
    by_age: BTreeSet<(Time, LaunchId)>,
}

impl Sandboxes {
    pub(super) fn add(&mut self, launch: LaunchId, owner: UserName, at: Time) {
        self.owners.insert(launch, owner);
        self.by_age.insert((at, launch));
    }

    pub(super) fn owner(&self, launch: LaunchId) -> Option<&UserName> {
        self.owners.get(&launch)
    }

    fn pop_overdue(&mut self, now: Time) -> Option<LaunchId> {
        let &(at, launch) = self.by_age.first()?;
        if self.by_age.len() <= MAX_SANDBOXES && now.since(at) < SANDBOX_LIFETIME {
            return None;
        }
        self.by_age.pop_first();
        self.owners.remove(&launch);
        Some(launch)
    }
}

impl Agent {
    pub(super) fn collect_sandboxes(&mut self) {
        for _ in 0..COLLECTED_PER_TICK {
            let Some(launch) = self.sandboxes.pop_overdue(self.now) else { break };
            self.emit(Effect::Collect(launch));
            self.emit(Effect::Record(Record::Collected { launch }));
        }
    }
}
