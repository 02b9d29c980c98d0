//! Ways in which work could be lost, or a result be wrong.

mod scripts;
mod shares;
mod silence;
mod streams;

use serde_json::{Value, json};

use crate::support::Cluster;

/// Writes a job's past into the log, where the next server finds it.
fn write_history(cluster: &Cluster, jobs: impl Iterator<Item = (u64, Vec<Value>)>) {
    let past = cluster.framework("past");
    for (job, changes) in jobs {
        let entries: Vec<_> =
            changes.iter().map(|it| json!({"at_ms": job, "change": it})).collect();
        let record = json!({"format": 1, "epoch": 1, "entries": entries}).to_string();
        past.request(&format!("tender.internal.jobs.{job}"), &[], record.as_bytes());
    }
}
