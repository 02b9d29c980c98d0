//! Our stdin, read no faster than it is passed on.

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

use super::keyboard::is_in_background;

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
    was_taken: bool,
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
        Ok(Self { source, start, reading: None, pending: Vec::new(), ended, was_taken: false })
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
        let read = self.reading.get_or_insert_with(|| spawn_blocking(move || read(&source))).await;
        self.reading = None;
        self.pending = read??;
        self.ended = self.pending.is_empty();
        Ok(())
    }

    pub fn consume(&mut self, count: u64) {
        self.was_taken |= count > 0;
        self.pending.drain(..count.min(self.pending.len() as u64) as usize);
    }

    /// Goes back to the start if it can. Returns whether the next reader will miss nothing.
    pub async fn rewind(&mut self) -> io::Result<bool> {
        let (Some(source), Some(start)) = (&self.source, self.start) else {
            return Ok(!self.was_taken);
        };
        if let Some(reading) = &mut self.reading {
            let read = reading.await;
            self.reading = None;
            read??;
        }
        source.as_ref().seek(SeekFrom::Start(start))?;
        (self.pending, self.ended) = (Vec::new(), false);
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
