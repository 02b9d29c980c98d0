//! Fills an empty JetStream from a backup.
//!
//! The store comes last, and until it is whole its place is marked. So a restore that was cut short can be
//! repeated, and no server takes it for a cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use async_nats::jetstream::Context as JetStream;
use async_nats::jetstream::message::PublishMessage;
use bus_schema::v1::JobId;
use futures_util::future::try_join_all;
use serde_json::value::{RawValue, to_raw_value};
use tender_batch::{ARCHIVE_STREAM, JOB_STREAM};
use tender_cli::moments::now_ms;
use tender_cli::terminal::print;
use tender_runtime::{Replicas, Store, streams};

use super::Options;
use super::file::{self, Line, Record};
use crate::cluster::server::storage::{self, RESTORING};
use crate::cluster::setup::Setup;
use crate::cluster::{connect, say};

const WRITTEN_AT_ONCE: usize = 256;

pub async fn run(Options { file, dir }: Options) -> Result<()> {
    let unreadable = || format!("nothing was restored: cannot read {}", file.display());
    let (head, lines) = file::read(&file).with_context(unreadable)?;
    let mut removed = BTreeSet::new();
    for line in lines {
        if let Line::Removed(subject) = line.with_context(unreadable)? {
            removed.insert(subject);
        }
    }
    if let Some(folder) = head.folder.filter(|_| Setup::exists(&dir).is_ok_and(|it| !it)) {
        Setup::from_copy(&dir, folder)?;
        say(format_args!("wrote {}; start NATS from it, and no Tender server", dir.display()));
    }
    let bus = connect::server_bus(&super::connection(&dir)?).await;
    let bus = bus.context("start NATS, and run this again")?;
    let jetstream = &bus.jetstream();
    storage::patiently(&bus, async || begin(jetstream).await).await?;

    let fill = async |stream, renumber: &dyn Fn(&Record) -> Option<Result<String>>| {
        let filled = fill(jetstream, &file, stream, &removed, renumber).await;
        filled.with_context(|| format!("cannot restore {stream}: mend that, and run this again"))
    };
    // Some records name the places of others, which change.
    let (log, accounts) =
        (places(&file, JOB_STREAM, &removed)?, places(&file, tender_accounting::STREAM, &removed)?);
    fill(JOB_STREAM, &|it| Some(renumber(it.payload.as_ref()?, &["replaces"], &log))).await?;
    let held = tender_batch::mark_restored(jetstream, head.began_ms, now_ms()).await?;
    fill(ARCHIVE_STREAM, &|_| None).await?;
    fill(tender_accounting::STREAM, &|_| None).await?;
    fill(Store::STREAM, &|it| {
        let checkpoint = it.payload.as_ref().filter(|_| it.subject == accounts_subject())?;
        let half = renumber(checkpoint, &["record", "sequence"], &accounts);
        Some(half.and_then(|it| renumber(&it, &["record", "recalled_after"], &accounts)))
    })
    .await?;
    jetstream.delete_stream(RESTORING).await?;

    say("the cluster is restored: start its servers");
    if !held.is_empty() {
        say(
            "these jobs may have run since the backup, so they are on hold until `tender release`:",
        );
        print(Vec::from_iter(held.iter().map(JobId::to_string)).join("\n")).await?;
    }
    Ok(())
}

fn accounts_subject() -> String {
    format!("$KV.tender.{}", tender_accounting::CHECKPOINT_KEY)
}

/// Makes the streams, empty.
async fn begin(jetstream: &JetStream) -> Result<()> {
    let is_repeat = streams::find(jetstream, RESTORING).await?.is_some();
    let mut present = Vec::new();
    for name in storage::STREAMS {
        present.extend(streams::find(jetstream, name).await?.map(|_| name));
    }
    ensure!(
        is_repeat || present.is_empty(),
        "nothing was restored: this NATS holds a cluster's data, which may be newer than the backup. If \
         only the head node was lost, keep that: `tender init --start` is all that is left to do. To \
         replace it, stop every Tender server and NATS, move NATS' data folder away, and start only NATS"
    );
    let subjects = vec![format!("tender.internal.{RESTORING}")];
    let mark = async_nats::jetstream::stream::Config {
        name: RESTORING.into(),
        subjects,
        ..Default::default()
    };
    streams::open(jetstream, mark, Replicas::Auto).await?;
    for name in present {
        jetstream.delete_stream(name).await?;
    }
    storage::make_streams(jetstream, Replicas::Auto, JobId(1)).await?;
    Ok(())
}

fn records<'a>(
    file: &Path,
    stream: &'a str,
    removed: &'a BTreeSet<String>,
) -> Result<impl Iterator<Item = Result<Record>> + use<'a>> {
    Ok(file::read(file)?.1.filter_map(move |line| match line {
        Ok(Line::Record(it)) if it.stream == stream && !removed.contains(&it.subject) => {
            Some(Ok(it))
        }
        Ok(_) => None,
        Err(error) => Some(Err(error)),
    }))
}

/// The sequences that a stream's records had, in their order.
fn places(file: &Path, stream: &str, removed: &BTreeSet<String>) -> Result<Vec<u64>> {
    records(file, stream, removed)?.map(|record| Ok(record?.sequence)).collect()
}

/// Turns the sequence at this path into the new one of the last record that came no later.
fn renumber(json: &str, path: &[&str], places: &[u64]) -> Result<String> {
    let Some((name, rest)) = path.split_first() else {
        let old: u64 = json.parse()?;
        return Ok(places.partition_point(|&it| it <= old).to_string());
    };
    let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_str(json)?;
    let Some(field) = fields.get_mut(*name) else { return Ok(json.into()) };
    *field = RawValue::from_string(renumber(field.get(), rest, places)?)?;
    Ok(to_raw_value(&fields)?.get().into())
}

async fn fill(
    jetstream: &JetStream,
    file: &Path,
    stream: &str,
    removed: &BTreeSet<String>,
    rewrite: &dyn Fn(&Record) -> Option<Result<String>>,
) -> Result<()> {
    let mut acks = Vec::new();
    for (before, record) in (0..).zip(records(file, stream, removed)?) {
        let record = record?;
        let message = match rewrite(&record).transpose()?.or(record.payload) {
            Some(payload) => PublishMessage::build().payload(payload.into()),
            None => PublishMessage::build().header("KV-Operation", "DEL"),
        };
        let message = message.expected_stream(stream).expected_last_sequence(before);
        acks.push(jetstream.send_publish(record.subject, message).await?.into_future());
        if acks.len() == WRITTEN_AT_ONCE {
            try_join_all(acks.drain(..)).await?;
        }
    }
    Ok(try_join_all(acks).await.map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_keeps_its_order_among_the_records_and_nothing_else_changes() {
        let json = |place| format!(r#"{{"a":{{"at":{place},"big":1e400}},"z":"é"}}"#);
        for (old, new) in [(0, 0), (4, 0), (5, 1), (8, 1), (9, 2), (70, 2)] {
            assert_eq!(renumber(&json(old), &["a", "at"], &[5, 9]).unwrap(), json(new));
        }
        assert_eq!(renumber(&json(7), &["absent"], &[5]).unwrap(), json(7));
    }
}
