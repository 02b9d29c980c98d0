//! The public protocol, on the subjects under `tender.v1`.

mod attach;
mod call;
mod cluster;
mod event;
mod explanation;
mod job;
mod job_changes;
mod job_history;
mod logs;
mod process;
mod reply;
mod step;
mod usage;
mod user;

pub use attach::*;
pub use call::*;
pub use cluster::*;
pub use event::*;
pub use explanation::*;
pub use job::*;
pub use job_changes::*;
pub use job_history::*;
pub use logs::*;
pub use process::*;
pub use reply::*;
pub use step::*;
pub use usage::*;
pub use user::*;
