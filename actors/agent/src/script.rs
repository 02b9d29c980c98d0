//! Runs one of the operator's scripts.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use bus_schema::Seconds;
use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tracing::warn;

const KEPT_BYTES: usize = 4096;
/// For the last output of a script that has exited, and for a killed one to go.
const MOMENT: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Script {
    pub program: PathBuf,
    pub timeout: Duration,
}

/// A run that was killed and has not gone, as `nvidia-smi` does not on a hung GPU.
#[derive(Default)]
pub(crate) struct Stuck(Option<Child>);

/// Kills whatever is left of a run.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        match killpg(self.0, Signal::SIGKILL) {
            Ok(()) | Err(Errno::ESRCH) => {}
            Err(errno) => warn!(%errno, "cannot kill what is left of a script"),
        }
    }
}

impl Script {
    /// How it failed, if it did. While an earlier run is `stuck`, no other is begun.
    pub(crate) async fn run(&self, env: &[(&str, String)], stuck: &mut Stuck) -> Option<String> {
        let ran = self.try_run(env, stuck).await;
        ran.unwrap_or_else(|it| Some(format!("{} cannot be run: {it}", self.program.display())))
    }

    async fn try_run(
        &self,
        env: &[(&str, String)],
        stuck: &mut Stuck,
    ) -> io::Result<Option<String>> {
        let too_slow = format!("did not end within {}", Seconds::from(self.timeout));
        if let Some(stuck) = &mut stuck.0
            && timeout(MOMENT, stuck.wait()).await.is_err()
        {
            return Ok(Some(too_slow));
        }
        stuck.0 = None;
        let (reader, writer) = io::pipe()?;
        let mut command = Command::new(&self.program);
        command.envs(env.iter().cloned()).process_group(0);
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
        let Ok(status) = timeout(self.timeout, to_end).await else {
            stuck.0 = Some(child);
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
