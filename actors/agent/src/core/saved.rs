//! What an agent keeps from one life to the next.

use std::collections::BTreeMap;

use bus_schema::internal::{Allocation, KillOrder, LaunchId, Neighbours, Status, Time};
use bus_schema::{Seconds, UserName};
use serde::{Deserialize, Serialize};

use super::retention::MAX_REMOVALS;

/// One line of the journal. Later releases must go on reading these.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// The task may exist from here on.
    Intent {
        allocation: Box<Allocation>,
        at: Time,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        neighbours: Option<Neighbours>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        traceparent: Option<String>,
        /// It was told how much of a shared GPU's memory it has, and so can be held to that.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        knows_its_part: bool,
    },
    Kill {
        launch: LaunchId,
        order: KillOrder,
    },
    /// It only changes the launch's intent.
    Extended {
        launch: LaunchId,
        limit: Seconds,
    },
    Ended {
        status: Box<Status>,
    },
    /// Only its sandbox and output are left.
    Acknowledged {
        launch: LaunchId,
        owner: UserName,
        #[serde(default)]
        owner_since: Time,
        at: Time,
    },
    Collected {
        launch: LaunchId,
        #[serde(default)]
        at: Time,
    },
}

/// The records that still matter.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Saved {
    latest: BTreeMap<LaunchId, Record>,
    kills: BTreeMap<LaunchId, Record>,
    removals: BTreeMap<LaunchId, Record>,
}

impl Saved {
    pub fn apply(&mut self, record: Record) {
        let launch = match &record {
            Record::Intent { allocation, .. } => allocation.launch,
            Record::Ended { status } => status.allocation.launch,
            Record::Acknowledged { launch, .. } => *launch,
            Record::Kill { launch, .. } => {
                if self.is_live(*launch) {
                    self.kills.insert(*launch, record);
                }
                return;
            }
            Record::Extended { launch, limit } => {
                if let Some(Record::Intent { allocation, .. }) = self.latest.get_mut(launch) {
                    allocation.time_limit = Some(*limit);
                }
                return;
            }
            Record::Collected { launch, .. } => {
                self.latest.remove(launch);
                self.kills.remove(launch);
                self.removals.insert(*launch, record);
                if self.removals.len() > MAX_REMOVALS {
                    self.removals.pop_first();
                }
                return;
            }
        };
        self.kills.remove(&launch);
        self.latest.insert(launch, record);
    }

    /// The fewest records that, applied in this order, give the same again.
    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.removals.values().chain(self.latest.values()).chain(self.kills.values())
    }

    pub fn record_count(&self) -> usize {
        self.removals.len() + self.latest.len() + self.kills.len()
    }

    pub fn knows(&self, launch: LaunchId) -> bool {
        self.latest.contains_key(&launch)
    }

    /// When the time limit of a live launch ends.
    pub fn deadline(&self, launch: LaunchId) -> Option<Time> {
        let Record::Intent { allocation, at, .. } = self.latest.get(&launch)? else { return None };
        Some(*at + allocation.time_limit?)
    }

    /// Those of a live launch.
    pub fn gpus(&self, launch: LaunchId) -> &[String] {
        match self.latest.get(&launch) {
            Some(Record::Intent { allocation, .. }) => &allocation.gpus,
            _ => &[],
        }
    }

    /// Whether it has an intent and no end.
    pub fn is_live(&self, launch: LaunchId) -> bool {
        matches!(self.latest.get(&launch), Some(Record::Intent { .. }))
    }
}
