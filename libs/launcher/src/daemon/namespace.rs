//! A task's mount namespace, in which it has a `/dev/shm` of its own.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, socketpair};
use tender_host::HostError;
use tender_host::cgroup::TaskCgroup;
use tender_host::error::During;

use super::container::{mounts, volumes};
use super::plan::Plan;
use super::sys;
use super::template::Template;
use crate::{AllocationSpec, TaskFiles, Volume};

pub(super) const SHM: &str = "/dev/shm";
const MOUNT_SHM: &str = "give the task its own /dev/shm";
const KEEP: &str = "keep the task's mount namespace";
const JOIN: &str = "enter the task's mount namespace";

/// Mounting takes root. Without cgroups Tender has said that tasks are not isolated.
pub(super) fn is_possible(cgroup: Option<&TaskCgroup>) -> bool {
    cgroup.is_some() && nix::unistd::geteuid().is_root()
}

/// Where a task's `/dev/shm` comes from.
pub(super) enum SharedMemory {
    Own {
        mem_mib: u64,
    },
    /// It is mounted at this path.
    Neighbours(PathBuf),
}

impl SharedMemory {
    pub fn of(spec: &AllocationSpec, files: &TaskFiles) -> Self {
        match spec.neighbours {
            Some(_) => Self::Neighbours(files.shm_link()),
            None => Self::Own { mem_mib: spec.confinement.limits.mem_mib },
        }
    }
}

/// Its pages count towards the memory of whoever writes them, so its size only tells programs of that.
pub(super) fn shm_size(mem_mib: u64) -> String {
    format!("size={}m", mem_mib.min(1 << 40))
}

pub(super) fn mount_shm(target: &Path, mem_mib: u64) -> Result<(), HostError> {
    let (flags, options) = (MsFlags::MS_NOSUID | MsFlags::MS_NODEV, shm_size(mem_mib));
    mount(Some("tmpfs"), target, Some("tmpfs"), flags, Some(&*options)).during_at(MOUNT_SHM, target)
}

/// Holds a task's namespace for its later steps, wherever the first one goes.
///
/// The first sends the namespace into a socket of its relay's, where it stays: the others only peek.
pub(super) struct NamespaceKeeper {
    sender: OwnedFd,
    receiver: OwnedFd,
}

impl NamespaceKeeper {
    /// `None` if the task is to stay in the host's namespace.
    pub fn new(cgroup: Option<&TaskCgroup>) -> Result<Option<Self>, HostError> {
        if !is_possible(cgroup) {
            return Ok(None);
        }
        let pair =
            socketpair(AddressFamily::Unix, SockType::Datagram, None, SockFlag::SOCK_CLOEXEC);
        pair.map(|(sender, receiver)| Some(Self { sender, receiver })).during(KEEP)
    }

    pub fn descriptors(&self) -> [RawFd; 2] {
        [self.sender.as_raw_fd(), self.receiver.as_raw_fd()]
    }

    /// Puts this process, which is still root, into its task's namespace.
    pub fn enter(
        &self,
        plan: &Plan,
        is_terminal: bool,
        template: Option<&Template>,
    ) -> Result<(), HostError> {
        if plan.joins {
            return self.join_when_made();
        }
        let (namespace, made) = match (&plan.container, template) {
            (Some(container), template) => {
                let base = match template {
                    Some(Template::Container(base)) => Some(base),
                    _ => None,
                };
                let (namespace, made) = container.create(plan, is_terminal, base)?;
                (namespace, made.map(Template::Container))
            }
            (None, Some(Template::Host { namespace, .. })) if hidden_by_shm(plan).is_empty() => {
                setns(namespace, CloneFlags::CLONE_NEWNS).during(JOIN)?;
                (namespace.try_clone().during(KEEP)?, None)
            }
            (None, _) => create(plan)?,
        };
        let (bytes, mut fds) = made.as_ref().map(Template::pack).unwrap_or_default();
        fds.push(namespace.as_raw_fd());
        sys::send_with(self.sender.as_fd(), &bytes, &fds).during(KEEP)
    }

    /// Lets the namespace of a task that has ended go. Returns the template that it was made from.
    pub fn give_up(&self, plan: &Plan) -> Result<Option<Template>, HostError> {
        let mut bytes = [0; 8];
        let fds = match sys::receive_with(self.receiver.as_fd(), &mut bytes, MsgFlags::MSG_DONTWAIT)
        {
            Err(Errno::EAGAIN) => return Ok(None),
            other => other.during(KEEP)?.1,
        };
        Ok(Template::unpack(plan, bytes, fds))
    }

    /// `None` until the task's first process has made it.
    pub fn namespace(&self) -> Result<Option<OwnedFd>, HostError> {
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
        match sys::receive_with(self.receiver.as_fd(), &mut [0], flags) {
            Err(Errno::EAGAIN) => Ok(None),
            other => Ok(other.during(JOIN)?.1.pop()),
        }
    }

    pub fn join_when_made(&self) -> Result<(), HostError> {
        let mut made = [PollFd::new(self.receiver.as_fd(), PollFlags::POLLIN)];
        poll(&mut made, PollTimeout::NONE).during(JOIN)?;
        let too_early = || HostError::new(JOIN, "it has not started yet");
        setns(self.namespace()?.ok_or_else(too_early)?, CloneFlags::CLONE_NEWNS).during(JOIN)
    }
}

/// These stay in sight even if they are in the host's /dev/shm.
fn hidden_by_shm(plan: &Plan) -> Vec<Volume> {
    let workdir = Some(&plan.workdir).filter(|dir| !dir.starts_with(&plan.sandbox));
    let hidden = workdir.into_iter().chain([&plan.sandbox]).filter(|dir| is_in_shm(dir));
    hidden.map(|dir| Volume::in_place(dir.clone(), true)).collect()
}

fn create(plan: &Plan) -> Result<(File, Option<Template>), HostError> {
    mounts::leave_the_hosts()?;
    let places = hidden_by_shm(plan);
    let hidden = volumes::detach(&places, plan.user.as_ref())?;
    match &plan.shared_memory {
        SharedMemory::Own { mem_mib } => mount_shm(SHM.as_ref(), *mem_mib)?,
        SharedMemory::Neighbours(source) => {
            let none = None::<&str>;
            mount(Some(source), SHM, none, MsFlags::MS_BIND, none).during_at(MOUNT_SHM, source)?;
        }
    }
    plan.address.map_or(Ok(()), super::hosts::cover)?;
    volumes::attach(hidden, plan.user.as_ref())?;
    let is_plain = places.is_empty() && plan.address.is_none() && plan.script.is_none();
    let template = (plan.is_in_series && is_plain).then(|| own().and_then(Template::of_host));
    Ok((own()?, template.transpose()?))
}

pub(super) fn own() -> Result<File, HostError> {
    File::open("/proc/self/ns/mnt").during(KEEP)
}

pub(super) fn is_in_shm(path: &Path) -> bool {
    path.parent().is_some_and(|parent| parent.starts_with(SHM))
}
