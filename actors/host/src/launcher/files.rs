//! A launch's folder: its sandbox and its captured output.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt, chown, fchown};
use std::path::{Path, PathBuf};

use crate::StepError;
use crate::error::{During, if_present};
use crate::machine::Account;

const STDERR_TAIL_BYTES: u64 = 2048;

/// The folder belongs to the launcher, so the task can write its output files but not replace them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TaskFiles {
    pub folder: PathBuf,
    /// Belongs to the task's user, mode 0700.
    pub sandbox: PathBuf,
    pub stdout: PathBuf,
    pub stderr: PathBuf,
}

pub(super) struct Output {
    pub stdout: File,
    pub stderr: File,
}

impl TaskFiles {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self {
            sandbox: folder.join("sandbox"),
            stdout: folder.join("stdout"),
            stderr: folder.join("stderr"),
            folder,
        }
    }

    /// Deletes the sandbox and the output of an ended launch, following no symlink.
    pub fn remove(&self) -> Result<(), StepError> {
        let removal = fs::remove_dir_all(&self.folder);
        if_present(removal.during_at("remove the task's folder", &self.folder)).map(drop)
    }

    /// Creates the folder. `false` means that it exists, so this launch has been tried before.
    pub(super) fn claim(&self) -> Result<bool, StepError> {
        match create_searchable(&self.folder) {
            Ok(()) => Ok(true),
            Err(error) if error.is(libc::EEXIST) => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub(super) fn populate(&self, owner: Option<&Account>) -> Result<Output, StepError> {
        let (uid, gid) = owner.map(|owner| (owner.uid, owner.gid)).unzip();
        let sandbox = &self.sandbox;
        DirBuilder::new().mode(0o700).create(sandbox).during_at("create the sandbox", sandbox)?;
        chown(sandbox, uid, gid).during_at("give the sandbox to the task's user", sandbox)?;
        let capture = |path: &Path| {
            let step = "create the task's output file";
            let file = OpenOptions::new().append(true).create_new(true).mode(0o600).open(path);
            let file = file.during_at(step, path)?;
            // Opening /dev/stdout checks the file's owner afresh.
            fchown(&file, uid, gid).during_at(step, path)?;
            Ok(file)
        };
        Ok(Output { stdout: capture(&self.stdout)?, stderr: capture(&self.stderr)? })
    }

    /// Lets a later launcher tell the task's first process from the daemons that it left.
    pub(super) fn record_pid(&self, pid: u32) -> Result<(), StepError> {
        let path = self.folder.join("pid");
        fs::write(&path, pid.to_string()).during_at("record the task's pid", path)
    }

    pub(super) fn recorded_pid(&self) -> Result<Option<u32>, StepError> {
        let (step, path) = ("read the task's pid", self.folder.join("pid"));
        let text = if_present(fs::read_to_string(&path).during_at(step, &path))?;
        text.map(|text| text.parse().map_err(|error| StepError::new(step, error).at(&path)))
            .transpose()
    }

    pub(super) fn stdout_size(&self) -> Result<u64, StepError> {
        let metadata = fs::metadata(&self.stdout).during_at("measure stdout", &self.stdout);
        Ok(if_present(metadata)?.map_or(0, |metadata| metadata.len()))
    }

    pub(super) fn stderr_size_and_tail(&self) -> Result<(u64, String), StepError> {
        let (step, path) = ("read the end of stderr", &self.stderr);
        let Some(file) = if_present(File::open(path).during_at(step, path))? else {
            return Ok((0, String::new()));
        };
        let size = file.metadata().during_at(step, path)?.len();
        let start = size.saturating_sub(STDERR_TAIL_BYTES);
        let mut tail = vec![0; (size - start) as usize];
        file.read_exact_at(&mut tail, start).during_at(step, path)?;
        let cut_character = tail.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count();
        Ok((size, String::from_utf8_lossy(&tail[cut_character..]).into_owned()))
    }
}

/// Creates `dir` and its missing parents so that other users can pass through but not list them.
pub(super) fn ensure_searchable(dir: &Path) -> Result<(), StepError> {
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

fn create_searchable(dir: &Path) -> Result<(), StepError> {
    let step = "create a folder for tasks";
    DirBuilder::new().mode(0o711).create(dir).during_at(step, dir)?;
    // The umask may have taken the search bits away.
    fs::set_permissions(dir, Permissions::from_mode(0o711)).during_at(step, dir)
}
