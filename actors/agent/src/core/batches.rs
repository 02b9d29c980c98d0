//! Cuts lists into parts that each fit a message, in either encoding.

use bus_schema::Seconds;
use bus_schema::internal::{Allocation, LaunchId, REGISTERED_AT_ONCE, Status};
use bus_schema::limits::MAX_MESSAGE_BYTES;

/// Leaves room for what a message holds beside the list, such as the description of the machine.
const BATCH_BYTES: usize = MAX_MESSAGE_BYTES * 3 / 4;
/// Field names, numbers and validated names.
const FIXED_BYTES: usize = 1024;
const IDS_AT_ONCE: usize = 4096;

pub(super) fn of_ids(ids: Vec<LaunchId>) -> Vec<Vec<LaunchId>> {
    cut(ids, IDS_AT_ONCE, |_| 0)
}

pub(super) fn of_allocations(
    allocations: Vec<(Allocation, Seconds)>,
) -> Vec<Vec<(Allocation, Seconds)>> {
    cut(allocations, REGISTERED_AT_ONCE, |(allocation, _)| allocation_bytes(allocation))
}

pub(super) fn of_statuses(statuses: Vec<Status>) -> Vec<Vec<Status>> {
    cut(statuses, usize::MAX, |status| {
        allocation_bytes(&status.allocation)
            + text_bytes(&status.result.message)
            + text_bytes(&status.result.stderr_tail)
    })
}

fn allocation_bytes(allocation: &Allocation) -> usize {
    let labels = allocation.labels.iter().flat_map(|(key, value)| [key.as_str(), value]);
    let texts = [allocation.task.as_str(), allocation.role.as_str()]
        .into_iter()
        .chain(allocation.want.iter().map(|want| want.as_str()))
        .chain(allocation.gpus.iter().map(String::as_str))
        .chain(labels);
    FIXED_BYTES
        + texts.map(text_bytes).sum::<usize>()
        + allocation.ports.len() * "65535,".len()
        + allocation.resources.custom.len() * 96
}

/// At least its length as a JSON string, with the punctuation around it.
fn text_bytes(text: &str) -> usize {
    let escaped = text.bytes().filter(|&byte| byte < b' ' || byte == b'"' || byte == b'\\').count();
    text.len() + escaped * "u0000".len() + 4
}

fn cut<T>(items: Vec<T>, max_items: usize, bytes_of: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
    let (mut batches, mut bytes) = (Vec::<Vec<T>>::new(), 0);
    for item in items {
        let size = bytes_of(&item);
        match batches.last_mut() {
            Some(batch) if batch.len() < max_items && bytes + size <= BATCH_BYTES => {
                batch.push(item);
                bytes += size;
            }
            _ => {
                batches.push(vec![item]);
                bytes = size;
            }
        }
    }
    batches
}
