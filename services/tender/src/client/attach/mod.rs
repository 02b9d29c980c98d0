//! Gives a job that `tender run` waits for our stdin and our terminal.

use std::convert::Infallible;
use std::future::pending;
use std::io::{IsTerminal, stdin};

use anyhow::{Context, Result, ensure};
use bus_schema::v1::{Attempt, Follow, JobId, JobSpec};
use tender_client::Client;
use tokio::time::sleep;

pub use tender_cli::forward::{RETRY_PAUSE, Target, forward};
pub use tender_cli::input::{self, Input};
pub use tender_cli::keyboard;

use super::interrupts::Interrupts;
use super::terminal::say;

const POLL_MS: u64 = 2000;

pub struct Attachment {
    input: Input,
    has_terminal: bool,
}

impl Attachment {
    /// Asks in `spec` for what we will pass on. `None` if that is nothing.
    pub fn prepare(spec: &mut JobSpec) -> Result<Option<Self>> {
        if spec.array.is_some() || spec.gang.is_some() {
            return Ok(None);
        }
        let (input, has_terminal) = (Input::open()?, spec.pty.is_some());
        spec.stdin = !input.is_empty();
        spec.pty = spec.pty.map(|usual| keyboard::size().unwrap_or(usual));
        Ok((spec.stdin || has_terminal).then_some(Self { input, has_terminal }))
    }

    async fn follow(mut self, client: &Client, job: JobId) -> Result<Infallible> {
        let mut follow = Follow::new(job);
        follow.wait_ms = POLL_MS;
        let (mut latest, mut interrupts) = (None, Interrupts::catch()?);
        let has_terminal = self.has_terminal;
        loop {
            let target = latest.and_then(|attempt| self.target(attempt));
            let feed = async {
                if let Some(target) = &target {
                    self.feed(client, target).await?;
                }
                pending().await
            };
            latest = tokio::select! {
                attempt = next_change(client, &mut follow, target.as_ref()) => Some(attempt?),
                failure = feed => return failure,
                // Leaving raw mode lets a second Ctrl-C stop the wait for the job's end.
                () = interrupts.next(), if has_terminal => return pending().await,
            };
        }
    }

    fn target(&self, attempt: Attempt) -> Option<Target> {
        let (agent, launch) =
            attempt.agent.zip(attempt.launch).filter(|_| attempt.verdict.is_none())?;
        Some(Target {
            agent,
            launch,
            exec: None,
            has_terminal: self.has_terminal,
            may_detach: false,
        })
    }

    async fn feed(&mut self, client: &Client, target: &Target) -> Result<()> {
        // What was typed was meant for the attempt that was there to see.
        let is_whole = stdin().is_terminal()
            || self.input.rewind().await.context("cannot read stdin again")?;
        ensure!(
            is_whole,
            "the job is cancelled, since its next attempt could not have all its input: an \
             earlier one took more than the {} MiB of a pipe that are kept. Give it a file",
            input::MAX_KEPT_BYTES >> 20
        );
        forward(client, target, &mut self.input).await
    }
}

/// For a job whose stdin is empty.
pub async fn warn_of_unread_stdin() -> Result<()> {
    if Input::open()?.is_waiting().context("cannot look at stdin")? {
        say("there is data on stdin, which this job does not get: only `tender run` of one task \
             passes it on")
        .await;
    }
    Ok(())
}

/// Feeds each attempt of the job in turn. It returns only if that fails, and the job then cannot get
/// its input.
pub async fn attach(attachment: Option<Attachment>, client: &Client, job: JobId) -> anyhow::Error {
    let Some(attachment) = attachment else { return pending().await };
    let Err(error) = attachment.follow(client, job).await;
    error
}

/// The job's latest attempt, once that is no longer the `current` one alive.
async fn next_change(
    client: &Client,
    follow: &mut Follow,
    current: Option<&Target>,
) -> Result<Attempt> {
    let current = current.map(|target| &target.launch);
    let is_news = |it: &Attempt| it.verdict.is_some() || it.launch.as_ref() != current;
    loop {
        match client.follow(follow).await {
            Ok(mut progress) => {
                follow.cursor = Some(progress.cursor);
                match progress.attempts.pop().filter(is_news) {
                    Some(attempt) => return Ok(attempt),
                    None if progress.job.state.is_final() => return pending().await,
                    None => {}
                }
            }
            // The stream of output reports an outage.
            Err(error) if error.is_transient() => sleep(RETRY_PAUSE).await,
            Err(error) => return Err(error).context("cannot find the task to pass stdin to"),
        }
    }
}
