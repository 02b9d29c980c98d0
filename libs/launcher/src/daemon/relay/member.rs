//! One task of a later step, or a connection to a port, with the relay's ends of its streams.

use std::fs::File;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::time::Duration;

use tender_host::HostError;
use tender_host::error::During;
use tender_host::machine::Account;
use tender_host::rights::as_user;

use super::feed::Feed;
use super::log;
use super::news::News;
use super::source::Source;
use crate::Outcome;
use crate::daemon::stdio::RelayEnds;
use crate::daemon::step::Step;

/// On loopback, only a listener whose queue is full takes longer, and the relay has other work.
const CONNECT_PATIENCE: Duration = Duration::from_millis(20);

pub(super) struct Member {
    /// `None` for a connection.
    pub process: Option<Step>,
    /// A connection's, until the end of its input has been passed on.
    socket: Option<TcpStream>,
    /// Its stdin and its channel.
    pub feeds: [Feed; 2],
    /// Its stdout, its stderr and its channel.
    pub sources: [Source; 3],
    has_told_end: bool,
}

impl Member {
    /// `channel` is two copies of one socket.
    pub fn of_process(process: Step, ends: RelayEnds, channel: Option<(File, File)>) -> Self {
        let (to_channel, from_channel) = channel.unzip();
        Self {
            process: Some(process),
            socket: None,
            feeds: [Feed::new(ends.stdin, ends.terminal), Feed::new(to_channel, None)],
            sources: [Some(ends.stdout), ends.stderr, from_channel].map(Source::new),
            has_told_end: false,
        }
    }

    /// As the task's user, so that it reaches nothing that the task could not. `None` while the listener is busy.
    pub fn connect(user: Option<&Account>, port: u16) -> Result<Option<Self>, HostError> {
        const ACTION: &str = "connect to that port on the task's machine";
        let to = |host: IpAddr| TcpStream::connect_timeout(&(host, port).into(), CONNECT_PATIENCE);
        let connect = || {
            to(Ipv4Addr::LOCALHOST.into())
                .or_else(|first| to(Ipv6Addr::LOCALHOST.into()).or(Err(first)))
        };
        let socket = match as_user(user, connect).during(ACTION)? {
            Err(error) if error.kind() == ErrorKind::TimedOut => return Ok(None),
            other => other.during(ACTION)?,
        };
        socket.set_nonblocking(true).and(socket.set_nodelay(true)).during(ACTION)?;
        let end = || socket.try_clone().map(|it| File::from(OwnedFd::from(it))).during(ACTION);
        Ok(Some(Self {
            process: None,
            feeds: [Feed::new(Some(end()?), None), Feed::new(None, None)],
            sources: [Some(end()?), None, None].map(Source::new),
            socket: Some(socket),
            has_told_end: false,
        }))
    }

    pub fn is_running(&self) -> bool {
        self.process.as_ref().is_some_and(|process| process.end().is_none())
    }

    /// Closing our copy of a socket tells the other side nothing while its output is open.
    pub fn pass_end_on(&mut self) {
        let ended = self.socket.take_if(|_| self.feeds[0].is_over());
        if let Some(Err(error)) = ended.map(|socket| socket.shutdown(Shutdown::Write))
            && error.kind() != ErrorKind::NotConnected
        {
            log(HostError::os("end a connection", error));
        }
    }

    /// Takes some of what it has written, and once that is all, its end. Tells whether there was any.
    pub fn report(&mut self, task: u32, news: &mut News, buffer: &mut [u8]) -> bool {
        let (end, mut has_read) = (self.process.as_ref().and_then(Step::end), false);
        for (stream, source) in self.sources.iter_mut().enumerate() {
            let room @ 1.. = news.room().min(buffer.len()) else { break };
            match source.read(&mut buffer[..room]) {
                // What it left in the background may hold the pipe open for ever.
                [] if end.is_some() => source.close(),
                [] => {}
                bytes => {
                    news.add_output(task, stream, bytes);
                    has_read = true;
                }
            }
        }
        let is_drained = self.sources.iter().all(Source::is_closed);
        if is_drained && !self.is_running() && !std::mem::replace(&mut self.has_told_end, true) {
            news.add_end(task, end.map_or(Outcome::Exited { code: 0 }, |(it, _)| it.clone()));
        }
        has_read
    }
}
