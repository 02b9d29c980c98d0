//! Runs the operator's health script.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use bus_schema::{AgentName, Seconds};
use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tracing::{info, warn};

const KEPT_BYTES: usize = 4096;
/// For the last output of a script that has exited, and for a killed one to go.
const MOMENT: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct HealthScript {
    pub program: PathBuf,
    /// From the end of one run to the start of the next.
    pub interval: Duration,
    pub timeout: Duration,
}

pub(crate) struct HealthCheck {
    script: HealthScript,
    agent: AgentName,
    /// It was killed and has not gone, as `nvidia-smi` does not on a hung GPU.
    stuck: Option<Child>,
    last: Option<String>,
}

/// Kills whatever is left of a run.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        match killpg(self.0, Signal::SIGKILL) {
            Ok(()) | Err(Errno::ESRCH) => {}
            Err(errno) => warn!(%errno, "cannot kill what is left of the health script"),
        }
    }
}

impl HealthCheck {
    pub(crate) fn new(script: HealthScript, agent: AgentName) -> Self {
        Self { script, agent, stuck: None, last: None }
    }

    pub(crate) fn interval(&self) -> Duration {
        self.script.interval
    }

    /// Why the agent should be drained, if it should.
    pub(crate) async fn check(&mut self) -> Option<String> {
        let failure = self.run().await.unwrap_or_else(|error| {
            Some(format!("{} cannot be run: {error}", self.script.program.display()))
        });
        let reason = failure.map(|failure| format!("its health script {failure}"));
        match &reason {
            _ if reason == self.last => {}
            Some(reason) => warn!("agent {} is draining: {reason}", self.agent),
            None => info!("agent {} is healthy again", self.agent),
        }
        self.last.clone_from(&reason);
        reason
    }

    async fn run(&mut self) -> io::Result<Option<String>> {
        let too_slow = format!("did not end within {}", Seconds::from(self.script.timeout));
        if let Some(stuck) = &mut self.stuck
            && timeout(MOMENT, stuck.wait()).await.is_err()
        {
            return Ok(Some(too_slow));
        }
        self.stuck = None;
        let (reader, writer) = io::pipe()?;
        let mut command = Command::new(&self.script.program);
        command.env("TENDER_AGENT", self.agent.as_str()).process_group(0);
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        // Starting it waits for its file, which may be on NFS.
        let start = tokio::task::spawn_blocking(move || command.spawn());
        let mut child = start.await??;
        let group = child.id().map(|pid| Group(Pid::from_raw(pid as i32)));

        let (mut output, mut said) =
            (pipe::Receiver::from_owned_fd(OwnedFd::from(reader))?, Vec::new());
        let to_end = async {
            tokio::select! {
                status = child.wait() => status,
                heard = listen(&mut output, &mut said) => heard.and(child.wait().await),
            }
        };
        let Ok(status) = timeout(self.script.timeout, to_end).await else {
            self.stuck = Some(child);
            return Ok(Some(too_slow));
        };
        drop(group);
        timeout(MOMENT, listen(&mut output, &mut said)).await.unwrap_or(Ok(()))?;
        Ok(describe(status?, &said))
    }
}

async fn listen(output: &mut pipe::Receiver, said: &mut Vec<u8>) -> io::Result<()> {
    let mut chunk = [0; KEPT_BYTES];
    while let count @ 1.. = output.read(&mut chunk).await? {
        said.extend(&chunk[..count]);
        said.drain(..said.len().saturating_sub(KEPT_BYTES));
    }
    Ok(())
}

fn describe(status: ExitStatus, said: &[u8]) -> Option<String> {
    let how = match status.code() {
        Some(0) => return None,
        Some(code) => format!("exited with code {code}"),
        None => format!("was ended by {status}"),
    };
    let said = String::from_utf8_lossy(said);
    let last_line = said.lines().map(str::trim).rfind(|line| !line.is_empty());
    Some(match last_line {
        Some(line) => format!("{how}: {:.200}", line.replace(char::is_control, " ")),
        None => how,
    })
}
