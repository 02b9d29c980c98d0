//! `tender attach`.

use anyhow::{Context, Result, ensure};
use bus_schema::v1::{Code, GetJob, JobId, ReadLog, ReadScreen, Resize, Stream};
use tender_client::Client;
use tokio::time::sleep;

use crate::client::attach::{Input, RETRY_PAUSE, Target, forward, keyboard};
use crate::client::exec::patiently;
use crate::client::interrupts::Interrupts;
use crate::client::terminal::{say, write};
use crate::client::{TENDER_FAILED, connect, describe, running};

const POLL_MS: u64 = 2000;
/// Leaves the alternate screen, shows the cursor, and turns colours and the mouse's reports off.
const PLAIN_TERMINAL: &str =
    "\x1b[?1047l\x1b[?25h\x1b[0m\x1b[?1000l\x1b[?1002l\x1b[?1006l\x1b[?2004l\r\n";

pub async fn run(job: JobId) -> Result<u8> {
    let (client, mut get) = (connect().await?, GetJob::new(job));
    get.with_spec = true;
    let status = client.status(&get).await?;
    let owner = &status.job.user;
    ensure!(owner == client.user(), "job {job} belongs to {owner}, and only its owner can attach");
    ensure!(
        status.spec.is_some_and(|spec| spec.pty.is_some()),
        "job {job} has no terminal, which it gets from --pty: use `tender logs -f {job}`, or \
         `tender exec {job} --pty -- bash`"
    );
    running::await_start(&client, &status.job).await?;
    let running::Task { agent, launch, .. } = running::lowest(&client, job, None).await?;
    let target = Target { agent, launch, exec: None, has_terminal: true, may_detach: true };
    say(format!("attached to job {job}; Ctrl-] leaves it running")).await;

    let (mut input, mut interrupts) = (Input::open()?, Interrupts::catch()?);
    let feed = async {
        forward(&client, &target, &mut input).await?;
        // Otherwise the task has ended, and its last output is on its way.
        if input.ended { anyhow::Ok(()) } else { std::future::pending().await }
    };
    let has_ended = tokio::select! {
        // Raw mode comes before the first output.
        biased;
        left = feed => left.map(|()| false)?,
        () = interrupts.next() => false,
        shown = show_screen(&client, &target) => shown.map(|()| true)?,
    };
    if !has_ended {
        if std::io::IsTerminal::is_terminal(&std::io::stdout()) {
            write(Stream::Stdout, PLAIN_TERMINAL.as_bytes()).await?;
        }
        say(format!("job {job} runs on: `tender attach {job}` returns to it")).await;
        return Ok(0);
    }
    let mut get = GetJob::new(job);
    get.wait_ms = POLL_MS;
    let status = client.status(&get).await?;
    match status.job.exit_code {
        Some(0) => {}
        Some(_) => {
            say(describe::ending(&status.job, &status.failures, describe::Stderr::Omit)).await
        }
        None => say(format!("that attempt has ended, and job {job} goes on: attach again")).await,
    }
    Ok(status.job.exit_code.unwrap_or(TENDER_FAILED))
}

/// Returns when the task has ended.
async fn show_screen(client: &Client, target: &Target) -> Result<()> {
    let (mut read, mut is_first) = (ReadScreen::new(target.launch.clone()), true);
    loop {
        match client.read_screen(&target.agent, &read).await {
            Ok(chunk) => {
                write(Stream::Stdout, &chunk.data).await?;
                read.offset = chunk.offset.unwrap_or(read.offset) + chunk.data.len() as u64;
                read.wait_ms = POLL_MS;
                if std::mem::take(&mut is_first) && chunk.offset > Some(0) {
                    ask_to_redraw(client, target).await?;
                }
            }
            Err(error) if error.code() == Some(Code::NotFound) => {
                return show_rest(client, target, read.offset).await;
            }
            // Whoever passes the keys on says so.
            Err(error) if error.is_transient() => sleep(RETRY_PAUSE).await,
            Err(error) => return Err(error).context("cannot read the job's terminal"),
        }
    }
}

/// The terminal goes with the task, so its last output is read from the log.
async fn show_rest(client: &Client, target: &Target, offset: u64) -> Result<()> {
    let mut read = ReadLog::new(target.launch.clone(), Stream::Stdout);
    (read.offset, read.wait_ms) = (offset, POLL_MS);
    loop {
        let chunk = match patiently(|| client.read_log(&target.agent, &read)).await {
            Ok(chunk) => chunk,
            Err(error) => {
                say(format!("the terminal's last output may be missing: {error}")).await;
                return Ok(());
            }
        };
        write(Stream::Stdout, &chunk.data).await?;
        read.offset += chunk.data.len() as u64;
        if chunk.end || chunk.data.is_empty() {
            return Ok(());
        }
    }
}

/// The beginning of what a program has drawn is gone, but it draws all again when its window changes.
async fn ask_to_redraw(client: &Client, target: &Target) -> Result<()> {
    let Some(size) = keyboard::size() else { return Ok(()) };
    let mut other = size;
    other.rows = size.rows.saturating_add(1);
    for size in [other, size] {
        client.resize(&target.agent, &Resize::new(target.launch.clone(), size)).await?;
    }
    Ok(())
}
