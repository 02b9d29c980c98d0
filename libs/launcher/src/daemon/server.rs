//! The launcher's loop: it waits for clients, children and timers, and blocks on none of them.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{fs, mem};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use tender_host::cgroup::{Isolation, Scope};
use tender_host::error::{During, if_present};
use tender_host::{HostError, process};

use super::launches::{Launches, Shutdown};
use super::peer::Peer;
use super::sys;
use crate::wire::{self, Greeting, Request};
use crate::{Event, LaunchId};

const MAX_PEERS: usize = 8;
/// So that a flood of launches does not hold up news of exits, and the cluster can refill some slots
/// while we start others.
const LAUNCHES_PER_TURN: usize = 8;
const REQUESTS_PER_TURN: usize = 64;
const OWNER_CHECK: Duration = Duration::from_millis(100);

/// The process whose end is also ours.
pub(super) struct Owner {
    pid: u32,
    start_time: Option<String>,
}

impl Owner {
    pub fn new(pid: u32) -> Result<Self, HostError> {
        Ok(Self { pid, start_time: process::start_time(pid)? })
    }

    fn has_ended(&self) -> Result<bool, HostError> {
        Ok(self.start_time.is_none() || process::start_time(self.pid)? != self.start_time)
    }
}

/// SIGTERM and SIGINT mean shut down; SIGHUP and SIGPIPE mean nothing.
pub(super) fn take_signals() -> Result<SignalFd, HostError> {
    use Signal::{SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGTERM};
    let action = "take over the launcher's signals";
    let signals = SigSet::from_iter([SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGPIPE]);
    signals.thread_block().during(action)?;
    // If SIGCHLD came to us ignored, the kernel would throw exit statuses away.
    sys::default_signal_actions().during(action)?;
    SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC).during(action)
}

pub(super) struct Server {
    listener: UnixListener,
    socket: PathBuf,
    signals: SignalFd,
    owner: Option<Owner>,
    next_owner_check: Instant,
    isolation: Isolation,
    launches: Launches,
    peers: Vec<Peer>,
    more_requests: bool,
}

impl Server {
    pub fn new(
        listener: UnixListener,
        socket: PathBuf,
        signals: SignalFd,
        owner: Option<Owner>,
        isolation: Isolation,
        launches: Launches,
    ) -> Self {
        let (next_owner_check, peers) = (Instant::now(), Vec::new());
        let more_requests = false;
        Self {
            listener,
            socket,
            signals,
            owner,
            next_owner_check,
            isolation,
            launches,
            peers,
            more_requests,
        }
    }

    /// An error leaves tasks running, for the next launcher to adopt.
    pub fn serve(mut self) -> Result<(), HostError> {
        while !self.launches.is_finished() {
            let (ready, [has_signals, has_caller]) = self.wait()?;
            ready.iter().for_each(|id| self.launches.on_ready(id));
            if has_signals {
                self.handle_signals()?;
            }
            self.watch_owner()?;
            self.broadcast()?;
            self.handle_requests();
            self.launches.on_time(Instant::now());
            // A newcomer's snapshot already covers the events so far.
            self.broadcast()?;
            if has_caller {
                self.accept();
            }
        }
        self.close()
    }

    pub fn warn(&mut self, message: impl Display) {
        self.launches.warn(message.to_string());
    }

    /// Sleeps until there may be work, and returns the launches that have news, and whether there are
    /// signals and a new client.
    fn wait(&self) -> Result<(Vec<LaunchId>, [bool; 2]), HostError> {
        let now = Instant::now();
        let busy = self.more_requests || !self.launches.events.is_empty();
        let owner_check = self.owner.as_ref().map(|_| self.next_owner_check);
        let wake = [busy.then_some(now), self.launches.next_check(), owner_check];
        let timeout = wake.into_iter().flatten().min().map(|at| {
            let millis = at.saturating_duration_since(now).as_micros().div_ceil(1000);
            u16::try_from(millis).unwrap_or(u16::MAX)
        });

        let ours = [self.signals.as_fd(), self.listener.as_fd()];
        let mut fds: Vec<_> = (self.launches.awaited().map(|(_, fd)| fd))
            .chain(ours.map(|fd| PollFd::new(fd, PollFlags::POLLIN)))
            .chain(self.peers.iter().map(Peer::poll_fd))
            .collect();
        match poll(&mut fds, PollTimeout::from(timeout)) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(HostError::os("wait for work", errno)),
        }
        let ready = self.launches.awaited().zip(&fds).filter(|(_, fd)| fd.any() == Some(true));
        let first_of_ours = fds.len() - self.peers.len() - ours.len();
        let of_ours = [0, 1].map(|at| fds[first_of_ours + at].any() != Some(false));
        Ok((ready.map(|((id, _), _)| id.clone()).collect(), of_ours))
    }

    fn handle_signals(&mut self) -> Result<(), HostError> {
        while let Some(signal) = self.signals.read_signal().during("read a signal")? {
            match (signal.ssi_signo as i32, signal.ssi_pid) {
                (libc::SIGTERM, 1) => self.launches.on_shutdown(Shutdown::ByServiceManager),
                (libc::SIGTERM, _) => self.launches.on_shutdown(Shutdown::Gracefully),
                (libc::SIGINT, _) => self.launches.on_shutdown(Shutdown::AtOnce),
                _ => {}
            }
        }
        // A task that sheds orphans without pause must not keep us here.
        for _ in 0..1024 {
            let Some(reaped) = sys::reap().during("collect an exit status")? else { return Ok(()) };
            self.launches.on_reaped(reaped);
        }
        nix::sys::signal::raise(Signal::SIGCHLD).during("put off collecting exit statuses")
    }

    fn watch_owner(&mut self) -> Result<(), HostError> {
        let now = Instant::now();
        if now >= self.next_owner_check {
            self.next_owner_check = now + OWNER_CHECK;
            if self.owner_has_ended()? {
                self.launches.on_shutdown(Shutdown::AtOnce);
            }
        }
        Ok(())
    }

    fn owner_has_ended(&self) -> Result<bool, HostError> {
        self.owner.as_ref().map_or(Ok(false), Owner::has_ended)
    }

    fn handle_requests(&mut self) {
        self.more_requests = false;
        self.for_each_peer(|server, peer| {
            let mut launches = 0;
            for _ in 0..REQUESTS_PER_TURN {
                match peer.next_request()? {
                    Some(Request::Launch(mut spec)) => {
                        server.launches.on_launch(&mut spec);
                        launches += 1;
                    }
                    Some(Request::Kill { id, grace, is_preempted }) => {
                        server.launches.on_kill(&id, grace, is_preempted)
                    }
                    Some(Request::Extend { id, left }) => server.launches.on_extend(&id, left),
                    Some(Request::Release { id }) => server.launches.on_release(&id),
                    Some(Request::Shutdown) => server.launches.on_shutdown(Shutdown::AtOnce),
                    None => return Ok(()),
                }
                if launches == LAUNCHES_PER_TURN {
                    break;
                }
            }
            server.more_requests = true;
            Ok(())
        });
    }

    fn broadcast(&mut self) -> Result<(), HostError> {
        let mut frames = Vec::new();
        for mut event in mem::take(&mut self.launches.events) {
            // The log keeps warnings for when no agent is listening.
            if let Event::Warning { message } = &mut event
                && let Err(error) = writeln!(io::stderr(), "launcher: {message}")
            {
                message.push_str(&format!(" (and the launcher's log is failing: {error})"));
            }
            frames.extend(wire::encode(&event).during("encode an event")?);
        }
        self.for_each_peer(|_, peer| peer.send(&frames));
        Ok(())
    }

    fn for_each_peer(&mut self, mut act: impl FnMut(&mut Self, &mut Peer) -> io::Result<()>) {
        for mut peer in mem::take(&mut self.peers) {
            match act(self, &mut peer) {
                Ok(()) if peer.gone => {}
                Ok(()) => self.peers.push(peer),
                Err(error) => self.warn(format!("dropped a client: {:.500}", error.to_string())),
            }
        }
    }

    fn accept(&mut self) {
        match self.listener.accept().and_then(|(stream, _)| self.greet(stream)) {
            Ok(peer) => {
                // The newest is the likeliest to be the live agent.
                if self.peers.len() == MAX_PEERS {
                    self.peers.remove(0);
                    self.warn(format!("dropped the oldest of {MAX_PEERS} clients for a new one"));
                }
                self.peers.push(peer);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => {
                self.warn(HostError::os("accept a client", error));
                // The client is still queued, and without a pause we would spin on it.
                std::thread::sleep(OWNER_CHECK);
            }
        }
    }

    fn greet(&self, stream: UnixStream) -> io::Result<Peer> {
        let snapshot = self.launches.snapshot();
        let mut frames = wire::encode(&Greeting {
            launcher_pid: std::process::id(),
            isolation: self.isolation.clone(),
            launches: snapshot.len(),
            revision: wire::REVISION,
        })?;
        for known in &snapshot {
            frames.extend(wire::encode(known)?);
        }
        Peer::new(stream, frames)
    }

    /// Clients are parted from last, so the end of their stream means that the clean-up is done.
    fn close(mut self) -> Result<(), HostError> {
        let unlinked = fs::remove_file(&self.socket).during_at("remove the socket", &self.socket);
        let mut results = vec![if_present(unlinked).map(drop)];
        results.extend(self.launches.record_endings());
        results.extend(self.launches.remove_what_tasks_left());
        results.push(self.launches.remove_root());
        if self.owner_has_ended()? {
            results.push(Scope::leave_abandoned());
        }
        for error in results.into_iter().filter_map(Result::err) {
            self.warn(error);
        }
        self.broadcast()?;
        self.peers.into_iter().try_for_each(Peer::part).during("send the last events")
    }
}
