//! On v2 a cgroup with processes cannot hand controllers down, so ours step into a leaf.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::dirs::Dirs;
use super::{Layout, file};
use crate::HostError;
use crate::error::if_present;

pub(super) const LEAF: &str = "tender.self";
const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
/// So that our code stays in memory when the machine runs short. The kernel grants no more than the
/// cgroups above have been granted.
const PROTECTED_BYTES: u64 = 128 << 20;
const WAIT_FOR_LEAF_TO_EMPTY: Duration = Duration::from_secs(3);

/// The cgroup that we were started in, made ready to hold agents' roots.
#[derive(Debug)]
pub struct Scope {
    /// The cgroup that we stepped down from, if we did.
    vacated: Option<PathBuf>,
}

impl Scope {
    /// Whether the cgroup that we were started in holds other processes too, as a login's does.
    pub fn is_shared() -> Result<bool, HostError> {
        Ok(count_strangers(&Dirs::ours(&Layout::detect()?)?.pids)? > 0)
    }

    /// Call this before spawning any child that will share this cgroup with an agent. It does
    /// nothing on v1 and hybrid hosts, and nothing when a parent process has already called it.
    ///
    /// After an error nothing has changed. A caller that allows unisolated tasks can go on: the
    /// launcher meets the same error and reports it in its snapshot.
    pub fn enter() -> Result<Self, HostError> {
        let layout = Layout::detect()?;
        let Some(own) = layout.unified.as_ref().filter(|_| layout.is_v2()) else {
            return Ok(Self { vacated: None });
        };
        let own = &own.dir;
        if own.ends_with(LEAF) {
            return Ok(Self { vacated: None });
        }
        // Only the true root lacks this file, and it may have both processes and controllers.
        if !own.join("cgroup.type").exists() {
            return hand_down_controllers(own).map(|()| Self { vacated: None });
        }
        refuse_strangers(own)?;
        let (action, leaf) = ("move Tender into a leaf of its cgroup", own.join(LEAF));
        file::ensure_dir(action, &leaf)?;
        let entered = file::write(action, &leaf.join("cgroup.procs"), 0)
            .and_then(|()| hand_down_controllers(own))
            .and_then(|()| protect_memory(&leaf));
        entered.map_err(|error| error.then(return_to(own)))?;
        Ok(Self { vacated: Some(own.clone()) })
    }

    /// Undoes [`enter`](Self::enter). Call it once every child and launcher has been stopped.
    pub fn leave(self) -> Result<(), HostError> {
        self.vacated
            .map_or(Ok(()), |base| take_back_controllers(&base).and_then(|()| return_to(&base)))
    }

    /// Leaves on behalf of a parent that was killed. Of several launchers, the last one does it.
    pub fn leave_abandoned() -> Result<(), HostError> {
        let layout = Layout::detect()?;
        let in_leaf = layout.unified.as_ref().is_some_and(|own| own.dir.ends_with(LEAF));
        let Some(base) = layout.unified_base().filter(|_| in_leaf) else { return Ok(()) };
        match take_back_controllers(base) {
            Err(error) if error.is(libc::EBUSY) => Ok(()),
            other => other.and_then(|()| return_to(base)),
        }
    }
}

fn count_strangers(own: &Path) -> Result<usize, HostError> {
    let us = std::process::id().to_string();
    let members = file::read("list our cgroup's processes", &own.join("cgroup.procs"))?;
    Ok(members.lines().filter(|pid| *pid != us).count())
}

fn refuse_strangers(own: &Path) -> Result<(), HostError> {
    match count_strangers(own)? {
        0 => Ok(()),
        count => {
            let cause =
                format!("it also holds {count} other process(es), which Tender will not move");
            Err(HostError::new("take over our cgroup", cause).at(own))
        }
    }
}

fn protect_memory(leaf: &Path) -> Result<(), HostError> {
    file::write("protect Tender's own memory", &leaf.join("memory.min"), PROTECTED_BYTES)
}

/// Before version 252, systemd does not delegate `cpu` to users, so that one may be missing.
pub(super) fn hand_down_controllers(dir: &Path) -> Result<(), HostError> {
    require_controller(dir, "memory")?;
    require_controller(dir, "pids")?;
    switch_controllers("enable the cgroup controllers", dir, '+')
}

pub(super) fn require_controller(dir: &Path, name: &str) -> Result<(), HostError> {
    if offered_controllers(dir)?.contains(&name) {
        return Ok(());
    }
    let cause = format!("{name} is not delegated to this cgroup");
    Err(HostError::new("enable the cgroup controllers", cause).at(dir))
}

fn offered_controllers(dir: &Path) -> Result<Vec<&'static str>, HostError> {
    let offered = file::read("list the cgroup's controllers", &dir.join("cgroup.controllers"))?;
    Ok(CONTROLLERS.into_iter().filter(|&ours| offered.split(' ').any(|it| it == ours)).collect())
}

/// The kernel refuses this while any launcher's root still uses them.
fn take_back_controllers(base: &Path) -> Result<(), HostError> {
    switch_controllers("disable the cgroup controllers again", base, '-')
}

fn switch_controllers(action: &str, dir: &Path, sign: char) -> Result<(), HostError> {
    let changes: Vec<_> =
        offered_controllers(dir)?.iter().map(|it| format!("{sign}{it}")).collect();
    file::write(action, &dir.join("cgroup.subtree_control"), changes.join(" "))
}

fn return_to(base: &Path) -> Result<(), HostError> {
    let (action, leaf) = ("remove Tender's leaf cgroup", base.join(LEAF));
    if_present(file::write(action, &base.join("cgroup.procs"), 0))?;
    let deadline = Instant::now() + WAIT_FOR_LEAF_TO_EMPTY;
    while !file::remove_dir(&leaf)? {
        if Instant::now() >= deadline {
            return Err(HostError::new(action, "processes still run in it").at(leaf));
        }
        thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}
