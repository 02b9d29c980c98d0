//! Our stdin, read no faster than it is passed on.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, stdin};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bus_schema::v1::MAX_INPUT_BYTES;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::keyboard::is_in_background;

pub const MAX_KEPT_BYTES: usize = 64 << 20;
const FOREGROUND_CHECK: Duration = Duration::from_millis(200);

pub struct Input {
    /// `None` if there is nothing to read.
    source: Option<Arc<File>>,
    /// Where a plain file stood when we started.
    start: Option<u64>,
    reading: Option<JoinHandle<io::Result<Vec<u8>>>>,
    /// Read, and not yet taken by the task.
    pub pending: Vec<u8>,
    /// Nothing follows `pending`.
    pub ended: bool,
    /// What an attempt has taken of a pipe, for the next one. `None` once that is too much.
    taken: Option<Vec<u8>>,
    /// What earlier attempts took, and this one has yet to be given.
    again: VecDeque<u8>,
    is_source_over: bool,
}

impl Input {
    /// In the background of a shell it is empty, since the keyboard is somebody else's.
    pub fn open() -> Result<Self> {
        let file = File::from(stdin().as_fd().try_clone_to_owned().context("cannot use stdin")?);
        let kind = file.metadata().context("cannot use stdin")?;
        let is_null = kind.file_type().is_char_device()
            && fs::metadata("/dev/null").is_ok_and(|null| null.rdev() == kind.rdev());
        let start = kind.is_file().then(|| (&file).stream_position().ok()).flatten();
        let source = (!is_null && !is_in_background()).then(|| Arc::new(file));
        let ended = source.is_none();
        let (pending, again, taken) = (Vec::new(), VecDeque::new(), Some(Vec::new()));
        Ok(Self {
            source,
            start,
            reading: None,
            pending,
            ended,
            taken,
            again,
            is_source_over: false,
        })
    }

    /// Whether a pipe or a file has data ready. It reads nothing.
    pub fn is_waiting(&self) -> io::Result<bool> {
        let Some(source) = &self.source else { return Ok(false) };
        let found = source.metadata()?;
        if let Some(start) = self.start {
            return Ok(start < found.len());
        }
        let mut ready = [PollFd::new(source.as_fd(), PollFlags::POLLIN)];
        poll(&mut ready, PollTimeout::ZERO)?;
        let has_data = ready[0].revents().is_some_and(|it| it.contains(PollFlags::POLLIN));
        Ok(found.file_type().is_fifo() && has_data)
    }

    pub fn is_empty(&self) -> bool {
        self.source.is_none()
    }

    /// Returns once something is pending, or the end is. Dropping the future loses nothing.
    pub async fn fill(&mut self) -> io::Result<()> {
        let Some(source) = self.source.clone().filter(|_| self.pending.is_empty() && !self.ended)
        else {
            return Ok(());
        };
        if !self.again.is_empty() || self.is_source_over {
            self.pending = self.again.drain(..self.again.len().min(MAX_INPUT_BYTES)).collect();
            self.ended = self.pending.is_empty();
            return Ok(());
        }
        let read = self.reading.get_or_insert_with(|| spawn_blocking(move || read(&source))).await;
        self.reading = None;
        self.pending = read??;
        self.ended = self.pending.is_empty();
        self.is_source_over = self.ended && self.start.is_none();
        Ok(())
    }

    pub fn consume(&mut self, count: u64) {
        let bytes = self.pending.drain(..count.min(self.pending.len() as u64) as usize);
        self.taken
            .take_if(|taken| self.start.is_some() || taken.len() + bytes.len() > MAX_KEPT_BYTES);
        self.taken.iter_mut().for_each(|taken| taken.extend(bytes.as_slice()));
    }

    /// Goes back to the start if it can. Returns whether the next reader will miss nothing.
    pub async fn rewind(&mut self) -> io::Result<bool> {
        let (Some(source), Some(start)) = (&self.source, self.start) else {
            let Some(taken) = self.taken.as_mut().map(std::mem::take) else { return Ok(false) };
            let pending = std::mem::take(&mut self.pending);
            self.again = taken.into_iter().chain(pending).chain(self.again.drain(..)).collect();
            self.ended = self.source.is_none();
            return Ok(true);
        };
        if let Some(reading) = &mut self.reading {
            let read = reading.await;
            self.reading = None;
            read??;
        }
        source.as_ref().seek(SeekFrom::Start(start))?;
        self.pending = Vec::new();
        self.ended = false;
        Ok(true)
    }
}

fn read(mut source: &File) -> io::Result<Vec<u8>> {
    // A read from the background then fails, and does not stop the whole process.
    SigSet::from(Signal::SIGTTIN).thread_block()?;
    let mut bytes = vec![0; MAX_INPUT_BYTES];
    loop {
        match source.read(&mut bytes) {
            Ok(count) => {
                bytes.truncate(count);
                return Ok(bytes);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                match poll(&mut [PollFd::new(source.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)
                {
                    Ok(_) | Err(Errno::EINTR) => {}
                    Err(errno) => return Err(errno.into()),
                }
            }
            Err(_) if is_in_background() => std::thread::sleep(FOREGROUND_CHECK),
            Err(error) => return Err(error),
        }
    }
}
