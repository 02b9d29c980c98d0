//! A step: one process in an allocation. This is the one way to start, signal and account for any.
//!
//! The launcher is the parent of an allocation's first step, so that the task's exit status outlives its
//! relay. The relay is the parent of the later ones, so that they outlive the launcher.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::Signal;
use tender_host::{HostError, Timing, process};

use super::child::Child;
use super::handshake::{Handshake, Report};
use super::stdio::ProcessEnds;
use super::sys::Reaped;
use crate::{Outcome, Usage};

enum State {
    /// It has not reached exec.
    Starting(Handshake),
    Running,
    /// It is exiting, and its command never ran. The cause, if it gave one, says more than its exit status.
    Failing(Option<Outcome>),
    Ended(Outcome, Usage),
}

pub(super) struct Step {
    /// It is 0 until a process that a relay creates has said what it is.
    pub pid: u32,
    state: State,
    pub has_executed: bool,
    /// Of the phases before exec, if it is timed.
    pub timings: Vec<Timing>,
}

impl Step {
    /// Returns at once. Whatever might hang, such as entering a folder on NFS, happens in the new process.
    pub fn start(child: &Child, stdio: &ProcessEnds) -> Result<Self, HostError> {
        let (pid, handshake) = child.spawn(stdio)?;
        Ok(Self { pid, ..Self::awaited(handshake) })
    }

    /// One that a relay is about to create as our child.
    pub fn awaited(handshake: Handshake) -> Self {
        let state = State::Starting(handshake);
        Self { pid: 0, state, has_executed: false, timings: Vec::new() }
    }

    /// Whether its command may be running, though we have yet to hear so.
    pub fn is_at_exec(&self) -> bool {
        matches!(&self.state, State::Starting(handshake) if handshake.is_at_exec())
    }

    /// It hangs up when [`Self::check_start`] has news.
    pub fn handshake(&self) -> Option<BorrowedFd<'_>> {
        match &self.state {
            State::Starting(handshake) => Some(handshake.as_fd()),
            _ => None,
        }
    }

    /// Tells once that its exec has succeeded. It never blocks.
    pub fn check_start(&mut self) -> bool {
        self.hear(false)
    }

    fn hear(&mut self, has_ended: bool) -> bool {
        let State::Starting(handshake) = &mut self.state else { return false };
        let report = handshake.report(has_ended, &mut self.timings);
        self.pid = handshake.pid().unwrap_or(self.pid);
        let failure = match report {
            Ok(None) => return false,
            Ok(Some(Report::Executed)) => {
                (self.state, self.has_executed) = (State::Running, true);
                return true;
            }
            Ok(Some(Report::Failed(failure))) => Some(failure),
            Ok(Some(Report::DiedEarly)) => None,
            Err(error) => Some(Outcome::SetupFailed(error)),
        };
        self.state = match self.pid {
            // There will be no exit status: it was never made, or was killed at its birth.
            0 => {
                let killed = Outcome::Signaled { signal: libc::SIGKILL };
                State::Ended(failure.unwrap_or(killed), Usage::default())
            }
            _ => State::Failing(failure),
        };
        false
    }

    /// Tells what [`Self::check_start`] would have.
    pub fn on_reaped(&mut self, reaped: Reaped) -> bool {
        let has_started = self.hear(true);
        let outcome = match &mut self.state {
            State::Ended(..) => return false,
            State::Failing(failure) => failure.take().unwrap_or(reaped.outcome),
            State::Starting(_) | State::Running => reaped.outcome,
        };
        self.state = State::Ended(outcome, reaped.usage);
        has_started
    }

    /// How it ended, and what it and the children that it waited for used.
    pub fn end(&self) -> Option<(&Outcome, Usage)> {
        match &self.state {
            State::Ended(outcome, usage) => Some((outcome, *usage)),
            _ => None,
        }
    }

    /// Signals its process group, until it is reaped and its pid may be another's.
    pub fn signal(&self, signal: Signal) -> Result<(), HostError> {
        if self.end().is_some() {
            return Ok(());
        }
        process::signal_group(self.pid, signal)
    }

    /// The same for its own process alone.
    pub fn signal_leader(&self, signal: Signal) -> Result<(), HostError> {
        if self.end().is_some() { Ok(()) } else { process::signal(self.pid, signal) }
    }

    pub fn kill(&self) -> Result<(), HostError> {
        // A very young process leads no group yet.
        self.signal_leader(Signal::SIGKILL).and(self.signal(Signal::SIGKILL))
    }
}
