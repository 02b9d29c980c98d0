//! Bounds on what callers may send.

pub const MAX_NAME_BYTES: usize = 64;
pub const MAX_ROLE_DEPTH: usize = 8;
/// Of a task id or a want id.
pub const MAX_ID_BYTES: usize = 256;
pub const MAX_CONSTRAINT_BYTES: usize = 4096;
/// In a want.
pub const MAX_CONSTRAINTS: usize = 32;
/// By a want.
pub const MAX_AVOIDED_AGENTS: usize = 500;
/// In units, MiB or seconds; small enough for JSON to hold every thousandth exactly.
pub const MAX_QUANTITY: u64 = 1_000_000_000_000;
/// NATS' default payload limit.
pub const MAX_MESSAGE_BYTES: usize = 1024 * 1024;
/// Half a message, which leaves room for what Tender adds when it passes a call on.
pub const MAX_CALL_BYTES: usize = MAX_MESSAGE_BYTES / 2;
pub const MAX_TASKS_PER_ACCEPT: usize = 1024;
/// Of one accept's launches on the way to their shard, which leaves room for what that adds.
pub const MAX_LAUNCHES_BYTES: usize = MAX_MESSAGE_BYTES / 8 * 7;
/// Of one accept's tasks in memory, where each copy is whole.
pub const MAX_COPIED_BYTES: usize = 256 << 20;
/// What each text in a task, such as a variable's name or value, counts towards that beside its bytes.
pub const BYTES_PER_TEXT: usize = 48;
pub const MAX_WANTS: usize = 1000;
/// A gang is accepted in one call.
pub const MAX_GANG: u32 = MAX_TASKS_PER_ACCEPT as u32;
pub const MAX_ROLES_PER_FRAMEWORK: usize = 256;
/// Live tasks, and those whose final update is not yet acknowledged.
pub const MAX_TASKS_PER_FRAMEWORK: usize = 1_000_000;
pub const MAX_FRAMEWORKS_PER_USER: usize = 2000;
/// Roles that have a weight, a guarantee or a limit.
pub const MAX_ROLE_SETTINGS: usize = 4000;
pub const MAX_GPUS_PER_AGENT: usize = 64;
/// Of a job as JSON, with its command and environment.
pub const MAX_JOB_BYTES: usize = MAX_CALL_BYTES / 2;
pub const MAX_ARRAY_TASKS: u64 = 1_000_000;
/// Parts between commas in a list of indexes.
pub const MAX_ARRAY_RANGES: usize = 10_000;
pub const MAX_RETRIES: u32 = 1000;
pub const MAX_DRAIN_REASON_BYTES: usize = 256;
/// Of one framework, or of one user's other requests. A message counts once more for each
/// [`BYTES_PER_CALL`] in it.
pub const MAX_CALLS_PER_SECOND: u64 = 20_000;
pub const BYTES_PER_CALL: usize = 4096;
/// Of one framework, waiting for their turn: so many, with so many bytes in all.
pub const MAX_QUEUED_CALLS: usize = 2 * MAX_CALLS_PER_SECOND as usize;
pub const MAX_QUEUED_CALL_BYTES: usize = 32 << 20;
/// Of one user's requests of one kind, waiting for their turn.
pub const MAX_QUEUED_REQUESTS: usize = 8192;
