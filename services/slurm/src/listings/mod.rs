//! The commands that print tables.

pub mod accounts;
pub mod format;
pub mod records;
pub mod sacct;
pub mod sinfo;
pub mod squeue;
