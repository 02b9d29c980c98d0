//! Decides whether one GPU is fit for service, with no clock or I/O.

use std::time::Duration;

use bus_schema::Seconds;
use serde::{Deserialize, Serialize};
use tender_host::gpu::{Origin, Process, Reading};

use super::{GpuPolicy, GpuState, Strangers};

/// How often a GPU is read.
pub(super) const PERIOD: Duration = Duration::from_secs(1);
/// A program's own doing, such as a bad address or being killed.
const APPLICATION_XIDS: [u64; 6] = [13, 31, 43, 45, 68, 109];
/// Good readings in a row that bring back a GPU which vanished or hung.
pub(super) const CLEAN_READINGS: u32 = 3;
/// A process that is exiting stays on NVML's list while its memory is freed.
pub(super) const LINGER: Duration = Duration::from_secs(3);
const MAX_DOUBLINGS: u32 = 8;
/// After so long in service, earlier Xids no longer lengthen a probation.
pub(super) const FORGIVEN_AFTER: Duration = Duration::from_secs(24 * 3600);

/// What NVML cannot tell again, and so must outlive the agent.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Xids {
    /// The one for which it is on probation.
    pub(super) open: Option<u64>,
    /// How many probations it has begun lately.
    pub(super) strikes: u32,
}

#[derive(Debug)]
pub(super) struct Health {
    policy: GpuPolicy,
    xids: Xids,
    /// For how long it has been passing its probation, or else has been in service.
    calm: Duration,
    silence: Duration,
    /// Why NVML could not use it, and how many good readings it still owes.
    outage: Option<(String, u32)>,
    has_ecc_errors: bool,
    /// A process that may not be a task, and for how long there has been one or another.
    suspect: Option<(Process, Duration)>,
    latest: Option<Reading>,
}

impl Health {
    pub(super) fn new(policy: GpuPolicy, xids: Xids) -> Self {
        Self {
            policy,
            xids,
            calm: Duration::ZERO,
            silence: Duration::ZERO,
            outage: None,
            has_ecc_errors: false,
            suspect: None,
            latest: None,
        }
    }

    pub(super) fn on_xid(&mut self, xid: u64) {
        if APPLICATION_XIDS.contains(&xid) {
            return;
        }
        self.calm = Duration::ZERO;
        // One fault often brings a burst, whose first Xid says most.
        if self.xids.open.is_none() {
            self.xids = Xids { open: Some(xid), strikes: self.xids.strikes.saturating_add(1) };
        }
    }

    /// `held` tells whether a task has any of the GPU.
    pub(super) fn on_reading(&mut self, reading: Result<Reading, String>, held: bool) {
        self.silence = Duration::ZERO;
        let reading = match reading {
            Ok(reading) => reading,
            Err(cause) => return self.outage = Some((cause, CLEAN_READINGS)),
        };
        self.outage =
            self.outage.take().filter(|it| it.1 > 1).map(|(cause, owed)| (cause, owed - 1));
        if let Some(count) = reading.uncorrectable_errors {
            self.has_ecc_errors = count > 0;
        }
        if let Some(processes) = &reading.processes {
            self.note_processes(processes, held);
        }
        self.latest = Some(reading);
    }

    /// A task cannot open a GPU that it does not hold, so on an idle one no pid needs to be understood.
    fn note_processes(&mut self, processes: &[Process], held: bool) {
        let is_suspect = |process: &&Process| match process.origin {
            Origin::MpsServer => false,
            Origin::Elsewhere => true,
            Origin::Task | Origin::Unknown => !held,
        };
        // What is there from the start is no task of ours that has just ended.
        let fresh = if self.latest.is_none() { LINGER } else { Duration::ZERO };
        let age = self.suspect.as_ref().map_or(fresh, |(_, age)| *age);
        let first = processes.iter().filter(is_suspect).min_by_key(|process| process.pid);
        self.suspect = first.map(|process| (process.clone(), age));
    }

    pub(super) fn pass(&mut self, time: Duration, held: bool) {
        // A longer gap is our own pause, in which NVML had no chance to answer.
        let time = time.min(PERIOD);
        self.silence += time;
        if self.silence >= PERIOD + self.policy.timeout {
            let timeout = Seconds::from(self.policy.timeout);
            let cause =
                format!("NVML did not answer for it within {timeout}; look for NVRM in `dmesg`");
            self.outage = Some((cause, CLEAN_READINGS));
        }
        self.suspect.iter_mut().for_each(|(_, age)| *age += time);
        let is_clean = self.latest.is_some() && self.outage.is_none() && !self.has_ecc_errors;
        let on_probation = self.xids.open.is_some();
        self.calm =
            if !is_clean || on_probation && held { Duration::ZERO } else { self.calm + time };
        // Not while a reading is overdue, which may be the start of a hang.
        if on_probation && self.calm >= self.probation() && self.silence <= 2 * PERIOD {
            (self.xids.open, self.calm) = (None, Duration::ZERO);
        } else if !on_probation && self.calm >= FORGIVEN_AFTER {
            self.xids.strikes = 0;
        }
    }

    /// It doubles each time, since a GPU that fails only under load would cost a task each time.
    fn probation(&self) -> Duration {
        let doublings = self.xids.strikes.saturating_sub(1).min(MAX_DOUBLINGS);
        self.policy.probation.saturating_mul(1 << doublings)
    }

    pub(super) fn xids(&self) -> &Xids {
        &self.xids
    }

    pub(super) fn is_checked(&self) -> bool {
        self.latest.is_some() || self.outage.is_some()
    }

    /// Its words change only when the fault does, since each change makes the agent register again.
    pub(super) fn fault(&self) -> Option<String> {
        if let Some((cause, _)) = &self.outage {
            return Some(cause.clone());
        }
        if self.has_ecc_errors {
            return Some(
                "it has had an uncorrectable ECC error; reset it, or restart the machine".into(),
            );
        }
        if let Some(xid) = self.xids.open {
            return Some(format!(
                "it reported {}; it returns once it has been idle and clean for {}",
                describe_xid(xid),
                Seconds::from(self.probation())
            ));
        }
        if self.latest.is_none() {
            return Some("NVML has not answered for it yet".into());
        }
        let stranger = self.stranger().filter(|_| self.policy.strangers == Strangers::Avoid)?;
        Some(format!("{stranger}; end that, or give the agent --allow-busy-gpus"))
    }

    /// What the operator should hear of, although the GPU is offered.
    pub(super) fn warnings(&self) -> Vec<String> {
        let stranger = self.stranger().filter(|_| self.policy.strangers == Strangers::Warn);
        let stranger = stranger.map(|stranger| format!("{stranger}, and tasks will share it"));
        stranger.into_iter().chain(self.latest.iter().flat_map(|it| it.gaps.clone())).collect()
    }

    fn stranger(&self) -> Option<String> {
        let (Process { pid, name, .. }, _) = self.suspect.as_ref().filter(|it| it.1 >= LINGER)?;
        let name = name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        Some(format!("process {pid}{name}, which Tender did not start, is using it"))
    }

    pub(super) fn state(&self, uuid: &str) -> GpuState {
        let reading = self.latest.as_ref().filter(|_| self.outage.is_none());
        GpuState {
            uuid: uuid.to_owned(),
            fault: self.fault(),
            utilisation: reading.and_then(|it| it.utilisation),
            mem_used_mib: reading.and_then(|it| it.mem_used_mib),
        }
    }
}

fn describe_xid(xid: u64) -> String {
    let meaning = match xid {
        48 | 94 | 95 | 140 => "an uncorrectable memory error",
        63 | 64 => "memory that must be retired",
        74 => "an NVLink error",
        79 => "a fall from the bus",
        92 => "many corrected memory errors",
        119 | 120 => "a firmware error",
        _ => "a hardware or driver error",
    };
    format!("Xid {xid}, {meaning}")
}
