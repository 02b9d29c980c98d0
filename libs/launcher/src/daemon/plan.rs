//! Turns a launch request into exactly what the new process will do, refusing bad input first.

use std::ffi::CString;
use std::path::PathBuf;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::Mode;
use nix::unistd::{self, Gid};
use tender_host::HostError;
use tender_host::error::{Action, Concern, During};
use tender_host::machine::{Account, LockedMemory};

use super::container::ContainerPlan;
use super::namespace::SharedMemory;
use super::script::Snapshot;
use crate::{LaunchSpec, SoftLimits, TaskFiles};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const ACCEPT_COMMAND: Action = Concern::Command.action("accept the command");
const ACCEPT_ENV: Action = Concern::Command.action("accept the environment");
pub(super) const OPEN_OUTPUT: Action = Concern::OutputFile.action("open the file for its output");

/// What tasks get in place of the launcher's own settings.
pub(super) struct Inheritance {
    /// The soft and hard limits from before the launcher raised its own.
    pub open_files: (u64, u64),
}

impl Inheritance {
    pub fn capture() -> Result<Self, HostError> {
        let action = "raise the launcher's limit on open files";
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).during(action)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).during(action)?;
        Ok(Self { open_files: (soft, hard) })
    }
}

pub(super) struct Plan {
    pub program: PathBuf,
    /// Where to look for the program, in order.
    pub candidates: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub sandbox: PathBuf,
    pub workdir: PathBuf,
    /// `None` when there is nothing to change.
    pub user: Option<Account>,
    pub umask: Mode,
    pub output: Option<PathBuf>,
    pub script: Option<Snapshot>,
    pub locked_memory: LockedMemory,
    pub soft_limits: SoftLimits,
    pub allow_new_privileges: bool,
    pub container: Option<ContainerPlan>,
    pub shared_memory: SharedMemory,
    /// The process is one more in a task that runs.
    pub joins: bool,
    pub timed: bool,
}

impl Plan {
    pub fn new(spec: &LaunchSpec, files: &TaskFiles) -> Result<Self, HostError> {
        let Some(program) = spec.argv.first().filter(|program| !program.is_empty()) else {
            return Err(HostError::new(ACCEPT_COMMAND, "it is empty"));
        };
        if let Some(name) = spec.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            let cause = "a variable's name must not be empty or hold '='";
            return Err(HostError::new(ACCEPT_ENV, cause).with_value(format!("{name:.80}")));
        }
        let search = spec.env.get("PATH").map_or(DEFAULT_PATH, String::as_str);
        let candidates = match program.contains('/') {
            true => vec![program.clone()],
            // An empty entry means the working folder.
            false => search
                .split(':')
                .take(1024)
                .map(|dir| format!("{}/{program:.4096}", if dir.is_empty() { "." } else { dir }))
                .collect(),
        };
        let env = spec.env.iter().map(|(name, value)| format!("{name}={value}"));
        let workdir = spec.workdir.as_ref().map(|dir| files.sandbox.join(dir));
        let workdir = workdir.unwrap_or_else(|| files.sandbox.clone());
        if workdir.as_os_str().len() >= libc::PATH_MAX as usize {
            return Err(HostError::os(
                Concern::Workdir.action("enter the working folder"),
                nix::errno::Errno::ENAMETOOLONG,
            ));
        }
        let options = &spec.options;
        if options
            .output
            .as_ref()
            .is_some_and(|path| path.as_os_str().len() >= libc::PATH_MAX as usize)
        {
            return Err(HostError::os(OPEN_OUTPUT, nix::errno::Errno::ENAMETOOLONG));
        }
        Ok(Self {
            umask: Mode::from_bits_truncate(options.umask.unwrap_or(0o022)),
            output: options.output.as_ref().map(|path| workdir.join(path)),
            script: Snapshot::of(spec, files)?,
            locked_memory: options.locked_memory,
            soft_limits: options.soft_limits,
            shared_memory: SharedMemory::of(spec, files),
            joins: false,
            timed: options.timed,
            allow_new_privileges: options.allow_new_privileges && options.container.is_none(),
            container: ContainerPlan::of(spec, files),
            program: format!("{program:.4096}").into(),
            argv: c_strings(ACCEPT_COMMAND, spec.argv.iter().cloned())?,
            env: c_strings(ACCEPT_ENV, env)?,
            candidates: c_strings(ACCEPT_COMMAND, candidates)?,
            sandbox: files.sandbox.clone(),
            workdir,
            user: match &spec.user {
                Some(user) if !already_are(user)? => Some(user.clone()),
                _ => None,
            },
        })
    }
}

fn c_strings(
    action: Action,
    texts: impl IntoIterator<Item = String>,
) -> Result<Vec<CString>, HostError> {
    let convert =
        |text| CString::new(text).map_err(|_| HostError::new(action, "it holds a NUL byte"));
    texts.into_iter().map(convert).collect()
}

/// Only root can change its groups, and in a user namespace not even root may be able to.
fn already_are(user: &Account) -> Result<bool, HostError> {
    let uid = unistd::geteuid();
    if user.uid != uid.as_raw() || !uid.is_root() {
        return Ok(user.uid == uid.as_raw());
    }
    let mut groups = unistd::getgroups().during("list the launcher's groups")?;
    groups.push(unistd::getegid());
    let groups: Vec<_> = groups.into_iter().map(Gid::as_raw).collect();
    Ok(groups.last() == Some(&user.gid)
        && groups.iter().all(|gid| user.groups.contains(gid))
        && user.groups.iter().all(|gid| groups.contains(gid)))
}
