//! A step: one process in an allocation. This is the one way to start, signal and account for any.
//!
//! The launcher is the parent of an allocation's first step, so that the task's exit status outlives its
//! relay. The relay is the parent of the later ones, so that they outlive the launcher.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::signal::Signal;
use tender_host::{HostError, Timing, process};

use super::child::Child;
use super::handshake::{Handshake, Report};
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
    pub pid: u32,
    state: State,
    pub has_executed: bool,
    /// Of the phases before exec, if it is timed.
    pub timings: Vec<Timing>,
}

impl Step {
    /// Returns at once. Whatever might hang, such as entering a folder on NFS, happens in the new process.
    pub fn start(child: &Child) -> Result<Self, HostError> {
        let (pid, handshake) = child.spawn()?;
        Ok(Self {
            pid,
            state: State::Starting(handshake),
            has_executed: false,
            timings: Vec::new(),
        })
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
        let State::Starting(handshake) = &mut self.state else { return false };
        self.state = match handshake.report(&mut self.timings) {
            Ok(None) => return false,
            Ok(Some(Report::Executed)) => State::Running,
            Ok(Some(Report::Failed(failure))) => State::Failing(Some(failure)),
            Ok(Some(Report::DiedEarly)) => State::Failing(None),
            Err(error) => State::Failing(Some(Outcome::SetupFailed(error))),
        };
        self.has_executed = matches!(self.state, State::Running);
        self.has_executed
    }

    pub fn on_reaped(&mut self, reaped: Reaped) {
        self.check_start();
        let outcome = match &mut self.state {
            State::Ended(..) => return,
            State::Failing(failure) => failure.take().unwrap_or(reaped.outcome),
            State::Starting(_) | State::Running => reaped.outcome,
        };
        self.state = State::Ended(outcome, reaped.usage);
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
