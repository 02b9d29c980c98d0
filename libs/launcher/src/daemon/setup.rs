//! What is made for each task beside its cgroup: its files, its pipes and its relay's socket.

use std::os::unix::net::UnixListener;

use tender_host::HostError;
use tender_host::cgroup::TaskCgroup;
use tender_host::error::During;
use tender_host::timings::Stopwatch;

use super::child::Child;
use super::namespace::NamespaceKeeper;
use super::plan::{Inheritance, Plan};
use super::relay::{self, Streams};
use super::stdio::{self, ProcessEnds};
use crate::relay::SOCKET_NAME;
use crate::{LaunchSpec, TaskFiles, wire};

pub(super) struct Setup {
    plan: Plan,
    pub keeper: Option<NamespaceKeeper>,
}

impl Setup {
    /// In a folder that was just claimed. Also returns the process's side and the relay's.
    pub fn new(
        LaunchSpec { allocation, process }: &LaunchSpec,
        files: &TaskFiles,
        cgroup: Option<&TaskCgroup>,
        watch: &mut Stopwatch,
    ) -> Result<(Self, ProcessEnds, Streams), HostError> {
        let plan = Plan::new(allocation, process, files)?;
        let output = watch.lap("sandbox.create", files.populate(plan.user.as_ref()))?;
        if let Some(script) = &plan.script {
            script.write_copy(plan.user.as_ref())?;
        }
        let (stdio, ends) = stdio::connect(&plan)?;
        // Connecting needs write permission, which our umask keeps from everyone else.
        let listener =
            wire::with_socket_path(relay::START, &files.folder, SOCKET_NAME, UnixListener::bind)?;
        listener.set_nonblocking(true).during(relay::START)?;
        let keeper = NamespaceKeeper::new(cgroup)?;
        Ok((Self { plan, keeper }, stdio, Streams { listener, ends, output }))
    }

    pub fn first_step<'a>(
        &'a self,
        cgroup: Option<&'a TaskCgroup>,
        inheritance: &'a Inheritance,
    ) -> Child<'a> {
        let (plan, keeper) = (&self.plan, self.keeper.as_ref());
        Child { plan, cgroup, step_cgroup: None, keeper, template: None, inheritance }
    }
}
