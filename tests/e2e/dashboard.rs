//! The dashboard, in headless Chromium and over plain HTTP.

mod access;
mod browser;
mod http;
mod pages;

use crate::support::Cluster;

/// Submits a job, and returns its id.
#[track_caller]
fn submit(cluster: &Cluster, line: &str) -> String {
    let words: Vec<_> = std::iter::once("submit").chain(line.split(' ')).collect();
    cluster.run(&words).success().trim().to_owned()
}
