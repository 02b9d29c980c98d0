//! The soft limits that a task's submitter raised.

use bus_schema::v1::SoftLimits;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tender_host::HostError;
use tender_host::error::During;

/// A limit above what a login usually has was chosen, so the task gets just that. A lower one may be
/// meant for a login node, so the task keeps its own if that is higher.
pub(super) fn apply(limits: SoftLimits) -> Result<(), HostError> {
    let action = "set the task's soft limits";
    for (resource, asked, usual) in [
        (Resource::RLIMIT_NOFILE, limits.open_files, 1024),
        (Resource::RLIMIT_STACK, limits.stack_bytes, 8 << 20),
        (Resource::RLIMIT_CORE, limits.core_bytes, 0),
        // This one depends on the machine's memory, so no value shows that it was chosen.
        (Resource::RLIMIT_NPROC, limits.processes, u64::MAX),
    ] {
        let Some(asked) = asked else { continue };
        let (own, hard) = getrlimit(resource).during(action)?;
        let soft = if asked > usual { asked } else { asked.max(own) };
        setrlimit(resource, soft.min(hard), hard).during(action)?;
    }
    Ok(())
}
