//! The rules. Each is a function that reads the state and returns a decision, so it can be tested with
//! no allocator. Nothing here knows of the index.

pub mod classic;
pub mod devices;
pub mod explain;
pub mod fair_share;
pub mod fit;
pub mod forecasts;
pub mod gpus;
pub mod headroom;
pub mod holds;
pub mod ledger;
pub mod liveness;
pub mod order;
pub mod overdue;
pub mod packing;
pub mod places;
pub mod preemption;
pub mod quota;
pub mod space;
#[cfg(test)]
mod tests;
pub mod view;
pub mod waiters;
