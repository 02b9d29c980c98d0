//! The socket on which a launcher keeps a relay for one task after another.
//!
//! Both ends are one program, since a relay is a fork, so nothing here has to suit another release.
//! Without it a relay serves its task to the end, and exits.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};
use tender_host::HostError;
use tender_host::cgroup::TaskCgroup;
use tender_host::error::During;

use super::{BUFFER_BYTES, Gear, Task};
use crate::LaunchSpec;
use crate::daemon::sys;
use crate::files::Output;

pub(super) struct Line(OwnedFd);

pub(super) struct Assignment {
    pub spec: LaunchSpec,
    pub cgroup: Option<TaskCgroup>,
    pub gear: Gear,
    /// The new process's end.
    pub handshake: OwnedFd,
}

pub(super) enum Heard {
    Nothing,
    /// The task's process has reached exec or ended. If there is no pid, its handshake says why.
    Born(Option<u32>),
    /// From the launcher, that nothing of the task is left. From the relay, that its output is stored.
    Finished,
    HungUp,
}

impl Line {
    pub fn pair() -> Result<(Self, Self), Errno> {
        socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)
            .map(|(one, other)| (Self(one), Self(other)))
    }

    /// `None` for a large task, which a new relay has to inherit.
    pub fn encode(task: &Task) -> Result<Option<Vec<u8>>, HostError> {
        let json = serde_json::to_vec(&(task.spec, task.cgroup)).during("describe the task")?;
        Ok((json.len() <= BUFFER_BYTES).then_some(json))
    }

    /// It never blocks, and the relay gets all of it or none.
    pub fn assign(&self, task: &[u8], gear: &Gear, handshake: BorrowedFd) -> Result<(), Errno> {
        let [listener, stdout, stderr] = gear.descriptors();
        sys::send_with(self.as_fd(), task, &[listener, stdout, stderr, handshake.as_raw_fd()])
    }

    /// Blocks. `None` means that the launcher has no more for us.
    pub fn next_task(&self, buffer: &mut [u8]) -> Result<Option<Assignment>, HostError> {
        let action = "take the next task from the launcher";
        let (length, descriptors) = match sys::receive_with(self.as_fd(), buffer, MsgFlags::empty())
        {
            Ok((0, _)) | Err(Errno::ECONNRESET) => return Ok(None),
            other => other.during(action)?,
        };
        let Ok([listener, stdout, stderr, handshake]) = <[OwnedFd; 4]>::try_from(descriptors)
        else {
            return Err(HostError::new(action, "some of its descriptors are missing"));
        };
        let output = Output { stdout: stdout.into(), stderr: stderr.into() };
        let gear = Gear { listener: listener.into(), output };
        let (spec, cgroup) = serde_json::from_slice(&buffer[..length]).during(action)?;
        Ok(Some(Assignment { spec, cgroup, gear, handshake }))
    }

    /// It allocates nothing. `false` means that the other side has hung up.
    pub fn say_born(&self, pid: Option<u32>) -> Result<bool, Errno> {
        self.say(&pid.unwrap_or(0).to_ne_bytes())
    }

    pub fn say_finished(&self) -> Result<bool, Errno> {
        self.say(b"\n")
    }

    fn say(&self, word: &[u8]) -> Result<bool, Errno> {
        match send(self.0.as_raw_fd(), word, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL) {
            Err(Errno::EPIPE | Errno::ECONNRESET) => Ok(false),
            other => other.map(|_| true),
        }
    }

    pub fn listen(&self) -> Result<Heard, Errno> {
        let mut word = [0; 4];
        match recv(self.0.as_raw_fd(), &mut word, MsgFlags::MSG_DONTWAIT) {
            Ok(0) | Err(Errno::ECONNRESET) => Ok(Heard::HungUp),
            Ok(4) => Ok(Heard::Born(Some(u32::from_ne_bytes(word)).filter(|&pid| pid != 0))),
            Ok(_) => Ok(Heard::Finished),
            Err(Errno::EAGAIN) => Ok(Heard::Nothing),
            Err(errno) => Err(errno),
        }
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
