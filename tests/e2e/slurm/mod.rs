//! Slurm's commands, and the steps beneath them. `tests/run-slurm` also runs the tests that are ignored.

mod clients;
mod differential;
mod identity;
mod steps;

use std::fs;

use crate::support::{Lab, wait_for};

/// What a job has written to a file in its user's home, once that ends with a whole line.
#[track_caller]
fn await_line(lab: &Lab, user: &str, file: &str) -> String {
    let read = || fs::read_to_string(lab.home(user).join(file)).ok();
    wait_for(file, || read().filter(|text| text.ends_with('\n')))
}
