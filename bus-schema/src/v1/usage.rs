//! What jobs have used.

use crate::{RoleName, Seconds, UserName};

message! {
    /// Of attempts that have ended, however they ended.
    #[derive(Default, Copy)]
    pub struct Usage {
        ;
        /// The most that any one of them held.
        peak_mem_mib: u64,
        /// Time that CPUs spent working for them.
        cpu_secs: Seconds,
        /// The time that each ran, times the GPUs that it held, busy or not.
        gpu_secs: Seconds,
        /// The time that each ran, added up.
        run_secs: Seconds,
    }
}

message! {
    /// All of one user's jobs in one role, also those that are no longer kept.
    pub struct UsageRow {
        user: UserName,
        role: RoleName,
        ;
        /// How many were submitted.
        jobs: u64,
        usage: Usage,
    }
}
