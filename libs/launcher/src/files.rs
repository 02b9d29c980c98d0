//! A launch's folder: its sandbox and its captured output.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{
    DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt, chown, fchown, symlink,
};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tender_host::error::{Concern, During, if_present};
use tender_host::machine::Account;
use tender_host::{HostError, remove_tree};

use super::relay::SOCKET_NAME;
use super::{Ending, Intervention};

pub(super) const TAIL_BYTES: usize = 2048;
const SANDBOX_NAME: &str = "sandbox";
const STDOUT_NAME: &str = "stdout";
const STDERR_NAME: &str = "stderr";
const PID_NAME: &str = "pid";
const TAIL_NAME: &str = "tail";
const INTERVENTION_NAME: &str = "intervention";
const GAPS_NAME: &str = "gaps";
const ENDING_NAME: &str = "ending";

/// The folder belongs to the launcher, so the task cannot replace its output files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskFiles {
    pub folder: PathBuf,
    /// Belongs to the task's user, mode 0700.
    pub sandbox: PathBuf,
    pub stdout: PathBuf,
    pub stderr: PathBuf,
}

/// What a task's captured files do not show.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gaps {
    /// For stdout and stderr, if its file was cut: how much the task had written when this was recorded.
    pub cut: [Option<u64>; 2],
    pub lost_input: bool,
    pub lost_output: bool,
}

pub(super) struct Output {
    pub stdout: File,
    pub stderr: File,
}

impl TaskFiles {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            sandbox: folder.join(SANDBOX_NAME),
            stdout: folder.join(STDOUT_NAME),
            stderr: folder.join(STDERR_NAME),
            folder,
        }
    }

    /// Deletes the sandbox and the output of an ended launch, following no symlink.
    pub fn remove(&self) -> Result<(), HostError> {
        // A disk may be slow to free the folder. Held open, that happens once the lock on its parent is
        // given back, which every launch needs.
        let flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
        let removal =
            open(&self.folder, flags, Mode::empty()).map_err(io::Error::from).and_then(|held| {
                remove_usual_entries(&held)
                    .map_err(io::Error::from)
                    .and_then(|()| fs::remove_dir(&self.folder))
                    .or_else(|_| remove_tree(&self.folder))
            });
        if_present(removal.during_at("remove the task's folder", &self.folder)).map(drop)
    }

    /// Creates the folder. `false` means that it exists, so this launch has been tried before.
    pub(super) fn claim(&self) -> Result<bool, HostError> {
        match create_searchable(&self.folder) {
            Ok(()) => Ok(true),
            Err(error) if error.is(libc::EEXIST) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// Creates the sandbox and the output files in a folder that was just claimed.
    pub(super) fn populate(&self, owner: Option<&Account>) -> Result<Output, HostError> {
        let (uid, gid) = owner.map(|owner| (owner.uid, owner.gid)).unzip();
        let sandbox = &self.sandbox;
        let created = DirBuilder::new().mode(0o700).create(sandbox);
        created.during_at(Concern::Agent.action("create the sandbox"), sandbox)?;
        if owner.is_some() {
            chown(sandbox, uid, gid)
                .during_at(Concern::Agent.action("give the sandbox to the task's user"), sandbox)?;
        }
        let capture = |path: &Path| {
            let action = Concern::Agent.action("create the task's output file");
            let mut options = OpenOptions::new();
            options.append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
            let file = options.open(path).during_at(action, path)?;
            if owner.is_some() {
                fchown(&file, uid, gid).during_at(action, path)?;
            }
            Ok(file)
        };
        Ok(Output { stdout: capture(&self.stdout)?, stderr: capture(&self.stderr)? })
    }

    /// Lets a later launcher tell the task's first process from the daemons that it left.
    pub(super) fn record_pid(&self, pid: u32) -> Result<(), HostError> {
        let path = self.folder.join(PID_NAME);
        fs::write(&path, pid.to_string()).during_at("record the task's pid", path)
    }

    pub(super) fn recorded_pid(&self) -> Result<Option<u32>, HostError> {
        let (action, path) = ("read the task's pid", self.folder.join(PID_NAME));
        let text = if_present(fs::read_to_string(&path).during_at(action, &path))?;
        text.filter(|text| !text.is_empty())
            .map(|text| text.parse().map_err(|error| HostError::new(action, error).at(&path)))
            .transpose()
    }

    /// Leads to the `/dev/shm` that the task shares with its neighbours, if it has any.
    pub(super) fn shm_link(&self) -> PathBuf {
        self.folder.join("shm")
    }

    pub(super) fn record_intervention(&self, what: Intervention) -> Result<(), HostError> {
        self.record(INTERVENTION_NAME, &what)
    }

    pub(super) fn recorded_intervention(&self) -> Result<Option<Intervention>, HostError> {
        self.recorded(INTERVENTION_NAME)
    }

    /// As the target of a link, which is short enough to need no room on a full disk.
    pub(super) fn record_gaps(&self, gaps: Gaps) -> Result<(), HostError> {
        let (action, path) = ("record what the task has lost", self.folder.join(GAPS_NAME));
        let json = serde_json::to_string(&(gaps.cut, gaps.lost_input, gaps.lost_output));
        let draft = path.with_extension("new");
        symlink(json.during(action)?, &draft)
            .and_then(|()| fs::rename(draft, &path))
            .during_at(action, path)
    }

    pub fn recorded_gaps(&self) -> Result<Gaps, HostError> {
        let (action, path) = ("read what the task has lost", self.folder.join(GAPS_NAME));
        let Some(json) = if_present(fs::read_link(&path).during_at(action, &path))? else {
            return Ok(Gaps::default());
        };
        let (cut, lost_input, lost_output) =
            serde_json::from_slice(json.as_os_str().as_encoded_bytes()).during_at(action, path)?;
        Ok(Gaps { cut, lost_input, lost_output })
    }

    pub(super) fn record_ending(&self, ending: &Ending) -> Result<(), HostError> {
        self.record(ENDING_NAME, ending)
    }

    /// How the task ended, if its launcher stopped before an agent had released the launch.
    pub fn recorded_ending(&self) -> Result<Option<Ending>, HostError> {
        self.recorded(ENDING_NAME)
    }

    fn record(&self, name: &str, value: &impl Serialize) -> Result<(), HostError> {
        let (action, path) = ("record what became of the task", self.folder.join(name));
        let mut options = OpenOptions::new();
        let file = options.write(true).create(true).truncate(true).mode(0o600).open(&path);
        let json = serde_json::to_vec(value).during(action)?;
        file.and_then(|mut file| file.write_all(&json)).during_at(action, path)
    }

    fn recorded<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, HostError> {
        let (action, path) = ("read what became of the task", self.folder.join(name));
        let json = if_present(fs::read(&path).during_at(action, &path))?;
        json.map(|json| serde_json::from_slice(&json).during_at(action, &path)).transpose()
    }

    /// Of stdout and stderr.
    pub(super) fn sizes(&self) -> Result<(u64, u64), HostError> {
        let size = |path| {
            let metadata = fs::metadata(path).during_at("measure the task's output", path);
            Ok(if_present(metadata)?.map_or(0, |metadata| metadata.len()))
        };
        Ok((size(&self.stdout)?, size(&self.stderr)?))
    }

    /// For the task's last words, where the captured stderr does not end with them.
    pub(super) fn record_tail(&self, tail: &[u8]) -> Result<(), HostError> {
        let path = self.folder.join(TAIL_NAME);
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path);
        let written = file.and_then(|mut file| file.write_all(tail));
        written.during_at("record the end of the task's output", path)
    }

    pub(super) fn tail(&self, stderr_bytes: u64) -> Result<String, HostError> {
        let read = |path: &Path| {
            let tail = File::open(path).and_then(|file| read_tail(&file));
            if_present(tail.during_at("read the end of stderr", path))
        };
        let tail = match read(&self.folder.join(TAIL_NAME))? {
            Some(tail) => tail,
            None if stderr_bytes == 0 => Vec::new(),
            None => read(&self.stderr)?.unwrap_or_default(),
        };
        let cut_character = tail.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
        Ok(String::from_utf8_lossy(&tail[cut_character..]).into_owned())
    }
}

/// All that most folders hold, by name, which is cheaper than listing them.
fn remove_usual_entries(folder: &OwnedFd) -> Result<(), Errno> {
    unlinkat(folder, SANDBOX_NAME, UnlinkatFlags::RemoveDir)?;
    [STDOUT_NAME, STDERR_NAME, PID_NAME, SOCKET_NAME].into_iter().try_for_each(
        |name| match unlinkat(folder, name, UnlinkatFlags::NoRemoveDir) {
            Err(Errno::ENOENT) => Ok(()),
            other => other,
        },
    )
}

pub(super) fn read_tail(file: &File) -> io::Result<Vec<u8>> {
    let size = file.metadata()?.len();
    let start = size.saturating_sub(TAIL_BYTES as u64);
    let mut tail = vec![0; (size - start) as usize];
    file.read_exact_at(&mut tail, start)?;
    Ok(tail)
}

/// Creates `dir` and its missing parents so that other users can pass through but not list them.
pub(super) fn ensure_searchable(dir: &Path) -> Result<(), HostError> {
    let missing: Vec<_> =
        dir.ancestors().take_while(|dir| !dir.as_os_str().is_empty() && !dir.exists()).collect();
    for dir in missing.into_iter().rev() {
        match create_searchable(dir) {
            Err(error) if !error.is(libc::EEXIST) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

fn create_searchable(dir: &Path) -> Result<(), HostError> {
    let action = Concern::Agent.action("create a folder for tasks");
    DirBuilder::new().mode(0o711).create(dir).during_at(action, dir)?;
    // The umask may have taken the search bits away.
    fs::set_permissions(dir, Permissions::from_mode(0o711)).during_at(action, dir)
}
