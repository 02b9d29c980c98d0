//! Tests of the real `tender` binary, with a real nats-server and real tasks.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "this is all test code")]

mod agents;
mod allocation;
mod backup;
mod compose;
mod configuration;
mod crashes;
mod dashboard;
mod dev;
mod failover;
mod floods;
mod gpu_health;
mod gpus;
mod images;
mod interactive;
mod jobs;
mod lab;
mod leaks;
mod libraries;
mod local;
mod losses;
mod maintenance;
mod mesos;
mod metrics;
mod operator;
mod packages;
mod protocol;
mod pure_v2;
mod slurm;
mod support;
mod task_failures;
mod task_process;
mod task_scripts;
mod traces;
mod users;
