//! A later step of a task, or a connection to one of its ports, and the caller who is attached to that.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::poll::PollFd;
use nix::sys::signal::Signal;
use tender_host::cgroup::StepCgroup;
use tender_host::{HostError, process};

use super::feed::Feed;
use super::log;
use super::member::Member;
use super::news::News;
use super::share::Share;
use super::source::Source;
use crate::daemon::step::Step;
use crate::daemon::sys::Reaped;
use crate::daemon::tmpdir;

/// A caller that says nothing for so long has gone. A step outlasts a restart of the agent or the servers.
const PERSONS_PATIENCE: Duration = Duration::from_secs(10);
const STEPS_PATIENCE: Duration = Duration::from_secs(600);
const HANG_UP_GRACE: Duration = Duration::from_secs(2);
const CLEARING_CHECK: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Step,
    Exec,
    Connection,
}

enum Caller {
    Heard(Instant),
    Gone { kill_at: Option<Instant> },
}

pub(super) struct AttachedStep {
    pub kind: Kind,
    /// Until nothing of the step is left.
    pub share: Option<Share>,
    /// There are none while it only holds its share.
    pub members: Vec<Member>,
    pub cgroup: Option<StepCgroup>,
    /// That of its own container.
    pub folder: Option<PathBuf>,
    pub news: News,
    /// Whose output is taken first, so that none keeps the others waiting.
    turn: usize,
    caller: Caller,
}

impl AttachedStep {
    pub fn new(kind: Kind, share: Option<Share>, members: Vec<Member>) -> Self {
        let (news, caller) = (News::default(), Caller::Heard(Instant::now()));
        Self { kind, share, members, cgroup: None, folder: None, news, turn: 0, caller }
    }

    fn patience(&self) -> Duration {
        if self.kind == Kind::Step { STEPS_PATIENCE } else { PERSONS_PATIENCE }
    }

    fn feeds(&self) -> impl Iterator<Item = &Feed> {
        self.members.iter().flat_map(|member| &member.feeds)
    }

    fn processes(&self) -> impl Iterator<Item = &Step> {
        self.members.iter().filter_map(|member| member.process.as_ref())
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sources = self.members.iter().flat_map(|member| &member.sources);
        let hungry = sources.filter(|_| self.news.room() > 0).filter_map(Source::poll_fd);
        hungry.chain(self.feeds().filter_map(Feed::poll_fd))
    }

    pub fn next_check(&self) -> Option<Instant> {
        let own = match self.caller {
            _ if self.cgroup.is_some() && !self.is_running() => {
                Some(Instant::now() + CLEARING_CHECK)
            }
            Caller::Heard(at) => Some(at + self.patience()),
            Caller::Gone { kill_at } => kill_at,
        };
        own.into_iter().chain(self.feeds().filter_map(Feed::next_check)).min()
    }

    /// `None` if it is too late for that.
    pub fn hear_caller(&mut self) -> Option<&mut Self> {
        let Caller::Heard(at) = &mut self.caller else { return None };
        *at = Instant::now();
        Some(self)
    }

    pub fn pump(&mut self, buffer: &mut [u8]) {
        let now = Instant::now();
        match self.caller {
            Caller::Heard(at) if now >= at + self.patience() => self.hang_up(),
            Caller::Gone { kill_at: Some(at) } if now >= at => {
                self.caller = Caller::Gone { kill_at: None };
                self.kill();
            }
            _ => {}
        }
        self.members.iter_mut().flat_map(|member| &mut member.feeds).for_each(Feed::pump);
        let is_spent = !self.members.is_empty() || matches!(self.caller, Caller::Gone { .. });
        if is_spent && !self.is_running() {
            self.clear_away().unwrap_or_else(log);
        }
        self.gather(buffer);
    }

    /// What its tasks have left behind goes before its share does.
    fn clear_away(&mut self) -> Result<(), HostError> {
        if let Some(cgroup) = self.cgroup.take()
            && !cgroup.remove()?
        {
            self.cgroup = Some(cgroup);
            return Ok(());
        }
        self.share = None;
        self.folder.take().map_or(Ok(()), |it| tmpdir::remove_in_background(&[it]).map(drop))
    }

    /// Takes as much of its tasks' output as there is room for.
    pub fn gather(&mut self, buffer: &mut [u8]) {
        let (count, mut has_more) = (self.members.len(), true);
        while std::mem::take(&mut has_more) {
            self.turn += 1;
            for task in (0..count).map(|at| (at + self.turn) % count) {
                has_more |= self.members[task].report(task as u32, &mut self.news, buffer);
            }
        }
    }

    pub fn task_with_pid(&self, pid: u32) -> Option<usize> {
        self.processes().position(|process| process.pid == pid && process.end().is_none())
    }

    pub fn on_reaped(&mut self, task: usize, reaped: Reaped) {
        if let Some(process) = &mut self.members[task].process {
            if matches!(self.caller, Caller::Gone { .. }) {
                // The last moment at which its group's number is sure to be its own.
                process.signal(Signal::SIGKILL).unwrap_or_else(log);
            }
            process.on_reaped(reaped);
            if !process.has_executed && task == 0 && self.folder.is_some() {
                // The others wait for the container that it was to make.
                self.kill();
            }
        }
    }

    /// All that its tasks have started.
    pub fn pids(&self) -> Result<Vec<u32>, HostError> {
        if let Some(cgroup) = &self.cgroup {
            return cgroup.members();
        }
        let running = self.processes().filter(|process| process.end().is_none());
        Ok(running.map(|it| process::family(it.pid)).collect::<Result<Vec<_>, _>>()?.concat())
    }

    pub fn signal_tasks(&self, signal: Signal) -> Result<(), HostError> {
        self.processes().try_for_each(|process| process.signal_leader(signal))
    }

    pub fn hang_up(&mut self) {
        self.caller = Caller::Gone { kill_at: Some(Instant::now() + HANG_UP_GRACE) };
        // Before stdin is closed, lest a cut input pass for a whole one.
        self.processes().for_each(|process| process.signal(Signal::SIGHUP).unwrap_or_else(log));
        for member in &mut self.members {
            member.feeds.iter_mut().for_each(Feed::close);
            member.sources.iter_mut().for_each(Source::close);
        }
    }

    pub fn kill(&self) {
        self.processes().for_each(|process| process.kill().unwrap_or_else(log));
    }

    fn is_running(&self) -> bool {
        self.members.iter().any(Member::is_running)
    }

    pub fn is_over(&self) -> bool {
        matches!(self.caller, Caller::Gone { .. }) && !self.is_running() && self.cgroup.is_none()
    }
}
