//! A relay's life: the task that it was forked for, and then each that the launcher orders of it.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::MsgFlags;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tender_host::HostError;
use tender_host::cgroup::TaskCgroup;
use tender_host::error::During;
use tender_host::timings::Stopwatch;

use super::{BUFFER_BYTES, Relay, Streams, Task, log};
use crate::daemon::child::Child;
use crate::daemon::plan::Inheritance;
use crate::daemon::setup::Setup;
use crate::daemon::template::Template;
use crate::daemon::{handshake, sibling, sys};
use crate::{LaunchSpec, Outcome, TaskFiles, wire};

/// On the stream of a task's order, it means what [`Request::StandBy`](crate::relay::Request) does.
pub(super) const STAND_BY: u8 = 1;
/// Most tasks in a slot have ended by then, and need no such file.
const PID_RECORDED_AFTER: Duration = Duration::from_millis(100);
const ACTION: &str = "hand a task to a relay that stands by";

/// A task whose folder is claimed, and whose cgroup has every rule in force.
#[derive(Serialize, Deserialize)]
pub(in crate::daemon) struct Order<Spec = LaunchSpec, Cgroup = TaskCgroup> {
    pub spec: Spec,
    pub folder: PathBuf,
    pub cgroup: Cgroup,
}

/// `pipe` is for the new process's handshake. It never blocks. After an error the relay starts nothing.
pub(in crate::daemon) fn send_order(
    relay: &UnixStream,
    order: &Order<&LaunchSpec, &TaskCgroup>,
    pipe: OwnedFd,
) -> Result<(), HostError> {
    // The first byte carries the descriptor.
    let message = [&[0], &wire::encode(order).during(ACTION)?[..]].concat();
    sys::send_with(relay.as_fd(), &message, &[pipe.as_raw_fd()]).during(ACTION)
}

impl Relay<'_> {
    fn having_started(self, pid: u32, orders: UnixStream) -> Self {
        let unrecorded_pid = Some((pid, Instant::now() + PID_RECORDED_AFTER));
        Self { unrecorded_pid, orders: Some(orders), ..self }
    }

    /// The launcher closes that stream if the task is to leave no slot, and then uses our socket.
    pub(super) fn hear_launcher(&mut self) {
        let Some(mut orders) = self.orders.take() else { return };
        if matches!(orders.read(&mut [0]), Ok(1)) {
            self.finish();
            (self.launcher, self.stands_by, self.unrecorded_pid) = (Some(orders), true, None);
        }
    }

    pub(super) fn record_pid(&mut self, is_needed: bool) -> Result<(), HostError> {
        let due = self.unrecorded_pid.take_if(|(_, at)| is_needed || *at <= Instant::now());
        due.map_or(Ok(()), |(pid, _)| self.task.files.record_pid(pid))
    }
}

pub(super) fn serve(task: Task, parent: Pid, streams: Streams) -> Result<(), HostError> {
    let buffer = &mut vec![0; BUFFER_BYTES];
    let Some(mut launcher) = Relay::new(task, parent, streams, buffer)?.run()? else {
        return Ok(());
    };
    if !sibling::is_safe() {
        return Ok(());
    }
    launcher.set_read_timeout(None).during(ACTION)?;
    let mut template = left_by(task.first, None)?;
    while let Some((order, pipe)) = await_order(&launcher)? {
        match follow(&order, pipe, launcher, parent, task.first.inheritance, &mut template, buffer)?
        {
            Some(stream) => launcher = stream,
            None => break,
        }
    }
    Ok(())
}

/// Lets the mounts of a task that has ended go, but for those that the next may start from.
fn left_by(first: &Child, earlier: Option<Template>) -> Result<Option<Template>, HostError> {
    let made = first.keeper.map_or(Ok(None), |keeper| keeper.give_up(first.plan))?;
    let Some(mut template) = made.or(earlier) else { return Ok(None) };
    // Whatever cannot be examined is not used again.
    Ok(template.has_survived(first.plan).map_err(log).is_ok_and(|it| it).then_some(template))
}

/// `None` once the launcher has no more use for us, or has died.
fn await_order(mut launcher: &UnixStream) -> Result<Option<(Order, File)>, HostError> {
    match launcher.write_all(&[STAND_BY]) {
        Err(error) if wire::is_hangup(&error) => return Ok(None),
        other => other.during(ACTION)?,
    }
    let pipe = loop {
        match sys::receive_with(launcher.as_fd(), &mut [0], MsgFlags::empty()) {
            Err(Errno::EINTR) => {}
            Err(Errno::ECONNRESET) => return Ok(None),
            other => break other.during(ACTION)?.1.pop(),
        }
    };
    match wire::read(&mut launcher) {
        Err(error) if wire::is_hangup(&error) => Ok(None),
        order => Ok(order.during(ACTION)?.zip(pipe.map(File::from))),
    }
}

/// Starts the task and serves it to its end, as [`Relay::run`].
fn follow(
    Order { spec, folder, cgroup }: &Order,
    pipe: File,
    orders: UnixStream,
    parent: Pid,
    inheritance: &Inheritance,
    template: &mut Option<Template>,
    buffer: &mut [u8],
) -> Result<Option<UnixStream>, HostError> {
    let files = &TaskFiles::new(folder.clone());
    let refuse = |error| {
        let told = handshake::announce_failure(&pipe, &Outcome::SetupFailed(error));
        told.map(|()| None).during("say why a task cannot start")
    };
    let moved = match template {
        Some(Template::Container(base)) => base.move_to(files),
        _ => Ok(()),
    };
    let made =
        moved.and_then(|()| Setup::new(spec, files, Some(cgroup), &mut Stopwatch::default()));
    let (setup, stdio, streams) = match made {
        Ok(made) => made,
        Err(error) => return refuse(error),
    };
    let first =
        Child { template: template.as_ref(), ..setup.first_step(Some(cgroup), inheritance) };
    let relay = Relay::new(Task { spec, files, first: &first }, parent, streams, buffer);
    let (pid, relay) = match relay.and_then(|it| Ok((first.spawn_for_launcher(&stdio, &pipe)?, it)))
    {
        Ok(started) => started,
        Err(error) => return refuse(error),
    };
    drop((pipe, stdio));
    let launcher = relay.having_started(pid, orders).run()?;
    *template = left_by(&setup.first_step(Some(cgroup), inheritance), template.take())?;
    Ok(launcher)
}
