//! Records a task's last words where its captured stderr does not end with them.

use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use super::Relay;
use crate::StepError;
use crate::error::During;
use crate::launcher::daemon::child::switch_to;
use crate::launcher::files::read_tail;

const STEP: &str = "record the end of the task's output";
/// Then SIGALRM ends the relay, which is all that gets it out of a hung NFS mount.
const READ_PATIENCE_SECS: u32 = 3;

impl Relay<'_> {
    pub(super) fn needs_tail(&self) -> bool {
        self.task.plan.output.is_some() || self.feed.is_terminal() || self.stderr.is_cut()
    }

    /// If it has anything to do, the relay's last act, since it may give up its privileges.
    pub(super) fn record_tail(&self) -> Result<(), StepError> {
        if !self.needs_tail() {
            return Ok(());
        }
        let mut file = self.task.files.create_tail()?;
        let tail = match &self.task.plan.output {
            Some(path) => self.tail_as_user(path).unwrap_or_else(|error| error.to_string().into()),
            None if self.feed.is_terminal() => self.stdout.tail.clone(),
            None => self.stderr.tail.clone(),
        };
        file.write_all(&tail).during(STEP)
    }

    /// The task chose the path, so it must be opened with no more than the task's own rights.
    fn tail_as_user(&self, path: &Path) -> Result<Vec<u8>, StepError> {
        let step = "read the end of the output file";
        nix::unistd::alarm::set(READ_PATIENCE_SECS);
        self.task.plan.user.as_ref().map_or(Ok(()), switch_to).during(step)?;
        // We are outside the task's device rules, so nothing but a plain file is opened.
        let handle = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path);
        let handle = handle.during_at(step, path)?;
        if !handle.metadata().during_at(step, path)?.is_file() {
            return Ok(Vec::new());
        }
        let file = File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()));
        file.and_then(|file| read_tail(&file)).during_at(step, path)
    }
}
