//! The agent's journal: a header line, then one [`Record`] a line, all JSON.

mod format_1;
#[cfg(test)]
mod tests;

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bus_schema::internal::{LaunchId, Time};
use serde::{Deserialize, Serialize};
use tender_runtime::Clock;
use tracing::warn;

use crate::AgentError;
use crate::core::{Record, Saved};

const FORMAT: u32 = 2;
const FILE: &str = "journal";
const DRAFT: &str = "journal.new";
/// Far more than a record can have, since its launch came in one message.
const MAX_LINE_BYTES: u64 = 16 << 20;
/// The agent's clock goes on from the last start, and near the end of time it would stand still.
const LATEST_START: Time = Time(u64::MAX / 4 * 3);
/// The file is rewritten when it holds this many records more than twice those that matter.
const SLACK_RECORDS: usize = 4096;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    format: u32,
    pub(crate) identity: u64,
    /// When the life that wrote it began.
    pub(crate) incarnation: Time,
    /// Of the boot in which the oldest live launch began.
    boot_id: String,
}

pub(crate) struct Journal {
    dir: PathBuf,
    header: Header,
    saved: Saved,
    /// `None` after a failed write, whose remains only a rewrite can put right.
    file: Option<File>,
    records_in_file: usize,
    /// After a rewrite found no room, the next is put off until the file has so many records.
    rewrite_after: usize,
    boot_id: String,
    /// Launches that a restart of the machine has ended, until their ends are recorded.
    before_reboot: Vec<LaunchId>,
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
        let (earlier, saved) = read(&dir.join(FILE), boot_id)?.unzip();
        let saved = saved.unwrap_or_default();
        let clock = Clock::start_after(earlier.as_ref().map_or(Time(0), |it| it.incarnation));
        let header = Header {
            format: FORMAT,
            identity: earlier.as_ref().map_or_else(|| fastrand::u64(..), |it| it.identity),
            incarnation: clock.now(),
            // So that a life which ends before it has told of the restart does not hide it.
            boot_id: earlier.as_ref().map_or(boot_id, |it| &it.boot_id).to_owned(),
        };
        let rebooted = header.boot_id != boot_id;
        let before_reboot = saved.records().filter_map(|record| match record {
            Record::Intent { allocation, .. } if rebooted => Some(allocation.launch),
            _ => None,
        });
        let mut journal = Self {
            dir: dir.to_owned(),
            header,
            before_reboot: before_reboot.collect(),
            saved,
            file: None,
            records_in_file: 0,
            rewrite_after: 0,
            boot_id: boot_id.to_owned(),
            unwritten: Vec::new(),
            needs_sync: false,
            _lock: lock,
        };
        match journal.commit() {
            // Its tasks still need an agent, and the worker goes on trying.
            Err(error) if earlier.is_some() => warn!("{error}"),
            other => other?,
        }
        Ok(Opened { journal, clock, rebooted })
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
        self.before_reboot.retain(|&launch| self.saved.is_live(launch));
        if self.before_reboot.is_empty() && self.header.boot_id != self.boot_id {
            self.header.boot_id = self.boot_id.clone();
            self.file = None;
        }
        let written = match self.file.take() {
            Some(file) => append(file, &lines, sync).and_then(|file| self.compact(file)),
            None => self.rewrite(),
        };
        self.file =
            Some(written.map_err(|cause| {
                AgentError::file("write the journal", &self.dir.join(FILE))(cause)
            })?);
        Ok(())
    }

    /// A disk with no room for a second copy may have room for many more records.
    fn compact(&mut self, file: File) -> io::Result<File> {
        let most = 2 * self.saved.record_count() + SLACK_RECORDS;
        if self.records_in_file <= most.max(self.rewrite_after) {
            return Ok(file);
        }
        match self.draft() {
            Ok(draft) => self.install(draft),
            Err(error) => {
                warn!(%error, "cannot shorten the journal for now");
                self.rewrite_after = self.records_in_file + SLACK_RECORDS;
                Ok(file)
            }
        }
    }

    fn rewrite(&mut self) -> io::Result<File> {
        let draft = self.draft()?;
        self.install(draft)
    }

    fn draft(&self) -> io::Result<File> {
        let path = self.dir.join(DRAFT);
        let mut options = OpenOptions::new();
        let file = options.write(true).create(true).truncate(true).mode(0o600).open(&path)?;
        let fill = || {
            let mut out = BufWriter::new(&file);
            write_line(&mut out, &self.header)?;
            self.saved.records().try_for_each(|record| write_line(&mut out, record))?;
            out.flush()?;
            file.sync_data()
        };
        match fill() {
            Ok(()) => Ok(file),
            // Half a draft would keep the last of the disk from tasks.
            Err(error) => fs::remove_file(path).and(Err(error)),
        }
    }

    fn install(&mut self, draft: File) -> io::Result<File> {
        fs::rename(self.dir.join(DRAFT), self.dir.join(FILE))?;
        File::open(&self.dir)?.sync_all()?;
        self.records_in_file = self.saved.record_count();
        self.rewrite_after = 0;
        Ok(draft)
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

fn read(path: &Path, boot_id: &str) -> Result<Option<(Header, Saved)>, AgentError> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(AgentError::file("open", path))?,
    };
    let parsed = parse(BufReader::new(file), boot_id);
    parsed.map(Some).map_err(|problem| AgentError::Journal { path: path.to_owned(), problem })
}

pub(crate) fn parse(mut input: impl BufRead, boot_id: &str) -> Result<(Header, Saved), String> {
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
    let header: Header = serde_json::from_slice(&line).map_err(|error| damaged(1, error))?;
    if header.incarnation > LATEST_START {
        return Err(damaged(1, serde::de::Error::custom("its incarnation is not a time")));
    }
    let (mut saved, mut line, mut number) = (Saved::default(), next_line()?, 2);
    let mut hole = None;
    while !line.is_empty() {
        let following = next_line()?;
        let record = match format {
            1 => format_1::read_record(&line),
            _ => serde_json::from_slice(&line),
        };
        match (record, &mut hole) {
            // An intent is synced with all before it, so no power cut made that hole.
            (Ok(Record::Intent { .. }), Some(problem)) => return Err(std::mem::take(problem)),
            (Ok(record), _) => saved.apply(record),
            // Nothing was done on the strength of a record that was never wholly written.
            (Err(_), _) if following.is_empty() => warn!("ignored the journal's torn last record"),
            // Some filesystems put zeros in place of what a power cut kept from the disk.
            (Err(error), _) if header.boot_id != boot_id && line.contains(&0) => {
                warn!("ignored line {number} of the journal, which a power cut has damaged");
                hole.get_or_insert_with(|| damaged(number, error));
            }
            (Err(error), _) => return Err(damaged(number, error)),
        }
        line = following;
        number += 1;
    }
    Ok((header, saved))
}
