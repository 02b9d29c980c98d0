//! Step-by-step checks of this machine, as data for `tender doctor` to print.

mod confinement;
mod gpus;
mod probes;

use std::fmt::Display;

use tender_host::cgroup::DeviceControl;
use tender_launcher::LauncherCommand;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Ok,
    Warning,
    Failure,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub subject: &'static str,
    pub verdict: Verdict,
    pub detail: String,
    /// Present unless the verdict is `Ok`.
    pub remedy: Option<String>,
}

impl Check {
    fn ok(subject: &'static str, detail: impl Display) -> Self {
        Self { subject, verdict: Verdict::Ok, detail: detail.to_string(), remedy: None }
    }

    fn warning(subject: &'static str, detail: impl Display, remedy: impl Display) -> Self {
        Self {
            verdict: Verdict::Warning,
            remedy: Some(remedy.to_string()),
            ..Self::ok(subject, detail)
        }
    }

    fn failure(subject: &'static str, detail: impl Display, remedy: impl Display) -> Self {
        Self { verdict: Verdict::Failure, ..Self::warning(subject, detail, remedy) }
    }
}

/// Checks NVML, device nodes and cgroups, then runs real tasks to see that confinement holds.
/// It uses a launcher of its own in a temporary folder, and leaves nothing behind.
pub fn examine(launcher: &LauncherCommand, device_control: DeviceControl) -> Vec<Check> {
    let mut checks = gpus::examine();
    checks.extend(confinement::examine(launcher, device_control));
    checks
}
