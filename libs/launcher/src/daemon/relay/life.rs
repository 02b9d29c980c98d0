//! A relay's process: its fork, and one task after another for as long as its launcher keeps it.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::Instant;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use tender_host::HostError;
use tender_host::error::{Action, Concern, During};

use super::line::{Assignment, Line};
use super::{BUFFER_BYTES, Gear, Relay, Task, log};
use crate::Outcome;
use crate::daemon::child::Child;
use crate::daemon::handshake;
use crate::daemon::namespace::NamespaceKeeper;
use crate::daemon::plan::Plan;
use crate::daemon::stdio::{self, RelayEnds};
use crate::daemon::sys;

pub(super) const START: Action = Concern::Agent.action("start the relay for the task's output");
const TELL: &str = "tell the launcher about the task";

/// What a relay keeps from one task to the next.
pub(super) struct Life {
    pub parent: Pid,
    pub exits: SignalFd,
    /// `None` if the present task is its last.
    pub line: Option<Line>,
    pub buffer: Vec<u8>,
}

/// Starts a relay for one task, whose process the launcher creates. Returns its pid.
pub(super) fn spawn_single(
    task: Task,
    gear: Gear,
    ends: RelayEnds,
    keeper: Option<&NamespaceKeeper>,
) -> Result<u32, HostError> {
    let keeper = keeper.map(NamespaceKeeper::try_clone).transpose()?;
    let of_keeper = keeper.iter().flat_map(NamespaceKeeper::descriptors);
    let own = ends.descriptors().chain(gear.descriptors()).chain(of_keeper).collect();
    spawn(own, |life| Relay::new(task, gear, ends, keeper, life, Instant::now()).run())
}

/// Starts a relay that creates this task's process, and those of the tasks that come on `line`.
pub(super) fn spawn_kept(
    first: Task,
    gear: Gear,
    handshake: OwnedFd,
    line: Line,
) -> Result<u32, HostError> {
    let own = [handshake.as_raw_fd(), line.as_fd().as_raw_fd()];
    spawn(own.into_iter().chain(gear.descriptors()).collect(), |life| {
        life.line = Some(line);
        life.create_and_serve(first, gear, handshake)?;
        while let Some(line) = &life.line
            && line.say_finished().during(TELL)?
            && let Some(Assignment { spec, cgroup, gear, handshake }) =
                line.next_task(&mut life.buffer)?
        {
            let files = first.files.beside(&spec.id);
            let (plan, cgroup) = (Plan::new(&spec, &files)?, cgroup.as_ref());
            let task = Task { spec: &spec, plan: &plan, files: &files, cgroup, ..first };
            life.create_and_serve(task, gear, handshake)?;
        }
        Ok(())
    })
}

fn spawn(
    own: Vec<RawFd>,
    live: impl FnOnce(&mut Life) -> Result<(), HostError>,
) -> Result<u32, HostError> {
    let parent = nix::unistd::getpid();
    let run = || {
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let exits = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags);
        let exits = exits.during("watch for the end of commands")?;
        live(&mut Life { parent, exits, line: None, buffer: vec![0; BUFFER_BYTES] })
    };
    sys::fork_helper(c"task-relay", own, run).during(START)
}

impl Life {
    fn create_and_serve(&mut self, task: Task, gear: Gear, pipe: OwnedFd) -> Result<(), HostError> {
        let began = Instant::now();
        let (Task { plan, cgroup, inheritance, .. }, pipe) = (task, File::from(pipe));
        let line = self.line.take().ok_or_else(|| HostError::new(TELL, "it has hung up"))?;
        let created = stdio::connect(false, None, plan).and_then(|(stdio, ends)| {
            let keeper = NamespaceKeeper::new(cgroup)?;
            let child = Child { plan, stdio: &stdio, cgroup, keeper: keeper.as_ref(), inheritance };
            // With no command there is no output to wait for, and our heap cannot be trusted.
            let leave = |pid| sys::exit_now(line.say_born(Some(pid)).map_or(1, |_| 0));
            Ok((child.spawn_sibling(&pipe, leave)?, ends, keeper))
        });
        let (pid, ends, keeper) = match created {
            Ok(created) => created,
            Err(error) => {
                handshake::announce_failure(&pipe, &Outcome::SetupFailed(error)).during(TELL)?;
                drop(pipe);
                return line.say_born(None).map(drop).during(TELL);
            }
        };
        drop(pipe);
        // The task runs now, so it is served whatever has become of the launcher.
        match line.say_born(Some(pid)).during(TELL) {
            Ok(is_heard) => self.line = is_heard.then_some(line),
            Err(error) => {
                log(error);
                drop(line);
            }
        }
        Relay::new(task, gear, ends, keeper, self, began).with_unrecorded(pid).run()
    }
}
