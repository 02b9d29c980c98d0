//! On a hybrid host a task's v1 `cpu` and `pids` cgroups are renamed and used again in a burst.
//!
//! They hold only limits, which are checked for each task, and set if they differ. What counts a task's usage, denies
//! its devices and proves its end is in its `memory` and v2 cgroups, which are always new.

use std::collections::VecDeque;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use super::dirs::Dirs;
use super::file;
use super::limits::Past;
use crate::HostError;
use crate::error::During;

const PREFIX: &str = "spare-";
const MAX_SPARES: usize = 256;
const MAX_IDLE: Duration = Duration::from_millis(100);

/// By number, the longest idle first.
#[derive(Default)]
pub(super) struct Spares {
    idle: VecDeque<(u64, Instant)>,
    made: u64,
}

/// Those of a cgroup's folders that can serve again, in the order of their creation.
fn reusable(dirs: &Dirs) -> Vec<&Path> {
    let counts = |dir: &Path| dir == dirs.memory || Some(dir) == dirs.cpuacct.as_deref();
    let mut reusable = dirs.distinct();
    let is_hybrid = !dirs.v2 && dirs.unified.is_some() && dirs.devices.is_none();
    reusable.retain(|&dir| is_hybrid && (dir == dirs.pids || dir == dirs.cpu) && !counts(dir));
    reusable
}

fn name(number: u64) -> String {
    format!("{PREFIX}{number}")
}

impl Spares {
    pub fn create(&mut self, dirs: &Dirs) -> Result<Past, HostError> {
        let (spare, reusable) = (self.idle.pop_back(), reusable(dirs));
        let created = dirs.distinct().into_iter().try_for_each(|dir| {
            let created = match spare.filter(|_| reusable.contains(&dir)) {
                Some((number, _)) => fs::rename(dir.with_file_name(name(number)), dir),
                None => fs::create_dir(dir),
            };
            created.during_at("create the task's cgroup", dir)
        });
        let left = spare
            .iter()
            .flat_map(|(number, _)| reusable.iter().map(|dir| dir.with_file_name(name(*number))));
        created.map_err(|error| error.then(left.into_iter().try_for_each(|dir| remove(&dir))))?;
        Ok(spare.map_or(Past::New, |_| Past::Used))
    }

    /// Removes a whole cgroup with no process in `pids`, and keeps what it can. After `false` some of it
    /// is still there.
    pub fn retire(&mut self, dirs: &Dirs, now: Instant) -> Result<bool, HostError> {
        let reusable = reusable(dirs);
        if reusable.is_empty() || self.idle.len() >= MAX_SPARES {
            return Ok(false);
        }
        for dir in dirs.distinct().into_iter().rev() {
            // `pids` must outlast the others, so if it cannot be kept then none is.
            let is_clear = match reusable.contains(&dir) {
                true => is_vacant(dirs, dir)?,
                false => dir != dirs.pids && file::remove_dir(dir)?,
            };
            if !is_clear {
                return Ok(false);
            }
        }
        self.made += 1;
        for dir in reusable.into_iter().rev() {
            let spare = dir.with_file_name(name(self.made));
            fs::rename(dir, spare).during_at("set the cgroup aside", dir)?;
        }
        self.idle.push_back((self.made, now));
        Ok(true)
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.idle.front().map(|(_, since)| *since + MAX_IDLE)
    }

    pub fn expire(&mut self, root: &Dirs, now: Instant) -> Result<(), HostError> {
        while let Some((number, _)) = self.idle.pop_front_if(|(_, since)| *since + MAX_IDLE <= now)
        {
            reusable(root).into_iter().try_for_each(|dir| remove(&dir.join(name(number))))?;
        }
        Ok(())
    }
}

/// Removes every spare of a root, also those that a dead launcher or a failed step left.
pub(super) fn sweep(root: &Dirs) -> Result<(), HostError> {
    for dir in [file::children(&root.cpu)?, file::children(&root.pids)?].concat() {
        if dir.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PREFIX)) {
            remove(&dir)?;
        }
    }
    Ok(())
}

fn is_vacant(dirs: &Dirs, dir: &Path) -> Result<bool, HostError> {
    let has_no_process = match dir == dirs.pids {
        // A zombie is not listed, and would count against the next task's limit.
        true => dirs.counts_no_process()?,
        false => file::read("list the cgroup's threads", &dir.join("tasks"))?.is_empty(),
    };
    Ok(has_no_process && file::children(dir)?.is_empty())
}

fn remove(dir: &Path) -> Result<(), HostError> {
    let busy = || HostError::new("remove a spare cgroup", "something was put in it").at(dir);
    file::remove_dir(dir)?.then_some(()).ok_or_else(busy)
}
