//! Ways into a running job that go through NATS: its terminal, its ports and SSH.

pub mod attach;
pub mod forward;
pub mod ssh;
