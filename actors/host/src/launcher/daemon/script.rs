//! Has a task run its script as that was submitted, whatever has become of the file since.

use std::fs::{self, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use super::container::volumes;
use super::plan::Plan;
use crate::StepError;
use crate::error::During;
use crate::launcher::{LaunchSpec, Script, TaskFiles, Volume};
use crate::machine::Account;
use crate::rights::as_user;

const STEP: &str = "run the command's script as it was submitted";

pub(super) struct Snapshot {
    script: Script,
    /// In the sandbox.
    copy: PathBuf,
    /// What to do if the file has gone.
    pub with_the_copy: Box<Plan>,
}

impl Snapshot {
    pub fn of(spec: &LaunchSpec, files: &TaskFiles) -> Result<Option<Self>, StepError> {
        let Some(script) = spec.options.script.clone() else { return Ok(None) };
        let name = Path::new(&script.path).file_name();
        let copy = files.sandbox.join(name.ok_or_else(|| StepError::new(STEP, "it has no name"))?);
        let mut other = spec.clone();
        other.options.script = None;
        if let Some(word) = other.argv.iter_mut().find(|word| **word == script.path) {
            *word = copy.to_string_lossy().into();
        }
        Ok(Some(Self { with_the_copy: Box::new(Plan::new(&other, files)?), script, copy }))
    }

    pub fn write_copy(&self, owner: Option<&Account>) -> Result<(), StepError> {
        let write = || {
            let mut file = OpenOptions::new().write(true).create_new(true).open(&self.copy)?;
            file.write_all(&self.script.text)?;
            file.set_permissions(Permissions::from_mode(self.script.mode & 0o777 | 0o400))?;
            owner.map_or(Ok(()), |owner| fchown(&file, Some(owner.uid), Some(owner.gid)))
        };
        write().during_at("copy the script to the sandbox", &self.copy)
    }

    /// Covers the file with the copy, so that the script still finds what is beside it. That takes a
    /// mount namespace of the task's own. Tells whether the file is there.
    pub fn put_in_place(&self, plan: &Plan, can_mount: bool) -> Result<bool, StepError> {
        let (user, path) = (plan.user.as_ref(), plan.workdir.join(&self.script.path));
        if !as_user(user, || path.is_file()).during(STEP)? {
            return Ok(false);
        }
        if can_mount {
            let source = self.copy.clone();
            // What is written to the copy would be lost.
            let cover = [Volume { source, target: path, read_only: true, optional: false }];
            volumes::attach(volumes::detach(&cover, user)?, user)?;
        } else if as_user(user, || fs::read(&path)).during(STEP)?.during_at(STEP, &path)?
            != self.script.text
        {
            let cause = "the script has changed, and an agent that does not isolate tasks cannot \
                         put the old text in its place";
            return Err(StepError::new(STEP, cause).at(path));
        }
        Ok(true)
    }
}
