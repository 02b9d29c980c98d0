//! Has a task run its script as that was submitted, whatever has become of the file since.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use bus_schema::Seconds;
use bus_schema::internal::Backoff;
use bus_schema::task::ProcessSpec;
use bus_schema::v1::Script;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{Pid, getppid};
use tender_host::HostError;
use tender_host::error::{Action, Concern, During};
use tender_host::machine::Account;
use tender_host::rights::as_user;

use super::container::volumes;
use super::namespace::NamespaceKeeper;
use super::plan::Plan;
use super::sys;
use crate::{AllocationSpec, TaskFiles, Volume};

const ACTION: Action = Concern::Command.action("run the command's script as it was submitted");
/// Between two looks at a script, from the last change of a mount on.
const PAUSE: Backoff = Backoff::new(Seconds::from_millis(1), Seconds::from_millis(2048));
/// After so many, the pause is at its longest.
const SETTLED_LOOKS: u32 = 11;

pub(super) struct Snapshot {
    script: Script,
    /// In the sandbox.
    copy: PathBuf,
    /// What to do if the file has gone.
    pub with_the_copy: Box<Plan>,
}

impl Snapshot {
    pub fn of(
        allocation: &AllocationSpec,
        process: &ProcessSpec,
        files: &TaskFiles,
    ) -> Result<Option<Self>, HostError> {
        let Some(script) = process.script.clone() else { return Ok(None) };
        let name = Path::new(&script.path).file_name();
        let copy =
            files.sandbox.join(name.ok_or_else(|| HostError::new(ACTION, "it has no name"))?);
        let mut other = ProcessSpec { script: None, ..process.clone() };
        if let Some(word) = other.command.iter_mut().find(|word| **word == script.path) {
            *word = copy.to_string_lossy().into();
        }
        Ok(Some(Self {
            with_the_copy: Box::new(Plan::new(allocation, &other, files)?),
            script,
            copy,
        }))
    }

    pub fn write_copy(&self, owner: Option<&Account>) -> Result<(), HostError> {
        let write = || {
            let mut file = OpenOptions::new().write(true).create_new(true).open(&self.copy)?;
            file.write_all(&self.script.text)?;
            file.set_permissions(Permissions::from_mode(self.script.mode & 0o777 | 0o400))?;
            owner.map_or(Ok(()), |owner| fchown(&file, Some(owner.uid), Some(owner.gid)))
        };
        write().during_at(Concern::Agent.action("copy the script to the sandbox"), &self.copy)
    }

    /// Covers the file with the copy, so that the script still finds what is beside it. That takes a
    /// mount namespace of the task's own. Tells whether the file is there.
    pub fn put_in_place(&self, plan: &Plan, can_mount: bool) -> Result<bool, HostError> {
        let (user, path) = (plan.user.as_ref(), plan.workdir.join(&self.script.path));
        if !as_user(user, || path.is_file()).during(ACTION)? {
            return Ok(false);
        }
        if can_mount {
            self.cover(path, user)?;
        } else if as_user(user, || fs::read(&path)).during(ACTION)?.during_at(ACTION, &path)?
            != self.script.text
        {
            let cause = "the script has changed, and an agent that does not isolate tasks cannot \
                         put the old text in its place";
            return Err(HostError::new(ACTION, cause).at(path));
        }
        Ok(true)
    }

    fn cover(&self, target: PathBuf, user: Option<&Account>) -> Result<(), HostError> {
        let flags =
            as_user(user, || statvfs(&target)).during(ACTION)?.during_at(ACTION, &target)?.flags();
        // What is written to the copy would be lost.
        let cover =
            [Volume { source: self.copy.clone(), target, read_only: true, optional: false }];
        let detached = volumes::detach(&cover, user)?;
        if !flags.contains(FsFlags::ST_NOEXEC) {
            detached.iter().try_for_each(volumes::Detached::allow_exec)?;
        }
        volumes::attach(detached, user)
    }

    /// The kernel takes the copy away when the file is replaced, as editors and git do, and workers may
    /// open the script long after the task has begun. This goes on until the relay has gone.
    fn keep_in_place(&self, plan: &Plan, keeper: &NamespaceKeeper) -> Result<(), HostError> {
        let action = "keep the submitted script in its place";
        // Acting as the user undoes this, so from then on it looks for itself.
        set_pdeathsig(Signal::SIGKILL).during(action)?;
        let relay = getppid();
        // A container has another.
        let proc = File::open("/proc").during(action)?;
        keeper.join_when_made()?;
        let mounts =
            openat(&proc, "self/mountinfo", OFlag::O_RDONLY, Mode::empty()).during(action)?;
        let (user, path) = (plan.user.as_ref(), plan.workdir.join(&self.script.path));
        let mut looks = SETTLED_LOOKS;
        while getppid() == relay {
            let pause_ms = PAUSE.pause(looks).as_millis() as u16;
            let has_changed =
                poll(&mut [PollFd::new(mounts.as_fd(), PollFlags::POLLPRI)], pause_ms);
            // The new file may come a moment after the old one has gone.
            looks = match has_changed {
                Ok(0) => SETTLED_LOOKS.min(looks + 1),
                Ok(_) | Err(Errno::EINTR) => 0,
                Err(errno) => return Err(HostError::os(action, errno)),
            };
            let identify = |file: &PathBuf| {
                fs::metadata(file).ok().filter(Metadata::is_file).map(|it| (it.dev(), it.ino()))
            };
            match as_user(user, || [&path, &self.copy].map(identify)).during(action)? {
                [Some(seen), Some(copy)] if seen != copy => match self.cover(path.clone(), user) {
                    // It may have been replaced again meanwhile.
                    Err(error) if looks == SETTLED_LOOKS => return Err(error),
                    Ok(()) | Err(_) => {}
                },
                _ => {}
            }
        }
        Ok(())
    }
}

/// A process that keeps a task's script in place, until this is dropped. Its file server may hang, so
/// it is not the relay itself.
pub(super) struct Watcher(Pid);

impl Watcher {
    pub fn start(plan: &Plan, keeper: Option<&NamespaceKeeper>) -> Result<Option<Self>, HostError> {
        let Some((script, keeper)) = plan.script.as_ref().zip(keeper) else { return Ok(None) };
        let watch = || script.keep_in_place(plan, keeper);
        let pid = sys::fork_helper(c"script-watcher", keeper.descriptors().into(), watch);
        Ok(Some(Self(Pid::from_raw(pid.during("watch the task's script")? as i32))))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // Once it has been collected, its pid may be another's.
        let killed = match sys::is_unreaped(self.0.as_raw() as u32) {
            Ok(true) => kill(self.0, Signal::SIGKILL),
            other => other.map(drop),
        };
        killed.during("end the watcher of the task's script").unwrap_or_else(sys::log);
    }
}
