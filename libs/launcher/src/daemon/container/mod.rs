//! Puts a new process, which is in its cgroup already, into its task's container.
//!
//! The runtime creates the container, and the process enters it as `runc exec` would and does the
//! rest as on the host. So the task is still the launcher's own child, and nothing of the runtime stays.
//! Every mount is in a namespace that ends with the task or its slot.

mod base;
mod bundle;
mod etc;
pub(super) mod mounts;
mod runtime;
pub(super) mod volumes;

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use nix::mount::{MntFlags, umount2};
use nix::sched::{CloneFlags, setns};
use tender_host::HostError;
use tender_host::error::{Action, Concern, During};
use tender_host::rights::as_user;

pub(super) use self::base::Base;
use super::namespace::{self, SHM, SharedMemory};
use super::plan::Plan;
use crate::{AllocationSpec, Container, TaskFiles};

const ENTER: Action = Concern::Container.action("enter the container");
const ACT_AS_USER: Action = Concern::Account.action("switch to the task's user");

pub(super) struct ContainerPlan {
    container: Container,
    files: TaskFiles,
    gpu_minors: Vec<u32>,
    extra_devices: Vec<PathBuf>,
}

impl ContainerPlan {
    pub fn of(spec: &AllocationSpec, files: &TaskFiles) -> Option<Self> {
        Some(Self {
            container: spec.container.as_deref()?.clone(),
            files: files.clone(),
            gpu_minors: spec.confinement.gpu_minors.clone(),
            extra_devices: spec.confinement.extra_devices.clone(),
        })
    }

    /// Returns the container's mount namespace, which this process is then in, and any base that
    /// it has made on the way.
    pub fn create(
        &self,
        plan: &Plan,
        is_terminal: bool,
        base: Option<&Base>,
    ) -> Result<(File, Option<Base>), HostError> {
        let user = plan.user.as_ref();
        mounts::leave_the_hosts()?;
        // Before anything else is mounted, lest a volume above the agent's folder carry it along.
        let volumes = volumes::detach(&self.container.volumes, user)?;
        let built = match base {
            Some(base) => base.enter(user).map(|()| None)?,
            None => Some(self.build(plan, is_terminal)?),
        };
        // What is the task's own goes into a copy, so that the next task can have another.
        if let (true, &SharedMemory::Own { mem_mib }) = (plan.is_in_series, &plan.shared_memory) {
            if built.is_some() {
                umount2(SHM, MntFlags::MNT_DETACH).during_at(ENTER, SHM)?;
            }
            mounts::leave_the_hosts()?;
            namespace::mount_shm(SHM.as_ref(), mem_mib)?;
        }
        volumes::attach(volumes, user)?;
        let made = built.filter(|_| plan.is_in_series);
        let made = made.map(|(namespace, layer)| Base::new(self, namespace, layer));
        Ok((namespace::own()?, made.transpose()?.flatten()))
    }

    /// Returns the namespace, which this process is then in, and the folder of its writable layer.
    fn build(&self, plan: &Plan, is_terminal: bool) -> Result<(File, File), HostError> {
        let user = plan.user.as_ref();
        let (container, bundle) = (&self.container, bundle_in(&self.files));
        DirBuilder::new().mode(0o700).create(&bundle).during_at(bundle::ACTION, &bundle)?;
        let host_settings = etc::read_host(plan.address)?;
        let layer = mounts::overlay(&container.rootfs, &bundle, user)?;
        mounts::make_mount_points(&bundle.join("rootfs"))?;
        mounts::seal_cgroups()?;
        bundle::write(self, &plan.shared_memory, &bundle, is_terminal)?;
        let namespace = runtime::create(&container.runtime, &bundle)?;
        setns(&namespace, CloneFlags::CLONE_NEWNS).during(ENTER)?;

        // From here on the image chooses where a path leads, so only the user follows one.
        as_user(user, || etc::furnish(container, &host_settings)).during(ACT_AS_USER)??;
        Ok((namespace, layer))
    }
}

/// Only root can enter it.
fn bundle_in(files: &TaskFiles) -> PathBuf {
    files.folder.join("container")
}
