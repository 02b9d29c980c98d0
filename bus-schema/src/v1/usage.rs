//! What jobs have used.

use crate::{RoleName, Seconds, UserName};

message! {
    /// Of all attempts, however they ended. Those that still run count only for what they have held.
    #[derive(Default, Copy)]
    pub struct Usage {
        ;
        /// The most that any one of them held.
        peak_mem_mib: u64,
        /// Time that CPUs spent working for them.
        cpu_secs: Seconds,
        /// The time that each ran, times the CPUs that it held, busy or not.
        cpu_held_secs: Seconds,
        /// The time that each ran, times the GPUs that it held, busy or not.
        gpu_secs: Seconds,
        /// The part of that in which a GPU was idle.
        gpu_idle_secs: Seconds,
        /// The time that each ran, added up.
        run_secs: Seconds,
    }
}

message! {
    /// With neither `since_ms` nor `until_ms`, it covers all time.
    #[derive(Default)]
    pub struct ListUsage {
        ;
        /// The `next` of the page before.
        after: Option<String>,
        /// It has no effect here.
        all: bool,
        since_ms: Option<u64>,
        until_ms: Option<u64>,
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
