//! Tells a kill at a task's own memory limit from one for the lack of memory above it.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::HostError;
use crate::cgroup::dirs::Dirs;
use crate::cgroup::file;

const ACTION: &str = "find out whose memory ran out";
/// The kernel kills only over a small request, so a cgroup at its limit had come this close to it.
const SLACK_BYTES: u64 = 1 << 20;

/// Of a cgroup in which a process was killed for memory.
pub(super) fn was_at_own_limit(Dirs { memory, v2, .. }: &Dirs) -> Result<bool, HostError> {
    if *v2 {
        // `oom` is counted where the limit was, and `oom_kill` where the victim was.
        return Ok(file::keyed(ACTION, &memory.join("memory.events"), "oom")? != Some(0));
    }
    let number = |name| file::number(ACTION, &memory.join(name)).map(Option::unwrap_or_default);
    let peak = number("memory.max_usage_in_bytes")?.max(number("memory.memsw.max_usage_in_bytes")?);
    let has_reached_limit = peak + SLACK_BYTES >= number("memory.limit_in_bytes")?;
    // v1 has no such count, and cached files fill a cgroup too, so the kernel's log has the last word.
    Ok(has_reached_limit && logged_at_own_limit(memory).unwrap_or(true))
}

/// `None` if the log has no kill in this cgroup, or cannot be read, as in a container.
fn logged_at_own_limit(cgroup: &Path) -> Option<bool> {
    let tail =
        format!("/{}/{},", cgroup.parent()?.file_name()?.display(), cgroup.file_name()?.display());
    let mut options = OpenOptions::new();
    let mut log = options.read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg").ok()?;
    let (mut record, mut verdict) = ([0; 8192], None);
    loop {
        let line = match log.read(&mut record) {
            Ok(length @ 1..) => String::from_utf8_lossy(&record[..length]),
            // The oldest records were overwritten meanwhile.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => continue,
            _ => return verdict,
        };
        // As in `oom-kill:constraint=…,oom_memcg=/limit,task_memcg=/victim,task=…`.
        if let Some((cause, victim)) = line.split_once("task_memcg=")
            && cause.contains("oom-kill:")
            && victim.contains(&tail)
        {
            verdict = Some(verdict == Some(true) || cause.contains(&tail));
        }
    }
}
