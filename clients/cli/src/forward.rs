//! Passes our stdin and our terminal's size on to one process on an agent.

use std::time::Duration;

use anyhow::{Context, Result};
use bus_schema::AgentName;
use bus_schema::v1::{Code, Resize, TerminalSize, WriteInput};
use tender_client::{Client, Error};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use crate::input::Input;
use crate::keyboard::{self, RawMode};
use crate::terminal::say;

/// With nothing to send we still write this often, which tells the agent that we are here.
const PERIOD: Duration = Duration::from_secs(2);
pub const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// After so long without an answer, Ctrl-C has to work here again.
const RAW_PATIENCE: Duration = Duration::from_secs(5);
const DETACH_KEY: u8 = 0x1d;

pub struct Target {
    pub agent: AgentName,
    pub launch: String,
    /// `None` means the task's own process.
    pub exec: Option<String>,
    pub has_terminal: bool,
    /// The end of our input, or Ctrl-], only ends the forwarding.
    pub may_detach: bool,
}

struct Forwarder<'a> {
    client: &'a Client,
    target: &'a Target,
    input: &'a mut Input,
    offset: u64,
    is_closed: bool,
    size: Option<TerminalSize>,
}

/// Returns when the process is gone, or we detach. It outlasts any outage, since whoever reads the output decides
/// when to give up.
pub async fn forward(client: &Client, target: &Target, input: &mut Input) -> Result<()> {
    let mut resized = signal(SignalKind::window_change()).context("cannot listen for signals")?;
    let mut forwarder =
        Forwarder { client, target, input, offset: 0, is_closed: false, size: None };
    let (mut raw, mut answered, mut is_cut_off) = (RawMode::default(), Instant::now(), false);
    loop {
        if target.has_terminal && !is_cut_off {
            raw.enter().context("cannot put the terminal into raw mode")?;
        }
        match forwarder.send().await {
            Ok(()) => (answered, is_cut_off) = (Instant::now(), false),
            Err(error) if error.code() == Some(Code::NotFound) => return Ok(()),
            Err(error) if error.is_transient() => {
                if target.has_terminal && !is_cut_off && answered.elapsed() > RAW_PATIENCE {
                    is_cut_off = true;
                    raw.leave();
                    say(format!("{error}; still trying, and Ctrl-C gives up")).await;
                }
                sleep(RETRY_PAUSE).await;
                continue;
            }
            Err(error) => return Err(error).context("cannot pass stdin on"),
        }
        if target.may_detach && forwarder.input.ended && forwarder.input.pending.is_empty() {
            return Ok(());
        }
        if target.has_terminal {
            raw.enter().context("cannot put the terminal into raw mode")?;
        }
        tokio::select! {
            filled = forwarder.input.fill(), if !forwarder.is_closed => filled.context("cannot read stdin")?,
            _ = resized.recv() => {}
            () = sleep(PERIOD) => {}
        }
    }
}

impl Forwarder<'_> {
    /// The size goes first, so that what is typed after a resize finds it done.
    async fn send(&mut self) -> Result<(), Error> {
        let Target { agent, launch, exec, has_terminal, may_detach } = self.target;
        if let Some(at) =
            self.input.pending.iter().position(|&key| *may_detach && key == DETACH_KEY)
        {
            self.input.pending.truncate(at);
            self.input.ended = true;
        }
        if let Some(size) =
            keyboard::size().filter(|&size| *has_terminal && Some(size) != self.size)
        {
            let mut resize = Resize::new(launch.clone(), size);
            resize.exec.clone_from(exec);
            self.client.resize(agent, &resize).await?;
            self.size = Some(size);
        }
        let mut write = WriteInput::new(launch.clone());
        write.exec = exec.clone();
        write.offset = self.offset;
        if !self.is_closed {
            write.data = self.input.pending.clone();
            write.end = self.input.ended && !may_detach;
            write.wait_ms = PERIOD.as_millis() as u64;
        }
        let taken = self.client.write_input(agent, &write).await?;
        self.input.consume(taken.offset.saturating_sub(self.offset));
        self.offset = taken.offset;
        self.is_closed = taken.closed;
        Ok(())
    }
}
