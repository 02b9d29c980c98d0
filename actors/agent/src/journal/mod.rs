//! The agent's journal: a header line, then one [`Record`] a line, all JSON.

#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bus_schema::internal::Time;
use serde::{Deserialize, Serialize};
use tender_runtime::Clock;
use tracing::warn;

use crate::AgentError;
use crate::core::{Record, Saved};

const FORMAT: u32 = 1;
const FILE: &str = "journal";
/// Far more than a record can have, since its launch came in one message.
const MAX_LINE_BYTES: u64 = 16 << 20;
/// The file is rewritten when it holds this many records more than twice those that matter.
const SLACK_RECORDS: usize = 4096;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    format: u32,
    pub(crate) identity: u64,
    /// When the life that wrote it began.
    pub(crate) incarnation: Time,
    boot_id: String,
}

pub(crate) struct Journal {
    dir: PathBuf,
    header: Header,
    saved: Saved,
    /// `None` after a failed write, whose remains only a rewrite can put right.
    file: Option<File>,
    records_in_file: usize,
    unwritten: Vec<u8>,
    needs_sync: bool,
    _lock: File,
}

pub(crate) struct Opened {
    pub(crate) journal: Journal,
    /// It never reads earlier than the header's incarnation, which is later than any before.
    pub(crate) clock: Clock,
    pub(crate) rebooted: bool,
}

impl Journal {
    /// Locks the folder, reads what earlier lives left, and begins a new one.
    pub(crate) fn open(dir: &Path, boot_id: &str) -> Result<Opened, AgentError> {
        // Tasks' users pass through here to their sandboxes.
        let made = DirBuilder::new().recursive(true).mode(0o711).create(dir);
        made.map_err(AgentError::file("create", dir))?;
        let lock = lock(dir)?;
        let (earlier, saved) = read(&dir.join(FILE))?.unzip();
        let clock = Clock::start_after(earlier.as_ref().map_or(Time(0), |it| it.incarnation));
        let header = Header {
            format: FORMAT,
            identity: earlier.as_ref().map_or_else(|| fastrand::u64(..), |it| it.identity),
            incarnation: clock.now(),
            boot_id: boot_id.to_owned(),
        };
        let mut journal = Self {
            dir: dir.to_owned(),
            header,
            saved: saved.unwrap_or_default(),
            file: None,
            records_in_file: 0,
            unwritten: Vec::new(),
            needs_sync: false,
            _lock: lock,
        };
        journal.commit()?;
        Ok(Opened { journal, clock, rebooted: earlier.is_some_and(|it| it.boot_id != boot_id) })
    }

    pub(crate) fn header(&self) -> &Header {
        &self.header
    }

    /// As of the last record added, written or not.
    pub(crate) fn saved(&self) -> &Saved {
        &self.saved
    }

    pub(crate) fn add(&mut self, record: Record) {
        // After a power cut, only a lost intent would make us say something false: that nothing ran.
        self.needs_sync |= matches!(record, Record::Intent { .. });
        if let Err(error) = write_line(&mut self.unwritten, &record) {
            warn!(%error, "cannot encode a record of the journal");
            self.file = None;
        }
        self.records_in_file += 1;
        self.saved.apply(record);
    }

    /// Writes what was added. What a failed commit could not write, the next one does.
    pub(crate) fn commit(&mut self) -> Result<(), AgentError> {
        let (lines, sync) = (std::mem::take(&mut self.unwritten), self.needs_sync);
        self.needs_sync = false;
        let is_lean = self.records_in_file <= 2 * self.saved.record_count() + SLACK_RECORDS;
        let written = match self.file.take().filter(|_| is_lean) {
            Some(file) => append(file, &lines, sync),
            None => self.rewrite(),
        };
        self.file =
            Some(written.map_err(|cause| {
                AgentError::file("write the journal", &self.dir.join(FILE))(cause)
            })?);
        Ok(())
    }

    fn rewrite(&mut self) -> io::Result<File> {
        let draft = self.dir.join("journal.new");
        let mut options = OpenOptions::new();
        let file = options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let mut out = BufWriter::new(&file);
        write_line(&mut out, &self.header)?;
        self.saved.records().try_for_each(|record| write_line(&mut out, record))?;
        out.flush()?;
        drop(out);
        file.sync_data()?;
        fs::rename(draft, self.dir.join(FILE))?;
        File::open(&self.dir)?.sync_all()?;
        self.records_in_file = self.saved.record_count();
        Ok(file)
    }
}

fn append(mut file: File, lines: &[u8], sync: bool) -> io::Result<File> {
    file.write_all(lines)?;
    if sync {
        file.sync_data()?;
    }
    Ok(file)
}

fn write_line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, value)?;
    out.write_all(b"\n")
}

fn lock(dir: &Path) -> Result<File, AgentError> {
    let path = dir.join("agent.lock");
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(&path);
    let file = file.map_err(AgentError::file("open", &path))?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(AgentError::FolderInUse(dir.to_owned())),
        Err(TryLockError::Error(cause)) => Err(AgentError::file("lock", &path)(cause)),
    }
}

fn read(path: &Path) -> Result<Option<(Header, Saved)>, AgentError> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(AgentError::file("open", path))?,
    };
    let parsed = parse(BufReader::new(file));
    parsed.map(Some).map_err(|problem| AgentError::Journal { path: path.to_owned(), problem })
}

fn parse(mut input: impl BufRead) -> Result<(Header, Saved), String> {
    #[derive(Deserialize)]
    struct Format {
        format: u32,
    }
    let mut next_line = || {
        let mut line = Vec::new();
        let read = input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        read.map(|_| line).map_err(|error| error.to_string())
    };
    let damaged = |number: usize, error: serde_json::Error| {
        format!(
            "line {number} is damaged ({:.200}); repair or remove that line, or once no task is \
             running remove the file",
            error.to_string()
        )
    };
    let line = next_line()?;
    let Format { format } = serde_json::from_slice(&line).map_err(|error| damaged(1, error))?;
    if format > FORMAT {
        return Err(format!(
            "it has format {format}, and this release reads formats up to {FORMAT}; run the newer \
             release of Tender that wrote it"
        ));
    }
    let header = serde_json::from_slice(&line).map_err(|error| damaged(1, error))?;
    let (mut saved, mut line, mut number) = (Saved::default(), next_line()?, 2);
    while !line.is_empty() {
        let following = next_line()?;
        match serde_json::from_slice(&line) {
            Ok(record) => saved.apply(record),
            // Nothing was done on the strength of a record that was never wholly written.
            Err(_) if following.is_empty() => warn!("ignored the journal's torn last record"),
            Err(error) => return Err(damaged(number, error)),
        }
        (line, number) = (following, number + 1);
    }
    Ok((header, saved))
}
