//! A process that a benchmark starts, watches and ends.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

const START_PATIENCE: Duration = Duration::from_secs(120);
const START_CHECK: Duration = Duration::from_millis(5);

/// Dropping it kills the process.
pub struct Daemon {
    child: Child,
    log: PathBuf,
    /// So much of it is passed over by [`Self::says`].
    heard: usize,
}

impl Daemon {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::create(log).with_context(|| format!("cannot create {}", log.display()))?;
        let child = command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).spawn();
        let child = child.with_context(|| format!("cannot start {:?}", command.get_program()))?;
        Ok(Self { child, log: log.into(), heard: 0 })
    }

    pub fn said(&self) -> Result<String> {
        fs::read_to_string(&self.log).with_context(|| format!("cannot read {}", self.log.display()))
    }

    pub fn forget_what_it_said(&mut self) -> Result<()> {
        self.heard = self.said()?.len();
        Ok(())
    }

    /// Waits for a line of its output that holds `words`, and returns what follows them.
    pub fn says(&mut self, words: &str) -> Result<String> {
        let deadline = Instant::now() + START_PATIENCE;
        loop {
            let said = self.said()?;
            let line =
                said[self.heard..].split_once(words).and_then(|(_, rest)| rest.split_once('\n'));
            if let Some((rest, _)) = line {
                return Ok(rest.to_owned());
            }
            if let Some(status) = self.child.try_wait()? {
                bail!("a process ended with {status}: {said}");
            }
            ensure!(Instant::now() < deadline, "a process never said `{words}`: {said}");
            std::thread::sleep(START_CHECK);
        }
    }

    pub fn kill(&mut self) -> Result<()> {
        Ok(self.child.kill().and_then(|()| self.child.wait().map(drop))?)
    }

    pub fn resident_kib(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"));
        let kib = line.and_then(|line| line.split_whitespace().next()?.parse().ok());
        kib.context("the process has ended")
    }

    /// The name and CPU time of each thread.
    pub fn threads(&self) -> Result<Vec<(String, Duration)>> {
        threads_of(self.child.id())
    }
}

pub fn threads_of(pid: u32) -> Result<Vec<(String, Duration)>> {
    let read = |thread: PathBuf| {
        let name = fs::read_to_string(thread.join("comm")).ok()?;
        let figures = fs::read_to_string(thread.join("schedstat")).ok()?;
        let nanos = figures.split(' ').next()?.parse().ok()?;
        Some((name.trim().to_owned(), Duration::from_nanos(nanos)))
    };
    // A thread may end between the listing and the reading.
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let threads: Vec<_> = threads.filter_map(|thread| read(thread.path())).collect();
    ensure!(!threads.is_empty(), "cannot read the CPU times of process {pid}");
    Ok(threads)
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Err(error) = self.kill() {
            tracing::error!(%error, pid = self.child.id(), "cannot end a process");
        }
    }
}
