//! A gang's members on one machine can open each other's GPUs, and what a process has opened cannot
//! be taken from it. So the GPU of a member that has ended goes to nobody until the others end too.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{Gpu, Launch, LaunchId};

use super::{Agent, Live};

/// The GPUs that these launches can open and that no launch of the same gang holds, each with one
/// launch that can.
pub(super) fn exposed_gpus<'a>(
    launches: impl Iterator<Item = &'a Live>,
) -> BTreeMap<String, LaunchId> {
    let mut gangs = BTreeMap::new();
    for live in launches {
        let Some(group) = live.neighbours.as_ref().filter(|it| !it.gpus.is_empty()) else {
            continue;
        };
        let first = || (live.allocation.launch, BTreeSet::from_iter(&group.gpus));
        let (_, unheld) = gangs.entry(group.id).or_insert_with(first);
        for uuid in &live.allocation.gpus {
            unheld.remove(uuid);
        }
    }
    let mut exposed = BTreeMap::new();
    for (opener, unheld) in gangs.into_values() {
        exposed.extend(unheld.into_iter().map(|uuid| (uuid.clone(), opener)));
    }
    exposed
}

impl Agent {
    /// The allocator hears of it before the release that would have it offer the GPU.
    pub(super) fn announce_exposed_gpus(&mut self) {
        let exposed = exposed_gpus(self.live.values());
        if exposed != self.exposed_gpus {
            self.exposed_gpus = exposed;
            self.register();
        }
    }

    pub(super) fn exposure_of(&self, gpu: &Gpu) -> Option<String> {
        let task = &self.live.get(self.exposed_gpus.get(&gpu.uuid)?)?.allocation.task;
        Some(format!(
            "task {task} can still open it, as its gang did; it returns when that task ends"
        ))
    }

    /// A launch may not take a GPU that another gang can open, nor open one that a stranger has whole.
    pub(super) fn obstacle_among_neighbours(&self, launch: &Launch) -> Option<String> {
        if launch.allocation.gpus.is_empty() {
            return None;
        }
        let own = launch.neighbours.as_ref();
        let is_neighbour =
            |live: &Live| live.neighbours.as_ref().zip(own).is_some_and(|(a, b)| a.id == b.id);
        let strangers = self.live.values().filter(|live| !is_neighbour(live));
        let exposed = exposed_gpus(strangers.clone());
        if let Some(uuid) = launch.allocation.gpus.iter().find(|&uuid| exposed.contains_key(uuid)) {
            return Some(format!("a gang can still open GPU {uuid}"));
        }
        let opened = &own?.gpus;
        let mut whole = strangers.filter(|live| live.allocation.resources.gpus.is_whole());
        let taken =
            whole.find_map(|live| live.allocation.gpus.iter().find(|it| opened.contains(it)));
        taken.map(|uuid| format!("another task has its gang's GPU {uuid}"))
    }
}
