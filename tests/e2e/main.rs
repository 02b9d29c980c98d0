//! Tests of the real `tender` binary, with a real nats-server and real tasks.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "this is all test code")]

mod support;
