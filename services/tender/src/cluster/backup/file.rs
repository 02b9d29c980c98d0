//! A backup's file: lines of JSON, compressed with gzip, which also shows any damage.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::cluster::setup::FolderCopy;

pub const FORMAT: u32 = 1;
const MAX_LINE_BYTES: u64 = 256 << 20;

/// The first line.
#[derive(Serialize, Deserialize)]
pub struct Head {
    pub format: u32,
    pub began_ms: u64,
    /// None if NATS was set up by hand.
    pub folder: Option<FolderCopy>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Line {
    Record(Record),
    /// This subject of the job log was removed while it was being read, so its records may not be whole.
    Removed(String),
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub stream: String,
    pub sequence: u64,
    pub subject: String,
    /// None for the marker of a key that was deleted from the store.
    pub payload: Option<String>,
}

/// The file appears only once it is whole, and only its owner can read it.
pub struct Writer {
    lines: BufWriter<GzEncoder<NamedTempFile>>,
    path: PathBuf,
}

impl Writer {
    pub fn create(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        let draft = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        Ok(Self { lines: BufWriter::new(GzEncoder::new(draft, Compression::fast())), path })
    }

    pub fn add(&mut self, line: &impl Serialize) -> Result<()> {
        serde_json::to_writer(&mut self.lines, line)?;
        Ok(self.lines.write_all(b"\n")?)
    }

    pub fn finish(self) -> Result<()> {
        let draft = self.lines.into_inner().map_err(|it| it.into_error())?.finish()?;
        draft.as_file().sync_all()?;
        draft.persist(&self.path)?;
        Ok(File::open(self.path.parent().unwrap_or(&self.path))?.sync_all()?)
    }
}

pub fn read(path: &Path) -> Result<(Head, impl Iterator<Item = Result<Line>> + use<>)> {
    #[derive(Deserialize)]
    struct Format {
        format: u32,
    }
    let mut input = BufReader::new(GzDecoder::new(File::open(path)?));
    let mut lines = std::iter::from_fn(move || {
        let mut line = String::new();
        let read = input.by_ref().take(MAX_LINE_BYTES).read_line(&mut line);
        read.map(|count| (count > 0).then_some(line)).transpose()
    });
    let damaged = "it is damaged, cut short, or no file from `tender backup`";
    let Some(first) = lines.next().transpose().context(damaged)? else { bail!(damaged) };
    let Format { format } = serde_json::from_str(&first).context(damaged)?;
    ensure!(format <= FORMAT, "a newer release of Tender wrote it");
    let parse = move |line: std::io::Result<String>| {
        serde_json::from_str(&line.context(damaged)?).context(damaged)
    };
    Ok((serde_json::from_str(&first).context(damaged)?, lines.map(parse)))
}
