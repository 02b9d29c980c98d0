//! Turns what a step is to run into exactly what its process will do, refusing bad input first.

use std::ffi::CString;
use std::path::PathBuf;

use bus_schema::task::ProcessSpec;
use bus_schema::v1::{SoftLimits, TerminalSize};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::Mode;
use nix::unistd::{self, Gid};
use tender_host::HostError;
use tender_host::error::{Action, Concern, During};
use tender_host::machine::{Account, LockedMemory};

use super::container::ContainerPlan;
use super::namespace::SharedMemory;
use super::script::Snapshot;
use crate::{AllocationSpec, TaskFiles};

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
    pub stdin: bool,
    pub pty: Option<TerminalSize>,
    pub script: Option<Snapshot>,
    pub locked_memory: LockedMemory,
    pub soft_limits: SoftLimits,
    pub allow_new_privileges: bool,
    pub container: Option<ContainerPlan>,
    pub shared_memory: SharedMemory,
    pub address: Option<std::net::Ipv4Addr>,
    /// It is a later step, and enters the mount namespace that another process makes.
    pub joins: bool,
    /// A later step's files for its stdout and stderr, which it writes itself.
    pub own_files: [Option<PathBuf>; 2],
    pub truncates: bool,
    /// Its mounts may serve the next task.
    pub is_in_series: bool,
    pub timed: bool,
}

impl Plan {
    pub fn new(
        allocation: &AllocationSpec,
        process: &ProcessSpec,
        files: &TaskFiles,
    ) -> Result<Self, HostError> {
        // Every field is named, so that a new option does not compile until it is dealt with.
        let ProcessSpec {
            command,
            env,
            workdir,
            umask,
            soft_limits,
            output,
            stdin,
            pty,
            // `Snapshot` sees to this one, and the relay to the next two.
            script: _,
            warning: _,
            live_output: _,
            // The agent has made the allocation's container from these.
            image: _,
            entrypoint: _,
            volumes: _,
            registry_auth: _,
        } = process;
        let Some(program) = command.first().filter(|program| !program.is_empty()) else {
            return Err(HostError::new(ACCEPT_COMMAND, "it is empty"));
        };
        if let Some(name) = env.keys().find(|name| name.is_empty() || name.contains('=')) {
            let cause = "a variable's name must not be empty or hold '='";
            return Err(HostError::new(ACCEPT_ENV, cause).with_value(format!("{name:.80}")));
        }
        let enter_workdir = Concern::Workdir.action("enter the working folder");
        for (action, path) in [(enter_workdir, workdir), (OPEN_OUTPUT, output)] {
            if path.as_ref().is_some_and(|path| path.len() >= libc::PATH_MAX as usize) {
                return Err(HostError::os(action, nix::errno::Errno::ENAMETOOLONG));
            }
        }
        let workdir = workdir.as_ref().map_or(files.sandbox.clone(), |dir| files.sandbox.join(dir));
        let search = env.get("PATH").map_or(DEFAULT_PATH, String::as_str);
        Ok(Self {
            program: format!("{program:.4096}").into(),
            argv: c_strings(ACCEPT_COMMAND, command.iter().cloned())?,
            env: c_strings(ACCEPT_ENV, env.iter().map(|(name, value)| assignment(name, value)))?,
            candidates: c_strings(ACCEPT_COMMAND, candidates(program, search))?,
            umask: Mode::from_bits_truncate(umask.unwrap_or(0o022)),
            soft_limits: soft_limits.unwrap_or_default(),
            output: output.as_ref().map(|path| workdir.join(path)),
            stdin: *stdin,
            pty: *pty,
            script: Snapshot::of(allocation, process, files)?,
            workdir,
            sandbox: files.sandbox.clone(),
            user: match &allocation.user {
                Some(user) if !already_are(user)? => Some(user.clone()),
                _ => None,
            },
            locked_memory: allocation.locked_memory,
            allow_new_privileges: allocation.allow_new_privileges && allocation.container.is_none(),
            container: ContainerPlan::of(allocation, files),
            shared_memory: SharedMemory::of(allocation, files),
            address: allocation.address,
            joins: false,
            own_files: [None, None],
            truncates: false,
            is_in_series: allocation.series_of_slot().is_some(),
            timed: allocation.timed,
        })
    }
}

/// With room for its NUL, since a large environment makes this the dearest part of a plan.
fn assignment(name: &str, value: &str) -> String {
    let mut text = String::with_capacity(name.len() + value.len() + 2);
    text.extend([name, "=", value]);
    text
}

/// Where to look for a program, given the value of `PATH`.
fn candidates(program: &str, search: &str) -> Vec<String> {
    if program.contains('/') {
        return vec![program.into()];
    }
    // An empty entry means the working folder.
    let dirs = search.split(':').take(1024).map(|dir| if dir.is_empty() { "." } else { dir });
    dirs.map(|dir| format!("{dir}/{program:.4096}")).collect()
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
