//! Decides whether one GPU is fit for service, with no clock or I/O.

use std::path::{Path, PathBuf};
use std::time::Duration;

use bus_schema::Seconds;
use bus_schema::internal::Backoff;
use serde::{Deserialize, Serialize};
use tender_host::gpu::{Process, ProcessOwner, Reading, Recovery, how_to_reset};

use super::xid::{self, Class};
use super::{GpuPolicy, GpuState, Strangers};

/// How often a GPU is read.
pub(super) const PERIOD: Duration = Duration::from_secs(1);
/// Good readings in a row that bring back a GPU which vanished or hung.
pub(super) const CLEAN_READINGS: u32 = 3;
/// A process that is exiting stays on NVML's list while its memory is freed.
pub(super) const LINGER: Duration = Duration::from_secs(3);
const MAX_DOUBLINGS: u32 = 8;
/// After so long in service, earlier Xids no longer lengthen a probation.
pub(super) const FORGIVEN_AFTER: Duration = Duration::from_secs(24 * 3600);

/// What NVML cannot tell again, and so must outlive the agent.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Xids {
    /// The gravest of those for which it is out of service.
    pub(super) open: Option<u64>,
    /// How many probations it has begun lately.
    pub(super) strikes: u32,
    /// The driver has asked for a reset or a reboot, so it has had one once the driver asks no more.
    driver_asked: bool,
    /// The last count of uncorrectable ECC errors, which only a reset lowers.
    ecc_errors: u64,
    /// How many of those were contained, or cleared by an administrator.
    ecc_errors_excused: u64,
}

#[derive(Debug)]
pub(super) struct Health {
    uuid: String,
    /// The file that an administrator makes to clear the GPU.
    clearing_file: PathBuf,
    policy: GpuPolicy,
    xids: Xids,
    /// For how long it has been passing its probation, or else has been in service.
    calm: Duration,
    silence: Duration,
    /// Why NVML could not use it, and how many good readings it still owes.
    outage: Option<(String, u32)>,
    /// For so many more readings, a rise in ECC errors is the contained one that an Xid told of.
    excusing: u32,
    recovery: Option<Recovery>,
    /// A process that may not be a task, and for how long there has been one or another.
    suspect: Option<(Process, Duration)>,
    latest: Option<Reading>,
}

impl Health {
    pub(super) fn new(
        uuid: &str,
        clearing_file: PathBuf,
        policy: GpuPolicy,
        mut xids: Xids,
    ) -> Self {
        // The record may be of a release that classed Xids differently.
        xids.open.take_if(|&mut open| xid::class(open) == Class::Harmless);
        Self {
            uuid: uuid.to_owned(),
            clearing_file,
            policy,
            xids,
            calm: Duration::ZERO,
            silence: Duration::ZERO,
            outage: None,
            excusing: 0,
            recovery: None,
            suspect: None,
            latest: None,
        }
    }

    pub(super) fn on_xid(&mut self, xid: u64) {
        if xid == xid::CONTAINED_ERROR {
            self.excusing = CLEAN_READINGS;
        }
        let class = xid::class(xid);
        if class == Class::Harmless || xid == xid::RECOVERY_CHANGED && self.recovery.is_some() {
            return;
        }
        self.calm = Duration::ZERO;
        if self.xids.open.is_none() && class == Class::Probation {
            self.xids.strikes = self.xids.strikes.saturating_add(1);
        }
        // One fault often brings a burst, in which the first of the gravest says most.
        if class > self.open_class() {
            self.xids.open = Some(xid);
        }
    }

    /// An administrator vouches for the GPU. What the driver still says of it stands.
    pub(super) fn clear(&mut self) {
        self.xids.open = None;
        self.xids.strikes = 0;
        self.xids.ecc_errors_excused = self.xids.ecc_errors;
    }

    fn open_class(&self) -> Class {
        self.xids.open.map_or(Class::Harmless, xid::class)
    }

    fn has_ecc_errors(&self) -> bool {
        self.xids.ecc_errors > self.xids.ecc_errors_excused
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
            self.note_ecc_errors(count);
        }
        if let Some(recovery) = reading.recovery {
            self.note_recovery(recovery);
        }
        if let Some(processes) = &reading.processes {
            self.note_processes(processes, held);
        }
        self.latest = Some(reading);
    }

    fn note_ecc_errors(&mut self, count: u64) {
        if count < std::mem::replace(&mut self.xids.ecc_errors, count) {
            self.xids.ecc_errors_excused = 0;
            self.note_reset();
        }
        if self.excusing > 0 {
            self.excusing -= 1;
            self.xids.ecc_errors_excused = count;
        }
    }

    fn note_recovery(&mut self, recovery: Recovery) {
        self.recovery = Some(recovery);
        match recovery {
            Recovery::Reset | Recovery::Reboot => self.xids.driver_asked = true,
            Recovery::Nothing if self.xids.driver_asked => {
                self.xids.driver_asked = false;
                self.note_reset();
            }
            _ => {}
        }
    }

    /// NVML does not tell of a reset, so one is known only by what it has cleared.
    fn note_reset(&mut self) {
        if self.open_class() < Class::Reboot {
            self.xids.open = None;
        }
    }

    /// A task cannot open a GPU that it does not hold, so on an idle one no pid needs to be understood.
    fn note_processes(&mut self, processes: &[Process], held: bool) {
        let is_suspect = |process: &&Process| match process.origin {
            ProcessOwner::MpsServer => false,
            ProcessOwner::Elsewhere => true,
            ProcessOwner::Task | ProcessOwner::Unknown => !held,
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
        let is_clean = self.latest.is_some()
            && self.outage.is_none()
            && !self.has_ecc_errors()
            && self.recovery.is_none_or(|it| it == Recovery::Nothing);
        let on_probation = self.open_class() == Class::Probation;
        self.calm =
            if !is_clean || on_probation && held { Duration::ZERO } else { self.calm + time };
        // Not while a reading is overdue, which may be the start of a hang.
        if on_probation && self.calm >= self.probation() && self.silence <= 2 * PERIOD {
            self.xids.open = None;
            self.calm = Duration::ZERO;
        } else if !on_probation && self.calm >= FORGIVEN_AFTER {
            self.xids.strikes = 0;
        }
    }

    /// It doubles each time, since a GPU that fails only under load would cost a task each time.
    fn probation(&self) -> Duration {
        let first = self.policy.probation;
        let backoff = Backoff::new(first.into(), first.saturating_mul(1 << MAX_DOUBLINGS).into());
        backoff.pause(self.xids.strikes.saturating_sub(1)).into()
    }

    pub(super) fn clearing_file(&self) -> &Path {
        &self.clearing_file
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
        if let Some(damage) = self.damage() {
            return Some(damage);
        }
        let Some(latest) = &self.latest else {
            return Some("NVML has not answered for it yet".into());
        };
        if let Some(obstacle) = &latest.obstacle {
            return Some(obstacle.clone());
        }
        let stranger = self.stranger().filter(|_| self.policy.strangers == Strangers::Avoid)?;
        Some(format!("{stranger}; end that, or give the agent --allow-busy-gpus"))
    }

    /// What has gone wrong with the GPU itself, the gravest first.
    fn damage(&self) -> Option<String> {
        let (class, reset) = (self.open_class(), how_to_reset(&self.uuid));
        let reported = self.xids.open.map(|xid| format!("it reported {}", xid::describe(xid)));
        let clear = format!("`touch {}`", self.clearing_file.display());
        let advice = self.recovery.and_then(|recovery| recovery.advice(&self.uuid));
        Some(match (reported, advice) {
            (Some(reported), _) if class == Class::Reboot => {
                format!("{reported}; restart the machine, or put it back in service with {clear}")
            }
            (Some(reported), Some(advice)) => format!("{reported}, and {advice}"),
            (None, Some(advice)) => advice,
            (Some(reported), None) if class == Class::Reset => {
                format!("{reported}, and needs a reset; {reset} and then {clear}")
            }
            _ if self.has_ecc_errors() => format!("it has had an uncorrectable ECC error; {reset}"),
            (Some(reported), None) => {
                let probation = Seconds::from(self.probation());
                format!("{reported}; it returns once it has been idle and clean for {probation}")
            }
            (None, None) => return None,
        })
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

    pub(super) fn state(&self) -> GpuState {
        let reading = self.latest.as_ref().filter(|_| self.outage.is_none());
        GpuState {
            uuid: self.uuid.clone(),
            fault: self.fault(),
            utilisation: reading.and_then(|it| it.utilisation),
            is_spinning: reading.is_some_and(|it| it.is_spinning),
            mem_used_mib: reading.and_then(|it| it.mem_used_mib),
            memory_by_launch: reading.map(|it| it.memory_by_launch.clone()).unwrap_or_default(),
        }
    }
}
