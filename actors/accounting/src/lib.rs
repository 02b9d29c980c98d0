//! Keeps a durable record of every attempt of every framework, and works out from it who has used what
//! and how long tasks run.
//!
//! It runs beside the frameworks' proxies, under their lease, since they learn of each start and end.

mod actor;
mod books;
mod record;
mod run_times;
mod stream;

pub use actor::{Accounts, KEY as CHECKPOINT_KEY, start};
pub use books::Books;
pub use record::{End, Record};
pub use run_times::{Kin, RunTimes};
pub use stream::{STREAM, make as make_stream};
