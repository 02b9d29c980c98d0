//! Changing a job. Only its owner and administrators may, and a change is stored before it is answered.

use super::JobId;
use crate::{Indexes, Milli, Seconds};

/// Of the reason that is given for a change.
pub const MAX_REASON_BYTES: usize = 256;

message! {
    /// The body of `hold`, `release` and `requeue`.
    pub struct ChangeJob {
        id: JobId,
        ;
        /// For the job's history.
        reason: Option<String>,
        /// Any short text. A request with the token of one of the job's last changes does nothing.
        token: Option<String>,
        /// For `requeue`: only these indexes of an array.
        indexes: Option<Indexes>,
    }
}

message! {
    /// What is left out is kept.
    pub struct UpdateJob {
        id: JobId,
        ;
        name: Option<String>,
        priority: Option<i32>,
        /// For later attempts, and for those that run with a shorter limit. Only an administrator may
        /// exceed the role's maximum.
        time_limit_secs: Option<Seconds>,
        /// This and the next two can change only while none of the job's tasks runs.
        cpus: Option<Milli>,
        mem_mib: Option<u64>,
        gpus: Option<Milli>,
        /// As in [`ChangeJob`].
        token: Option<String>,
    }
}
