//! Keeping a gang together. A place is the agents that have one value of an attribute, such as a rack.
//!
//! A place may lie on many shards. Each says what it has there, and the proxy chooses.

use serde::{Deserialize, Serialize};

use super::Machine;
use crate::{Constraint, Seconds};

/// A shard tells of no more than its best so many.
pub const MAX_PLACES: usize = 1024;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Grouping {
    Within(String),
    Near(String),
    /// A gang with GPUs that asks for neither.
    ByModel,
}

impl Grouping {
    /// The name of a machine's place. It is empty if it has none, as one with several models of GPU has not.
    pub fn place_of<'a>(&self, machine: &'a Machine) -> &'a str {
        let attribute = match self {
            Self::Within(attribute) | Self::Near(attribute) => attribute,
            Self::ByModel => Constraint::GPU_MODEL,
        };
        match (attribute, machine.gpus.split_first()) {
            (Constraint::HOSTNAME, _) => &machine.hostname,
            (Constraint::GPU_MODEL, Some((first, others))) => {
                if others.iter().all(|gpu| gpu.model == first.model) { &first.model } else { "" }
            }
            _ => machine.attributes.get(attribute).map_or("", String::as_str),
        }
    }
}

/// What one shard has of a place, for one gang.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub name: String,
    /// The free slots of each agent, from the most, as far as the gang could use them.
    pub free: Vec<u32>,
    /// Of all its agents.
    pub all_free: u32,
    /// Only for a gang that must wait for one place.
    pub prospect: PlaceProspect,
}

/// Of the slots there that would be free first, up to the size of the gang.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlaceProspect {
    pub slots: u32,
    /// Those that are free, or that can be taken back.
    pub at_once: u32,
    /// The sum of the times until they are expected to be free.
    pub waits: Seconds,
}
