//! The cgroup of a launch that is expected, which is made while the agent writes its journal.

use std::time::{Duration, Instant};

use tender_host::HostError;
use tender_host::cgroup::{Confinement, Root, TaskCgroup};
use tender_host::timings::Stopwatch;

use crate::{LaunchId, LaunchSpec};

const PATIENCE: Duration = Duration::from_secs(1);

struct Ready {
    id: LaunchId,
    confinement: Confinement,
    cgroup: TaskCgroup,
    until: Instant,
}

#[derive(Default)]
pub(super) struct NextCgroup(Option<Ready>);

impl NextCgroup {
    /// It takes the place of any that is still waiting.
    pub fn prepare(
        &mut self,
        root: &mut Root,
        id: LaunchId,
        confinement: Confinement,
    ) -> Result<(), HostError> {
        self.remove()?;
        let cgroup = root.task(id.as_str());
        // The launch will meet the same failure, and report it.
        if root.confine(&cgroup, &confinement, &mut Stopwatch::default()).is_err() {
            return remove(&cgroup);
        }
        self.0 = Some(Ready { id, confinement, cgroup, until: Instant::now() + PATIENCE });
        Ok(())
    }

    /// Whether this launch's cgroup is there already, with just these rules. It is the caller's from now on.
    pub fn take(&mut self, spec: &LaunchSpec) -> Result<bool, HostError> {
        match self.0.take_if(|ready| ready.id == spec.id) {
            Some(ready) if ready.confinement == spec.confinement() => Ok(true),
            Some(ready) => remove(&ready.cgroup).map(|()| false),
            None => Ok(false),
        }
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.0.as_ref().map(|ready| ready.until)
    }

    pub fn on_time(&mut self, now: Instant) -> Result<(), HostError> {
        if self.next_check().is_some_and(|until| until <= now) { self.remove() } else { Ok(()) }
    }

    pub fn remove(&mut self) -> Result<(), HostError> {
        self.0.take().map_or(Ok(()), |ready| remove(&ready.cgroup))
    }
}

fn remove(cgroup: &TaskCgroup) -> Result<(), HostError> {
    let busy = || HostError::new("remove a cgroup that was not used", "something was put in it");
    cgroup.remove()?.then_some(()).ok_or_else(busy)
}
