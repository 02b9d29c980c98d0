//! A bar that shows how far an array is, on the last line of a terminal.

use std::convert::Infallible;
use std::io::{IsTerminal, Write, stderr, stdout};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use bus_schema::v1::{GetJob, JobId, TaskCounts};
use tender_client::Client;
use tokio::time::sleep;

const REDRAW_PERIOD: Duration = Duration::from_millis(250);
const CELLS: u64 = 20;
const ERASE_LINE: &str = "\r\x1b[K";
/// A bar that wrapped could not be erased.
const WRAP_OFF: &str = "\x1b[?7l";
const WRAP_ON: &str = "\x1b[?7h";

static IS_DRAWN: AtomicBool = AtomicBool::new(false);
static WRITERS: AtomicUsize = AtomicUsize::new(0);

/// Keeps the bar off the terminal for as long as it lives.
pub(crate) struct Hidden(());

impl Hidden {
    pub fn new() -> Self {
        WRITERS.fetch_add(1, Relaxed);
        erase();
        Self(())
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        WRITERS.fetch_sub(1, Relaxed);
    }
}

struct Bar;

impl Bar {
    fn draw(&self, tasks: &TaskCounts) {
        if WRITERS.load(Relaxed) == 0 {
            send(&format!("{ERASE_LINE}{WRAP_OFF}{}{WRAP_ON}", line(tasks)));
            IS_DRAWN.store(true, Relaxed);
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        erase();
    }
}

fn erase() {
    if IS_DRAWN.swap(false, Relaxed) {
        send(ERASE_LINE);
    }
}

fn send(text: &str) {
    // If stderr cannot be written, there is nowhere left to say so.
    drop(stderr().write_all(text.as_bytes()));
}

/// Draws until it is dropped. With stdout in a pipe, the reader may write to the terminal, so there is
/// no bar then either.
pub async fn show(client: &Client, job: JobId) -> Infallible {
    let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
    if stdout().is_terminal() && stderr().is_terminal() && !is_dumb {
        let bar = Bar;
        loop {
            match client.status(&GetJob::new(job)).await.map(|status| status.job) {
                Ok(job) if job.gang || job.tasks.total == 1 => break,
                Ok(job) => bar.draw(&job.tasks),
                // The wait that this bar accompanies meets the same error, and reports it.
                Err(_) => erase(),
            }
            sleep(REDRAW_PERIOD).await;
        }
    }
    std::future::pending().await
}

fn line(tasks: &TaskCounts) -> String {
    let TaskCounts { total, queued, running, failed, .. } = *tasks;
    let ended = total.saturating_sub(queued.saturating_add(running));
    let full = "#".repeat((ended.saturating_mul(CELLS) / total.max(1)) as usize);
    let failed = if failed > 0 { format!(", {failed} failed") } else { String::new() };
    format!(
        "[{full:-<width$}] {ended}/{total} ended, {running} running{failed}",
        width = CELLS as usize
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_fills_with_the_indexes_that_have_ended() {
        let mut tasks = TaskCounts::new();
        tasks.total = 100;
        tasks.queued = 70;
        tasks.running = 5;
        tasks.failed = 2;
        assert_eq!(line(&tasks), "[#####---------------] 25/100 ended, 5 running, 2 failed");
    }
}
