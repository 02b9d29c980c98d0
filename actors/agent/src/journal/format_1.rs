//! Reads the records of format 1. The journal is written anew in today's format once it is opened.

use serde_json::{Value, json};

use crate::core::Record;

/// Format 1 called an allocation `holding`, had a status's result flat beside it, and its usage in `used`.
pub(super) fn read_record(line: &[u8]) -> serde_json::Result<Record> {
    let mut record: Value = serde_json::from_slice(line)?;
    if let Some(Value::Object(intent)) = record.get_mut("intent") {
        let allocation = intent.remove("holding");
        intent.insert("allocation".into(), json!(allocation));
    }
    if let Some(Value::Object(status)) = record.pointer_mut("/ended/status") {
        let mut result = std::mem::take(status);
        let used = result.remove("used").unwrap_or_default();
        for (old, new) in
            [("peak_mem_mib", "peak_mem_mib"), ("cpu", "cpu_secs"), ("run", "run_secs")]
        {
            result.insert(new.into(), used[old].clone());
        }
        status.insert("allocation".into(), json!(result.remove("holding")));
        status.insert("result".into(), result.into());
    }
    serde_json::from_value(record)
}
