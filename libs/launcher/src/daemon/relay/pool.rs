//! The launcher's relays. A fork costs more than all else that a relay does for a short task, so one
//! that is done waits for the next.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use tender_host::error::During;
use tender_host::{HostError, process};

use super::life::{self, START};
use super::line::{Heard, Line};
use super::{Gear, Task};
use crate::LaunchId;
use crate::daemon::handshake::Handshake;
use crate::daemon::namespace::NamespaceKeeper;
use crate::daemon::stdio::RelayEnds;
use crate::daemon::vfork;
use crate::files::Output;

const MAX_LINES: u64 = 256;
/// Then all go but one, which is kept for the next task to start without delay.
const MAX_IDLE: Duration = Duration::from_secs(2);

struct Kept {
    pid: u32,
    line: Line,
    /// Of its task, or of its idleness.
    since: Instant,
}

/// What became of a relay's try to create a task's process.
pub(in crate::daemon) enum Birth {
    /// If there is no pid, the handshake says why.
    Told(Option<u32>, Handshake),
    /// The relay has died, perhaps after it had created the process.
    Unknown,
}

pub(in crate::daemon) struct Relays {
    /// Every relay that has not been reaped, and its task if it has one.
    tasks: BTreeMap<u32, Option<LaunchId>>,
    /// The longest idle first.
    idle: VecDeque<Kept>,
    creating: BTreeMap<LaunchId, (Kept, Handshake)>,
    serving: BTreeMap<LaunchId, Kept>,
    /// Told that their tasks have ended.
    finishing: BTreeMap<LaunchId, Kept>,
    max_lines: usize,
}

impl Relays {
    pub fn new(max_open_files: u64) -> Self {
        Self {
            tasks: BTreeMap::new(),
            idle: VecDeque::new(),
            creating: BTreeMap::new(),
            serving: BTreeMap::new(),
            finishing: BTreeMap::new(),
            max_lines: (max_open_files / 16).min(MAX_LINES) as usize,
        }
    }

    /// How many descriptors they cost the launcher.
    pub fn descriptors(&self) -> usize {
        self.lines() + self.creating.len()
    }

    fn lines(&self) -> usize {
        self.idle.len() + self.creating.len() + self.serving.len() + self.finishing.len()
    }

    /// Starts a relay for this task alone, whose process the caller then creates.
    pub fn start_single(
        &mut self,
        task: Task,
        ends: RelayEnds,
        keeper: Option<&NamespaceKeeper>,
        output: Output,
    ) -> Result<(), HostError> {
        let pid = life::spawn_single(task, Gear::new(task.files, output)?, ends, keeper)?;
        self.tasks.insert(pid, Some(task.spec.id.clone()));
        Ok(())
    }

    /// Whether [`Self::delegate`] may follow. A relay sleeps until the process has reached exec and
    /// shares its memory meanwhile, so it must have little to do on the way and no input to wait for.
    pub fn can_take(&mut self, Task { spec, plan, cgroup, .. }: Task) -> bool {
        let has_input = spec.options.stdin || spec.options.pty.is_some();
        let is_plain = !has_input
            && plan.container.is_none()
            && plan.output.is_none()
            && plan.script.is_none();
        // With no cgroup, a child whose pid is not known yet would be killed as an orphan.
        is_plain
            && cgroup.is_some()
            && vfork::is_usable(plan.user.is_some())
            && (!self.idle.is_empty() || self.make_room())
    }

    /// Has a relay create the task's process. [`Self::birth`] tells how that went.
    pub fn delegate(&mut self, task: Task, output: Output) -> Result<(), HostError> {
        let (gear, (handshake, pipe)) = (Gear::new(task.files, output)?, Handshake::new()?);
        let (pid, line) = match self.pass_to_idle(&task, &gear, pipe.as_fd())? {
            Some(Kept { pid, line, .. }) => (pid, line),
            None => {
                // It takes the place of any that is idle and could not serve.
                self.idle.pop_front();
                let (ours, theirs) = Line::pair().during(START)?;
                (life::spawn_kept(task, gear, pipe, theirs)?, ours)
            }
        };
        let (id, since) = (&task.spec.id, Instant::now());
        self.tasks.insert(pid, Some(id.clone()));
        self.creating.insert(id.clone(), (Kept { pid, line, since }, handshake));
        Ok(())
    }

    pub fn is_creating(&self) -> bool {
        !self.creating.is_empty()
    }

    /// `None` while there is no news. After an error the birth is unknown.
    pub fn birth(&mut self, id: &LaunchId) -> Result<Option<Birth>, HostError> {
        let Some((relay, handshake)) = self.creating.remove(id) else { return Ok(None) };
        Ok(match relay.line.listen().during("hear from the task's relay")? {
            Heard::Nothing => {
                self.creating.insert(id.clone(), (relay, handshake));
                None
            }
            Heard::Born(pid) => {
                self.serving.insert(id.clone(), relay);
                Some(Birth::Told(pid, handshake))
            }
            Heard::Finished | Heard::HungUp => Some(Birth::Unknown),
        })
    }

    fn pass_to_idle(
        &mut self,
        task: &Task,
        gear: &Gear,
        handshake: BorrowedFd,
    ) -> Result<Option<Kept>, HostError> {
        let Some(task) = Line::encode(task)? else { return Ok(None) };
        let Some(relay) = self.idle.pop_back() else { return Ok(None) };
        match relay.line.assign(&task, gear, handshake) {
            Ok(()) => Ok(Some(relay)),
            // It was killed, or this kernel's limits on a message are low. A new relay will do.
            Err(Errno::EPIPE | Errno::ECONNRESET | Errno::EMSGSIZE | Errno::ETOOMANYREFS) => {
                Ok(None)
            }
            Err(errno) => Err(HostError::os(START, errno)),
        }
    }

    /// The task that has run longest is the least likely to free its relay soon.
    fn make_room(&mut self) -> bool {
        if self.lines() >= self.max_lines {
            let oldest = self.serving.iter().min_by_key(|(_, relay)| relay.since);
            if let Some(id) = oldest.map(|(id, _)| id.clone()) {
                self.serving.remove(&id);
            }
        }
        self.lines() < self.max_lines
    }

    /// Tells an ended task's relay so, and whether it has stored the output. `None` means that there
    /// is no line to it, or none any more.
    pub(super) fn finish(&mut self, id: &LaunchId, now: Instant) -> Result<Option<bool>, Errno> {
        let (relay, heard) = if let Some(relay) = self.serving.remove(id) {
            let heard = if relay.line.say_finished()? { Heard::Nothing } else { Heard::HungUp };
            (relay, heard)
        } else if let Some(relay) = self.finishing.remove(id) {
            let heard = relay.line.listen()?;
            (relay, heard)
        } else {
            return Ok(None);
        };
        Ok(match heard {
            Heard::Nothing => {
                self.finishing.insert(id.clone(), relay);
                Some(false)
            }
            Heard::Finished => {
                self.tasks.entry(relay.pid).and_modify(|task| *task = None);
                self.idle.push_back(Kept { since: now, ..relay });
                Some(true)
            }
            Heard::Born(_) | Heard::HungUp => None,
        })
    }

    /// One that has not answered by the end of its launch gets no other.
    pub fn give_up(&mut self, id: &LaunchId) {
        self.finishing.remove(id);
    }

    /// Each is readable once its launch can advance.
    pub fn awaited(&self) -> impl Iterator<Item = (&LaunchId, BorrowedFd<'_>)> {
        let creating = self.creating.iter().map(|(id, (relay, _))| (id, relay));
        creating.chain(&self.finishing).map(|(id, relay)| (id, relay.line.as_fd()))
    }

    /// `None` if that was no relay, and otherwise its task if it had one.
    pub fn on_reaped(&mut self, pid: u32) -> Option<Option<LaunchId>> {
        let task = self.tasks.remove(&pid)?;
        self.idle.retain(|relay| relay.pid != pid);
        Some(task)
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.idle.front().filter(|_| self.idle.len() > 1).map(|relay| relay.since + MAX_IDLE)
    }

    pub fn on_time(&mut self, now: Instant) {
        while self.next_check().is_some_and(|due| due <= now) {
            self.idle.pop_front();
        }
    }

    /// They exit once their lines are closed.
    pub fn let_idle_go(&mut self) {
        self.idle.clear();
    }

    /// Ends those with no task, so that none is in the launcher's cgroup once it has gone.
    pub fn dismiss(&mut self) -> Result<(), HostError> {
        self.idle.clear();
        self.tasks.extract_if(.., |_, task| task.is_none()).try_for_each(|(pid, _)| {
            process::signal(pid, Signal::SIGKILL)?;
            waitpid(Pid::from_raw(pid as i32), None).map(drop).during("end an idle relay")
        })
    }
}
