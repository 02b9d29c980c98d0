//! The signals that ask `tender run` and `tender exec` to end what they started.

use anyhow::{Context, Result};
use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// One that comes while nobody listens is kept.
pub struct Interrupts(Vec<Signal>);

impl Interrupts {
    /// SIGINT and SIGTERM, and also SIGHUP and SIGQUIT unless we were started to ignore them, as by
    /// `nohup`.
    pub fn catch() -> Result<Self> {
        let others = [SignalKind::hangup(), SignalKind::quit()];
        let kinds = [SignalKind::interrupt(), SignalKind::terminate()]
            .into_iter()
            .chain(others.into_iter().filter(|&kind| !is_ignored(kind)));
        kinds.map(signal).collect::<Result<_, _>>().map(Self).context("cannot listen for signals")
    }

    pub async fn next(&mut self) {
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

pub fn is_ignored(kind: SignalKind) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (kind.as_raw_value() - 1) & 1 == 1)
}
