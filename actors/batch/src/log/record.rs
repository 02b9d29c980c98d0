//! The stored form of a job's changes, and of totals of usage.

use bus_schema::internal::Epoch;
use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tender_runtime::RuntimeError;

/// Raised only by a change that an older release would misread; a new optional field is not one.
/// Format 2 has `replaces`.
const FORMAT: u32 = 2;
/// A record is closed once it has so much, which leaves room for the largest entry.
const FULL_BYTES: usize = 256 * 1024;

#[derive(Serialize, Deserialize)]
struct Record<E> {
    format: u32,
    /// Of the lease under which it was written.
    epoch: Epoch,
    /// It stands for its job's first record, which had this sequence and held secrets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replaces: Option<u64>,
    entries: E,
}

fn unwritable(cause: serde_json::Error) -> RuntimeError {
    RuntimeError::failed("encode a record of the job log", cause)
}

/// As few records as hold the entries, and at least one.
pub fn encode(epoch: Epoch, entries: &[impl Serialize]) -> Result<Vec<Bytes>, RuntimeError> {
    let (mut records, mut open, mut bytes) = (Vec::new(), Vec::new(), 0);
    for entry in entries {
        if bytes >= FULL_BYTES {
            records.push(std::mem::take(&mut open));
            bytes = 0;
        }
        let json = serde_json::value::to_raw_value(entry).map_err(unwritable)?;
        bytes += json.get().len();
        open.push(json);
    }
    records.push(open);
    let encode =
        |entries| serde_json::to_vec(&Record { format: FORMAT, epoch, replaces: None, entries });
    records
        .into_iter()
        .map(|entries| encode(entries).map(Bytes::from).map_err(unwritable))
        .collect()
}

pub fn encode_replacement(
    epoch: Epoch,
    first: u64,
    entries: &[impl Serialize],
) -> Result<Bytes, RuntimeError> {
    let record = Record { format: FORMAT, epoch, replaces: Some(first), entries };
    serde_json::to_vec(&record).map(Bytes::from).map_err(unwritable)
}

pub fn decode<T: DeserializeOwned>(sequence: u64, bytes: &[u8]) -> Result<Vec<T>, RuntimeError> {
    Ok(decode_with_origin(sequence, bytes)?.1)
}

/// Also gives the sequence of the record that it replaces.
pub fn decode_with_origin<T: DeserializeOwned>(
    sequence: u64,
    bytes: &[u8],
) -> Result<(Option<u64>, Vec<T>), RuntimeError> {
    let key = || format!("{sequence} of the job log");
    let damaged = |cause| RuntimeError::failed(format!("read record {}", key()), cause);
    let record: Record<&RawValue> = serde_json::from_slice(bytes).map_err(damaged)?;
    if record.format > FORMAT {
        return Err(RuntimeError::NewerFormat { key: key(), found: record.format, known: FORMAT });
    }
    Ok((record.replaces, serde_json::from_str(record.entries.get()).map_err(damaged)?))
}

#[cfg(test)]
mod tests {
    use bus_schema::limits::MAX_MESSAGE_BYTES;

    use super::*;
    use crate::core::{Change, Entry};

    fn decode(sequence: u64, bytes: &[u8]) -> Result<Vec<Entry>, RuntimeError> {
        super::decode(sequence, bytes)
    }

    /// Logs in this form exist, so every release must read it.
    const FORMAT_1: &str = r#"{"format": 1, "epoch": 3, "entries": [
        {"at_ms": 5, "change": {"submitted": {"user": "ann", "token": "t", "want": "job-1",
            "spec": {"command": ["true"], "resources": {"cpus": 1, "mem_mib": 64}, "array": "1-3%2"}}}},
        {"at_ms": 6, "change": {"launched": {"indexes": "1-2"}}},
        {"at_ms": 7, "change": {"attempt": {"index": 1, "number": 1, "state": "failed",
            "verdict": "retry", "reason": "exit_code", "exit_code": 3}}},
        {"at_ms": 8, "change": {"cancelled": {}}, "from_a_later_release": 1}]}"#;

    #[test]
    fn the_first_format_is_read_and_a_later_one_is_refused() {
        let entries = decode(1, FORMAT_1.as_bytes()).unwrap();
        assert_eq!(entries[3].change, Change::Cancelled {});
        assert_eq!(decode(1, &encode(Epoch(3), &entries).unwrap()[0]).unwrap(), entries);
        let later = br#"{"format": 3, "epoch": 1, "entries": [{"anything": 1}]}"#;
        assert!(matches!(decode(9, later), Err(RuntimeError::NewerFormat { found: 3, .. })));
    }

    #[test]
    fn many_entries_are_split_and_keep_their_order() {
        let sample = decode(1, FORMAT_1.as_bytes()).unwrap();
        let entries: Vec<Entry> = sample.into_iter().cycle().take(8000).collect();
        let records = encode(Epoch(1), &entries).unwrap();
        assert!(records.len() > 1 && records.iter().all(|it| it.len() < MAX_MESSAGE_BYTES / 2));
        let read: Vec<Entry> = records.iter().flat_map(|it| decode(1, it).unwrap()).collect();
        assert_eq!(read, entries);
    }
}
