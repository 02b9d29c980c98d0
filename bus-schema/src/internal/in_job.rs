//! How a process in a job speaks as the job's owner, with no credentials.
//!
//! It writes [`SocketCall`]s to its agent's socket, where the kernel says who it is. The agent passes each
//! on to batch, which alone knows for sure that it has placed this task there. Batch makes the request
//! as the owner, with [`IN_JOB_HEADER`], and returns the answer.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::AgentName;

pub const SOCKET_VARIABLE: &str = "TENDER_JOB_SOCKET";
pub const USER_VARIABLE: &str = "TENDER_JOB_USER";
pub const TASK_VARIABLE: &str = "TENDER_TASK_ID";

/// They pass as a shard's subjects, to which an agent's stored permissions already let it publish.
pub const IN_JOB_REQUESTS: &str = "tender.internal.shard.jobs.agent.*";
/// On those: the task that asks, and the end of its request's subject, such as `job.submit`.
pub const TASK_HEADER: &str = "Tender-Task";
pub const OPERATION_HEADER: &str = "Tender-Operation";
/// A request with this header has none of an administrator's rights.
pub const IN_JOB_HEADER: &str = "Tender-In-Job";

/// Of a call's body, which leaves room for the rest of its line and for the headers.
pub const MAX_SOCKET_BODY_BYTES: usize = crate::limits::MAX_MESSAGE_BYTES - 4096;

pub fn in_job_subject(agent: &AgentName) -> String {
    IN_JOB_REQUESTS.replace('*', agent.as_str())
}

/// Whether it can end a subject, and be a header's value.
pub fn is_operation(text: &str) -> bool {
    text.split('.').count() <= 3 && text.split('.').all(|it| crate::names::check_word(it).is_ok())
}

/// One line of JSON to the socket.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SocketCall {
    pub id: u64,
    /// The caller's, which is the same in all calls on a connection.
    pub task: String,
    pub operation: String,
    pub body: Box<RawValue>,
    /// It is made when the connection closes, unless the same call has been made since.
    #[serde(default)]
    pub at_close: bool,
}

/// One line of JSON from the socket. Answers come in any order.
#[derive(Debug, Serialize, Deserialize)]
pub struct SocketAnswer {
    pub id: u64,
    pub body: Box<RawValue>,
}
