//! Whether tasks use the GPUs that they hold, and whether they get anywhere.

use bus_schema::internal::{GpuUse, LaunchId, Time};
use bus_schema::task::TaskResult;
use bus_schema::v1::{Posture, Standstill};
use bus_schema::{Milli, Seconds};
use tender_host::process::Signs;

use super::{Agent, Live, Stage};
use crate::GpuState;

/// A shorter pause is neither idleness nor a standstill.
const NOTED_AFTER: Seconds = Seconds::new(30);
const JUDGE_EVERY: Seconds = Seconds::new(5);
/// A figure that only grows is sent again once it is out by a tenth, within these bounds.
const REPEAT_EVERY: [Seconds; 2] = [Seconds::new(10), Seconds::new(600)];
const QUIET_BELOW_PERCENT: u8 = 5;
/// Of one CPU.
const CPU_WORKS_FROM_PERCENT: u64 = 5;
/// More than libraries' housekeeping takes.
const IO_WORKS_FROM_BYTES_PER_SECOND: u64 = 64 << 10;

/// What one GPU has been doing.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct GpuActivity {
    /// `None` while it is busy, or has no reading.
    quiet_since: Option<Time>,
    /// When it last did more than spin. `None` while it does, or has no reading.
    worked_at: Option<Time>,
}

/// A task's counters and its processes' states at one moment.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Vitals {
    pub cpu_time: Seconds,
    pub output_bytes: u64,
    pub signs: Signs,
}

#[derive(Debug, Default)]
pub(super) struct TaskActivity {
    /// When its staging was over, such as the pull of its image.
    pub began: Time,
    /// The GPU time of idle stretches that are over.
    idle_ms: u64,
    vitals: Option<(Time, Vitals)>,
    still: Option<(Posture, Time)>,
    /// What its statuses say, and since when.
    told: Told,
    told_at: Time,
}

#[derive(Debug, Default, Clone, PartialEq)]
struct Told {
    gpu_idle: Option<Seconds>,
    idle: Option<Seconds>,
    standstill: Option<Standstill>,
}

impl Told {
    fn kind(&self) -> (bool, Option<&Posture>) {
        (self.idle.is_some(), self.standstill.as_ref().map(|it| &it.posture))
    }
}

impl TaskActivity {
    pub(super) fn tell(&self, result: &mut TaskResult) {
        let Told { gpu_idle, idle, standstill } = self.told.clone();
        (result.gpu_idle_secs, result.idle_secs, result.standstill) = (gpu_idle, idle, standstill);
    }
}

impl Live {
    fn idle_on(&self, gpu: GpuActivity, now: Time) -> Option<Seconds> {
        let idle = now.since(gpu.quiet_since?.max(self.activity.began));
        (idle >= NOTED_AFTER && self.stage != Stage::Staging).then_some(idle)
    }

    fn gpu_ms(&self, time: Seconds) -> u64 {
        time.as_millis() * self.allocation.resources.gpus.min(Milli::ONE).0 / Milli::ONE.0
    }
}

impl Agent {
    pub(super) fn note_activity(&mut self, states: &[GpuState]) {
        let now = self.now;
        self.gpu_activity.resize(states.len(), GpuActivity::default());
        let gpus = self.settings.machine.gpus.iter().zip(&mut self.gpu_activity);
        for ((gpu, activity), state) in gpus.zip(states) {
            let is_quiet = state.utilisation.is_some_and(|it| it < QUIET_BELOW_PERCENT);
            if !is_quiet && activity.quiet_since.is_some() {
                for live in
                    self.live.values_mut().filter(|it| it.allocation.gpus.contains(&gpu.uuid))
                {
                    live.activity.idle_ms +=
                        live.idle_on(*activity, now).map_or(0, |it| live.gpu_ms(it));
                }
            }
            activity.quiet_since = is_quiet.then(|| activity.quiet_since.unwrap_or(now));
            activity.worked_at =
                (is_quiet || state.is_spinning).then(|| activity.worked_at.unwrap_or(now));
        }
    }

    fn activity_of<'a>(&'a self, live: &'a Live) -> impl Iterator<Item = GpuActivity> + Clone + 'a {
        let gpus = self.settings.machine.gpus.iter().zip(&self.gpu_activity);
        gpus.filter(|(gpu, _)| live.allocation.gpus.contains(&gpu.uuid)).map(|(_, it)| *it)
    }

    /// The GPU time that it has held and not used.
    pub(super) fn gpu_idle_time(&self, live: &Live) -> Option<Seconds> {
        let open = self.activity_of(live).filter_map(|gpu| live.idle_on(gpu, self.now));
        let millis = live.activity.idle_ms + open.map(|it| live.gpu_ms(it)).sum::<u64>();
        (millis > 0).then(|| Seconds::from_millis(millis))
    }

    /// The latest readings, each with how long its holders have left the GPU idle.
    pub(super) fn gpu_use_with_idleness(&self) -> Vec<GpuUse> {
        let gpus = self.settings.machine.gpus.iter().zip(&self.gpu_activity);
        let with_idleness = gpus.zip(&self.gpu_use).map(|((gpu, &activity), &reading)| {
            let holders = self.live.values().take_while(|_| activity.quiet_since.is_some());
            let holders = holders.filter(|live| live.allocation.gpus.contains(&gpu.uuid));
            let running = |live: &Live| {
                live.idle_on(activity, self.now).filter(|_| live.stage == Stage::Running)
            };
            let idle = holders.map(running).min().flatten().unwrap_or_default();
            GpuUse {
                idle_secs: u32::try_from(idle.as_millis() / 1000).unwrap_or(u32::MAX),
                ..reading
            }
        });
        with_idleness.collect()
    }

    /// `None` is for a task that could not be measured, of which nothing is then said.
    pub(super) fn on_vitals(&mut self, launch: LaunchId, vitals: Option<Vitals>) {
        let Some(live) = self.live.get(&launch) else { return };
        let found = live.activity.vitals.zip(vitals).and_then(|((then, before), now)| {
            let is_shared = !live.allocation.resources.gpus.is_whole();
            Some((
                posture(self.activity_of(live), is_shared, (then, before), (self.now, now))?,
                then,
            ))
        });
        let Some(Live { activity, .. }) = self.live.get_mut(&launch) else { return };
        let began = activity.still.take().map(|(_, since)| since);
        activity.still = found.map(|(posture, then)| (posture, began.unwrap_or(then)));
        activity.vitals = vitals.map(|it| (self.now, it));
    }

    pub(super) fn report_activity(&mut self) {
        if self.gpu_activity.is_empty() || self.now < self.activity_judged + JUDGE_EVERY {
            return;
        }
        self.activity_judged = self.now;
        let running = self
            .live
            .values()
            .filter(|it| it.stage == Stage::Running && !it.allocation.gpus.is_empty());
        let news = running.filter_map(|live| Some((live.allocation.launch, self.news_of(live)?)));
        for (launch, told) in Vec::from_iter(news) {
            if let Some(Live { activity, .. }) = self.live.get_mut(&launch) {
                (activity.told, activity.told_at) = (told, self.now);
            }
            self.report(launch);
        }
    }

    fn news_of(&self, live: &Live) -> Option<Told> {
        let TaskActivity { still, vitals, told, told_at, .. } = &live.activity;
        // Only as far as it has been seen to last.
        let standstill = still
            .clone()
            .zip(*vitals)
            .map(|((posture, since), (seen, _))| Standstill::new(posture, seen.since(since)));
        let now = Told {
            gpu_idle: self.gpu_idle_time(live),
            idle: self.activity_of(live).map(|gpu| live.idle_on(gpu, self.now)).min().flatten(),
            standstill: standstill.filter(|it| it.secs >= NOTED_AFTER),
        };
        let shortest =
            told.standstill.as_ref().map(|it| it.secs).into_iter().chain(told.idle).min();
        let tenth =
            Seconds::from_millis(shortest.unwrap_or(self.now.since(live.since)).as_millis() / 10);
        let is_due = self.now >= *told_at + tenth.clamp(REPEAT_EVERY[0], REPEAT_EVERY[1]);
        (now.kind() != told.kind() || (is_due && now != *told)).then_some(now)
    }
}

/// What a task did between two moments, unless anything shows that it got on.
fn posture(
    mut gpus: impl Iterator<Item = GpuActivity> + Clone,
    is_shared: bool,
    (then, before): (Time, Vitals),
    (now, after): (Time, Vitals),
) -> Option<Posture> {
    let millis = now.since(then).as_millis();
    // The count falls when a process ends.
    let moved = after.signs.io_bytes.abs_diff(before.signs.io_bytes);
    if gpus.clone().any(|gpu| gpu.worked_at.is_none_or(|at| at > then))
        || after.output_bytes != before.output_bytes
        || moved.saturating_mul(1000) >= IO_WORKS_FROM_BYTES_PER_SECOND * millis
    {
        return None;
    }
    // On a shared GPU it may be a neighbour that spins.
    let spins = !is_shared && gpus.any(|gpu| gpu.quiet_since.is_none());
    let cpu_ms = after.cpu_time.as_millis().saturating_sub(before.cpu_time.as_millis());
    match () {
        // A process that waits for a GPU keeps a CPU busy.
        () if !spins && cpu_ms * 100 >= CPU_WORKS_FROM_PERCENT * millis => None,
        () if before.signs.any_stopped && after.signs.any_stopped => Some(Posture::Stopped),
        () if before.signs.any_blocked && after.signs.any_blocked => Some(Posture::Blocked),
        () if spins => Some(Posture::Spinning),
        () => Some(Posture::Asleep),
    }
}
