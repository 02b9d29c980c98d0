//! The job log's records and callers' cursors and patterns, damaged.

use bus_schema::internal::Time;
use bus_schema::limits::MAX_ARRAY_TASKS;
use bus_schema::v1::{JobId, JobSpec};
use bus_schema::{Milli, Resources};
use tender_damage::Damage;

use crate::core::{Core, Cursor, Entry, Input, StoredTotal, output};
use crate::log::record;

const JOB: &str = r#"{"format": 1, "epoch": 3, "entries": [
    {"at_ms": 5, "change": {"submitted": {"user": "ann", "token": "t", "want": "job-1", "spec": {
        "command": ["true"], "resources": {"cpus": 1, "mem_mib": 64}, "array": "1-5%2", "retries": 1}}}},
    {"at_ms": 6, "change": {"launched": {"indexes": "1-2"}}},
    {"at_ms": 7, "change": {"attempt": {"index": 1, "number": 1, "state": "failed",
        "verdict": "retry", "reason": "exit_code", "exit_code": 3}}},
    {"at_ms": 8, "change": {"attempt": {"index": 2, "number": 1, "state": "finished", "verdict": "finished"}}},
    {"at_ms": 9, "change": {"indexes_cancelled": {"indexes": "4"}}}]}"#;

#[test]
fn a_damaged_record_is_refused_or_can_be_replayed() {
    // A few bytes can launch every index of the largest array.
    Damage::allowing(256 * MAX_ARRAY_TASKS).bytes(&[JOB], |bytes| {
        let Ok(entries) = record::decode::<Entry>(1, bytes) else { return false };
        let mut core = Core::<()>::default();
        entries.iter().for_each(|entry| core.replay(1, JobId(1), entry));
        drop(core.handle(Time(10), Input::Tick));
        true
    });
    Damage::default().bytes(&[JOB.replace("1-5%2", "3").replace("1-2", "3")], |bytes| {
        record::decode::<Entry>(1, bytes).is_ok()
    });
    let totals = r#"{"format": 1, "epoch": 3, "entries": [{"user": "ann", "role": "lab/a", "jobs": 4,
        "usage": {"cpu_secs": 1.5, "gpu_secs": 0, "peak_mem_mib": 64}}]}"#;
    Damage::default().bytes(&[totals], |bytes| {
        let mut core = Core::<()>::default();
        let replay =
            |rows: Vec<StoredTotal>| rows.into_iter().for_each(|row| core.replay_usage(1, row));
        record::decode(1, bytes).map(replay).is_ok()
    });
}

#[test]
fn cursors_and_output_patterns() {
    Damage::default().text(&["12-345"], |text| text.parse::<Cursor>().is_ok());
    Damage::default().text(&["/logs/%j-%a-100%%.txt"], |pattern| {
        let mut spec = JobSpec::new(vec!["true".into()], Resources::new(Milli::ONE, 64));
        spec.output = Some(pattern.into());
        let is_taken = output::mistake_in(&spec).is_none();
        assert!(!is_taken || output::path(&spec, JobId(u64::MAX), u32::MAX).is_some());
        is_taken
    });
}
