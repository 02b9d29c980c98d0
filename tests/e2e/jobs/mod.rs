//! Jobs, through the command line.

mod arrays;
mod changes;
mod clients;
pub mod documented;
mod environment;
mod files;
mod large_gangs;
mod listings;
mod options;
mod order;
mod placement;
mod recovery;
mod running;
mod sharing;

use serde_json::Value;

use crate::support::{Cluster, Output, wait_for, wait_until};

/// `tender VERB OPTIONS -- sh -c SCRIPT`.
pub fn shell<'a>(verb: &'a str, options: &'a str, script: &'a str) -> Vec<&'a str> {
    [verb].into_iter().chain(options.split_whitespace()).chain(["--", "sh", "-c", script]).collect()
}

#[track_caller]
pub fn run(cluster: &Cluster, options: &str, script: &str) -> Output {
    cluster.run(&shell("run", options, script))
}

#[track_caller]
pub fn submit(cluster: &Cluster, options: &str, script: &str) -> String {
    let id = cluster.run(&shell("submit", options, script)).success();
    id.strip_suffix('\n').unwrap().to_owned()
}

#[track_caller]
pub fn row(cluster: &Cluster, id: &str) -> Value {
    cluster.list(&["jobs"]).into_iter().find(|job| job["id"] == id).unwrap()
}

#[track_caller]
pub fn await_state(cluster: &Cluster, id: &str, state: &str) {
    wait_until(&format!("job {id} to be {state}"), || row(cluster, id)["state"] == state);
}

/// What `tender why` says, once it says `part`.
#[track_caller]
pub fn await_why(cluster: &Cluster, id: &str, part: &str) -> String {
    wait_for(&format!("`tender why {id}` to say {part:?}"), || {
        Some(cluster.run(&["why", id]).success()).filter(|text| text.contains(part))
    })
}

fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// A script that runs until the test makes the file `go`.
pub const UNTIL_GO: &str = "until [ -e go ]; do sleep 0.05; done";

pub fn go(cluster: &Cluster) {
    std::fs::write(cluster.path("go"), "").unwrap();
}
