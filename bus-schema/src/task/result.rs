//! How a task ended, or how far it is.

use crate::v1::{Reason, TaskState};

macro_rules! result_fields {
    ($($user:tt)*) => { shared_fields! {
        [$($user)*]
        /// It goes from an agent's status to a proxy's update, and to a job's attempt.
        pub struct TaskResult (result, set_result) {
            state: crate::v1::TaskState,
            ;
            reason: Option<crate::v1::Reason>,
            message: String,
            exit_code: Option<i32>,
            signal: Option<i32>,
            /// The end of its stderr, unless it finished.
            stderr_tail: String,
            /// How much it wrote; known once it has ended.
            stdout_bytes: u64,
            stderr_bytes: u64,
            /// What it used; known at the end of a task that ran.
            peak_mem_mib: Option<u64>,
            cpu_secs: Option<crate::Seconds>,
            /// From its start to its end. GPU time is this times its GPUs.
            run_secs: Option<crate::Seconds>,
            /// It failed while one of its GPUs was out of service.
            #[serde(skip_serializing_if = "std::ops::Not::not")]
            gpu_fault: bool,
            /// How much of its GPU it holds, if it has only one.
            #[serde(skip_serializing_if = "Option::is_none")]
            gpu_share: Option<crate::Milli>,
            /// The part of its GPU time, so far, in which a GPU was idle.
            #[serde(skip_serializing_if = "Option::is_none")]
            gpu_idle_secs: Option<crate::Seconds>,
            /// While it runs: for how long all its GPUs had been idle when its agent said so.
            #[serde(skip_serializing_if = "Option::is_none")]
            idle_secs: Option<crate::Seconds>,
            /// While it runs: it has GPUs, and shows no sign of progress.
            #[serde(skip_serializing_if = "Option::is_none")]
            standstill: Option<crate::v1::Standstill>,
        }
    } };
}

result_fields!(define);

impl TaskResult {
    pub fn because(state: TaskState, reason: Reason, message: String) -> Self {
        Self { reason: Some(reason), message, ..Self::new(state) }
    }
}
