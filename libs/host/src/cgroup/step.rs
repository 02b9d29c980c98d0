//! A step's cgroup, beneath its task's. It keeps the step's processes together, and can deny them some
//! of the task's GPUs.
//!
//! It is in one hierarchy only, so the task's limits and counters go on covering the step.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;

use super::devices::{self, Filters};
use super::{Confinement, TaskCgroup, file};
use crate::error::{During, if_present};
use crate::{HostError, process};

#[derive(Debug)]
pub struct StepCgroup {
    dir: PathBuf,
    is_unified: bool,
}

impl StepCgroup {
    pub fn create(task: &TaskCgroup, number: u64) -> Result<Self, HostError> {
        let dirs = &task.dirs;
        let parent = dirs.devices.as_ref().or(dirs.unified.as_ref()).unwrap_or(&dirs.pids);
        let dir = parent.join(format!("step-{number}"));
        fs::create_dir(&dir).during_at("create the step's cgroup", &dir)?;
        Ok(Self { dir, is_unified: Some(parent) == dirs.unified.as_ref() })
    }

    /// Only beneath a task whose devices are filtered.
    pub fn narrow(&self, confinement: &Confinement) -> Result<(), HostError> {
        let (granted, gpus) = devices::rules_for(confinement)?;
        match self.is_unified {
            true => Filters::default().attach(&self.dir, &granted),
            false => devices::write_rules(&self.dir, &granted, &gpus),
        }
    }

    /// As [`TaskCgroup::unified`], in whose place it stands.
    pub fn unified(&self) -> Option<&Path> {
        self.is_unified.then_some(&self.dir)
    }

    /// It is written to after the task's [`TaskCgroup::v1_doors`].
    pub fn v1_door(&self) -> Option<PathBuf> {
        (!self.is_unified).then(|| self.dir.join("tasks"))
    }

    pub fn members(&self) -> Result<Vec<u32>, HostError> {
        let (action, path) = ("list the step's processes", self.dir.join("cgroup.procs"));
        let listed = if_present(file::read(action, &path))?.unwrap_or_default();
        listed.lines().map(|line| Ok(file::parse(action, &path, line)? as u32)).collect()
    }

    /// Tells whether it is gone. If not, what is in it has been killed, and this is to be repeated.
    pub fn remove(&self) -> Result<bool, HostError> {
        if file::remove_dir(&self.dir)? {
            return Ok(true);
        }
        self.members()?.into_iter().try_for_each(|pid| process::signal(pid, Signal::SIGKILL))?;
        Ok(false)
    }
}
