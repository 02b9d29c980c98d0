//! Takes in the allocator's inputs, with one file for each family of messages.

pub mod agent;
pub mod budget;
pub mod demand;
pub mod framework;
pub mod outcome;
pub mod peer;
pub mod query;
pub mod roster;
pub mod silence;
pub mod tick;
