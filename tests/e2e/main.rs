//! Tests of the real `tender` binary, with a real nats-server and real tasks.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "this is all test code")]

mod agents;
mod allocation;
mod dev;
mod gpus;
mod interactive;
mod jobs;
mod local;
mod operator;
mod protocol;
mod pure_v2;
mod support;
mod task_failures;
mod task_process;
