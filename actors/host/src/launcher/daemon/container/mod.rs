//! Puts a new process, which is in its cgroup already, into its task's container.
//!
//! The runtime creates the container, and the process enters it as `runc exec` would and does the
//! rest as on the host. So the task is still the launcher's own child, and nothing of the runtime stays.
//! Every mount is in a namespace that ends with the task's last process.

mod bundle;
mod etc;
mod mounts;
mod runtime;
mod volumes;

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::PathBuf;

use nix::sched::{CloneFlags, setns};

use crate::StepError;
use crate::error::During;
use crate::launcher::{Container, LaunchSpec, TaskFiles};
use crate::machine::Account;
use crate::rights::as_user;

/// Holds the number of the container's mount namespace, once that is complete.
const READY: &str = "ready";
const ENTER: &str = "enter the container";
const ACT_AS_USER: &str = "switch to the task's user";

pub(super) struct Entrance {
    container: Container,
    files: TaskFiles,
    mem_mib: u64,
    gpu_minors: Vec<u32>,
    extra_devices: Vec<PathBuf>,
    /// The process is one more in a task that runs.
    pub joins: bool,
}

impl Entrance {
    pub fn of(spec: &LaunchSpec, files: &TaskFiles) -> Option<Self> {
        Some(Self {
            container: spec.options.container.as_deref()?.clone(),
            files: files.clone(),
            mem_mib: spec.limits.mem_mib,
            gpu_minors: spec.gpu_minors.clone(),
            extra_devices: spec.options.extra_devices.clone(),
            joins: false,
        })
    }

    /// Only root can enter it.
    fn bundle(&self) -> PathBuf {
        self.files.folder.join("container")
    }

    pub fn enter(&self, user: Option<&Account>, is_terminal: bool) -> Result<(), StepError> {
        if self.joins { self.join() } else { self.create(user, is_terminal) }
    }

    fn create(&self, user: Option<&Account>, is_terminal: bool) -> Result<(), StepError> {
        let (container, bundle) = (&self.container, self.bundle());
        DirBuilder::new().mode(0o700).create(&bundle).during_at(bundle::STEP, &bundle)?;
        let ready = bundle.join(READY);
        let mut ready = File::create_new(&ready).during_at(bundle::STEP, &ready)?;
        let host_settings = etc::read_host()?;

        mounts::leave_the_hosts()?;
        // Before anything else is mounted, lest a volume above the agent's folder carry it along.
        let volumes = volumes::detach(&container.volumes, user)?;
        mounts::overlay(&container.rootfs, &bundle, user)?;
        mounts::make_mount_points(&bundle.join("rootfs"))?;
        mounts::seal_cgroups()?;
        bundle::write(self, &bundle, is_terminal)?;
        let namespace = runtime::create(&container.runtime, &bundle)?;
        setns(&namespace, CloneFlags::CLONE_NEWNS).during(ENTER)?;

        // From here on the image chooses where a path leads, so only the user follows one.
        as_user(user, || etc::furnish(container, &host_settings)).during(ACT_AS_USER)??;
        volumes::attach(volumes, user)?;
        write!(ready, "{}", namespace.metadata().during(ENTER)?.ino()).during(ENTER)
    }

    fn join(&self) -> Result<(), StepError> {
        let ready = self.bundle().join(READY);
        let expected = fs::read_to_string(&ready).during_at(ENTER, &ready)?;
        let pid = self.files.recorded_pid()?.filter(|_| !expected.is_empty());
        let pid = pid.ok_or_else(|| StepError::new(ENTER, "it has not started yet"))?;
        let path = format!("/proc/{pid}/ns/mnt");
        let namespace = File::open(&path).during_at(ENTER, &path)?;
        if namespace.metadata().during(ENTER)?.ino().to_string() != expected {
            return Err(StepError::new(ENTER, "the task's first process has left it"));
        }
        setns(&namespace, CloneFlags::CLONE_NEWNS).during(ENTER)
    }
}
