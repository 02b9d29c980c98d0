//! Signals to, and facts about, other processes.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getsid};
use serde::{Deserialize, Serialize};

use crate::HostError;
use crate::error::{During, if_present};

/// A process that has already gone is not an error.
pub fn signal(pid: u32, signal: Signal) -> Result<(), HostError> {
    deliver(pid, |pid| kill(pid, signal))
}

pub fn signal_group(leader: u32, signal: Signal) -> Result<(), HostError> {
    deliver(leader, |leader| killpg(leader, signal))
}

fn deliver(pid: u32, send: impl FnOnce(Pid) -> Result<(), Errno>) -> Result<(), HostError> {
    // A cgroup lists a process of another pid namespace as 0, which `kill` would take to mean us.
    let Ok(target @ 1..) = i32::try_from(pid) else { return Ok(()) };
    match send(Pid::from_raw(target)) {
        Ok(()) | Err(Errno::ESRCH) => Ok(()),
        Err(errno) => Err(HostError::os("signal a process", errno).with_value(pid)),
    }
}

pub fn session_of(pid: u32) -> Result<u32, HostError> {
    let session = getsid(Some(Pid::from_raw(pid as i32))).during("find a process's session")?;
    Ok(session.as_raw() as u32)
}

/// When a process began, which tells it from a later one with its pid. `None` once it has ended.
pub fn start_time(pid: u32) -> Result<Option<String>, HostError> {
    let fields = stat_fields(pid)?;
    let ended = fields.first().is_none_or(|state| state == "Z" || state == "X");
    Ok(fields.into_iter().nth(19).filter(|_| !ended))
}

pub fn is_stopped(pid: u32) -> Result<bool, HostError> {
    Ok(stat_fields(pid)?.first().is_some_and(|state| state == "T"))
}

/// What some processes show of themselves, beside their use of CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signs {
    /// Read and written, by those that live and by the children that they have waited for.
    pub io_bytes: u64,
    pub any_stopped: bool,
    /// In a sleep that no signal ends.
    pub any_blocked: bool,
}

pub fn signs(pids: &[u32]) -> Result<Signs, HostError> {
    let mut signs = Signs::default();
    for &pid in pids {
        let fields = stat_fields(pid)?;
        let state = fields.first().map_or("", String::as_str);
        signs.any_stopped |= matches!(state, "T" | "t");
        signs.any_blocked = signs.any_blocked || has_blocked_thread(pid)?;
        let path = format!("/proc/{pid}/io");
        let counts = match fs::read_to_string(&path).during_at("read a process's I/O", &path) {
            // It has gone, or is closed to us as a setuid program is.
            Err(error)
                if [libc::ENOENT, libc::ESRCH, libc::EACCES].iter().any(|&it| error.is(it)) =>
            {
                continue;
            }
            other => other?,
        };
        let bytes =
            counts.lines().filter_map(|line| line.get(1..)?.strip_prefix("char: ")?.parse().ok());
        signs.io_bytes = bytes.fold(signs.io_bytes, u64::saturating_add);
    }
    Ok(signs)
}

/// A checkpoint is often written by a thread of its own.
fn has_blocked_thread(pid: u32) -> Result<bool, HostError> {
    const MAX_THREADS: usize = 256;
    // It may have gone.
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    for thread in threads.take(MAX_THREADS) {
        let fields = stat_fields(format!("{pid}/task/{}", thread.file_name().display()))?;
        if fields.first().is_some_and(|state| state == "D") {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Replaces this process's name and its command line, as `ps` shows them.
pub fn rename(name: &CStr) -> Result<(), HostError> {
    let (action, path) = ("rename the process", "/proc/self/mem");
    nix::sys::prctl::set_name(name).during(action)?;
    let fields = stat_fields(std::process::id())?;
    let address = |index: usize| {
        let field = fields.get(index).map_or("", String::as_str);
        field.parse::<u64>().map_err(|error| HostError::new(action, error))
    };
    let (start, end) = (address(45)?, address(46)?);
    let mut line = name.to_bytes().to_vec();
    // The last byte stays the NUL that it is.
    line.resize(end.saturating_sub(start + 1) as usize, 0);
    let memory = OpenOptions::new().write(true).open(path).during_at(action, path)?;
    memory.write_all_at(&line, start).during_at(action, path)
}

/// The children of this single-threaded process, unreaped ones included.
pub fn children() -> Result<Vec<u32>, HostError> {
    let (action, path) = ("list the launcher's children", "/proc/thread-self/children");
    if let Some(list) = if_present(fs::read_to_string(path).during_at(action, path))? {
        let parse = |pid: &str| pid.parse().map_err(|error| HostError::new(action, error).at(path));
        return list.split_whitespace().map(parse).collect();
    }
    // That file is a kernel option.
    Ok(children_by_parent()?.remove(&std::process::id()).unwrap_or_default())
}

/// This process and all that descend from it.
pub fn family(head: u32) -> Result<Vec<u32>, HostError> {
    let (mut children, mut family, mut unvisited) = (children_by_parent()?, Vec::new(), vec![head]);
    while let Some(pid) = unvisited.pop() {
        unvisited.extend(children.remove(&pid).unwrap_or_default());
        family.push(pid);
    }
    Ok(family)
}

fn children_by_parent() -> Result<BTreeMap<u32, Vec<u32>>, HostError> {
    let (action, mut children) = ("list the machine's processes", BTreeMap::<_, Vec<_>>::new());
    for entry in fs::read_dir("/proc").during_at(action, "/proc")? {
        let name = entry.during_at(action, "/proc")?.file_name();
        let Ok(pid) = name.to_string_lossy().parse() else { continue };
        let fields = match stat_fields(pid) {
            // With `hidepid`, another user's process is listed and cannot be read.
            Err(error) if error.is(libc::EPERM) || error.is(libc::EACCES) => continue,
            other => other?,
        };
        if let Some(parent) = fields.get(1).and_then(|parent| parent.parse().ok()) {
            children.entry(parent).or_default().push(pid);
        }
    }
    Ok(children)
}

/// The fields of `/proc/<pid>/stat` from the state onwards, or none if there is no such process.
fn stat_fields(pid: impl std::fmt::Display) -> Result<Vec<String>, HostError> {
    let path = format!("/proc/{pid}/stat");
    let stat = match fs::read(&path).during_at("read a process's state", &path) {
        Err(error) if error.is(libc::ENOENT) || error.is(libc::ESRCH) => Vec::new(),
        other => other?,
    };
    Ok(fields_of_stat(&stat))
}

pub(crate) fn fields_of_stat(stat: &[u8]) -> Vec<String> {
    let stat = String::from_utf8_lossy(stat);
    // The command's name comes before, and may itself hold spaces and brackets.
    let fields = stat.rsplit_once(") ").map_or("", |(_, fields)| fields);
    fields.split_whitespace().map(String::from).collect()
}
