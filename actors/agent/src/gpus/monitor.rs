//! The threads that read the GPUs, and the one that gathers what they say.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use bus_schema::AgentName;
use tender_host::gpu::{Claimant, GpuClaim, Probe, Reading, Tasks};
use tender_launcher::Snapshot;
use tokio::sync::watch;
use tracing::{debug, error, info, warn};

use super::GpuState;
use super::health::{Health, PERIOD};
use super::memory::{FILE, Memory};
use crate::actor::Condition;
use crate::core::Record;
use crate::journal::Journal;
use crate::{AgentError, Config};

const TURN: Duration = Duration::from_millis(250);
/// A GPU that takes longer over its first reading joins the cluster out of service.
const FIRST_READING_PATIENCE: Duration = Duration::from_secs(5);
const STOP_PATIENCE: Duration = Duration::from_secs(2);
const MAX_QUEUED_NEWS: usize = 1024;

/// GPUs go by their place in the machine's list.
enum News {
    Xid(usize, u64),
    Reading(usize, Result<Reading, String>),
    Stop,
}

pub(crate) struct Monitor {
    news: SyncSender<News>,
    states: watch::Receiver<Vec<GpuState>>,
    checked: watch::Receiver<bool>,
    condition: Arc<OnceLock<watch::Receiver<Condition>>>,
}

impl Monitor {
    pub(crate) fn start(
        config: &Config,
        journal: &Journal,
        launcher: &Snapshot,
    ) -> Result<Self, AgentError> {
        let (news, arrivals) = mpsc::sync_channel(MAX_QUEUED_NEWS);
        let (states, checked) = (watch::Sender::default(), watch::Sender::default());
        let monitor = Self {
            news,
            states: states.subscribe(),
            checked: checked.subscribe(),
            condition: Arc::default(),
        };
        if config.gpus.gpus.is_empty() {
            return Ok(monitor);
        }
        let (dir, tasks) =
            (config.launcher.dir.clone(), Tasks::of(launcher.launcher_pid, &launcher.isolation)?);
        let saved = Memory::read(&dir, &tender_host::machine::boot_id()?);
        let saved = saved.map_err(AgentError::file("read", &dir.join(FILE)))?;
        let gpus = config.gpus.gpus.iter().map(|(_, gpu)| gpu.clone()).collect();
        let mut memory = saved.clone();
        memory.gpus = gpus;
        let (agent, identity) = (config.name.to_string(), journal.header().identity);
        let claimant = Claimant { agent, identity, tasks: tasks.clone() };
        let mut gpus = Vec::new();
        for (place, (handle, gpu)) in config.gpus.gpus.iter().enumerate() {
            let xids = memory.xids.get(gpu.whole_uuid()).cloned().unwrap_or_default();
            let clearing_file =
                std::path::absolute(dir.join(format!("clear-{}", gpu.whole_uuid())));
            let clearing_file = clearing_file.map_err(AgentError::file("find", &dir))?;
            let holds = |record: &Record| matches!(record, Record::Intent { allocation, .. } if allocation.gpus.contains(&gpu.uuid));
            gpus.push(Watched {
                uuid: gpu.uuid.clone(),
                whole_uuid: gpu.whole_uuid().into(),
                health: Health::new(gpu.whole_uuid(), clearing_file, config.gpus.policy, xids),
                claim: GpuClaim::new(&gpu.uuid, claimant.clone()),
                rival: None,
                clearing_failure: None,
                held: journal.saved().records().any(holds),
                fault_said: None,
                warnings_said: Vec::new(),
            });
            let (probe, news) =
                (Probe::new(*handle, gpu.clone(), tasks.clone()), monitor.news.clone());
            let thread = thread::Builder::new().name(format!("gpu-{}", gpu.index));
            let spawned = thread.spawn(move || read_for_ever(probe, place, &news));
            spawned.map_err(AgentError::file("start a thread for", &dir))?;
        }
        let mut gatherer = Gatherer {
            agent: config.name.clone(),
            gpus,
            dir,
            memory,
            saved,
            saving_fails: false,
            states,
            checked,
            condition: monitor.condition.clone(),
        };
        gatherer.tend_files();
        gatherer.publish();
        let thread = thread::Builder::new().name("gpu-monitor".into());
        let spawned = thread.spawn(move || gatherer.run(&arrivals));
        spawned.map_err(AgentError::file("start a thread for", &config.launcher.dir))?;
        Ok(monitor)
    }

    /// Waits a little for each GPU's first reading.
    pub(crate) async fn checked(&self) -> watch::Receiver<Vec<GpuState>> {
        let mut checked = self.checked.clone();
        if tokio::time::timeout(FIRST_READING_PATIENCE, checked.wait_for(|all| *all)).await.is_err()
        {
            warn!("the agent starts without the GPUs for which NVML has not answered yet");
        }
        self.states()
    }

    pub(crate) fn states(&self) -> watch::Receiver<Vec<GpuState>> {
        self.states.clone()
    }

    /// From now on the agent says which GPUs are held. Until now its journal did.
    pub(crate) fn follow(&self, condition: watch::Receiver<Condition>) {
        self.condition.get_or_init(|| condition);
    }

    /// Waits for the faults to be saved and the claims given up, but never for NVML.
    pub(crate) async fn stop(self) {
        let mut checked = self.checked.clone();
        drop(self);
        if tokio::time::timeout(STOP_PATIENCE, checked.wait_for(|_| false)).await.is_err() {
            warn!("the record of the GPUs' faults may be out of date: the disk does not respond");
        }
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if let Err(error) = self.news.try_send(News::Stop) {
            debug!(%error, "no GPU monitor is listening");
        }
    }
}

/// Ends when nobody listens.
fn read_for_ever(mut probe: Probe, place: usize, news: &SyncSender<News>) {
    while news.send(News::Reading(place, probe.prepare_and_read())).is_ok() {
        let deadline = Instant::now() + PERIOD;
        while let Some(xid) = probe.next_xid(deadline) {
            if news.send(News::Xid(place, xid)).is_err() {
                return;
            }
        }
    }
}

struct Watched {
    uuid: String,
    /// Xids are of a whole GPU, and outlast its MIG slices.
    whole_uuid: String,
    health: Health,
    claim: GpuClaim,
    /// Why it is not this agent's.
    rival: Option<String>,
    clearing_failure: Option<String>,
    held: bool,
    fault_said: Option<String>,
    warnings_said: Vec<String>,
}

impl Watched {
    /// Removing the file is what takes the order, so that one file never clears two faults.
    fn take_order_to_clear(&mut self) -> bool {
        let file = self.health.clearing_file();
        let removed = fs::remove_file(file);
        let failure = removed.as_ref().err().filter(|error| error.kind() != ErrorKind::NotFound);
        self.clearing_failure = failure.map(|it| format!("cannot remove {}: {it}", file.display()));
        removed.is_ok()
    }

    /// Also logs what has changed.
    fn state(&mut self, agent: &AgentName) -> GpuState {
        let (uuid, mut state) = (&self.uuid, self.health.state());
        state.fault = self.rival.clone().or(state.fault);
        if self.health.is_checked() && self.fault_said != state.fault {
            match &state.fault {
                Some(fault) => warn!("{uuid} of agent {agent} is out of service: {fault}"),
                None => info!("{uuid} of agent {agent} is back in service"),
            }
            self.fault_said.clone_from(&state.fault);
        }
        let mut warnings = self.health.warnings();
        warnings.extend(self.clearing_failure.clone());
        for warning in warnings.iter().filter(|it| !self.warnings_said.contains(it)) {
            warn!("{uuid} of agent {agent}: {warning}");
        }
        self.warnings_said = warnings;
        state
    }
}

struct Gatherer {
    agent: AgentName,
    gpus: Vec<Watched>,
    dir: PathBuf,
    memory: Memory,
    /// What the file holds.
    saved: Memory,
    saving_fails: bool,
    states: watch::Sender<Vec<GpuState>>,
    checked: watch::Sender<bool>,
    condition: Arc<OnceLock<watch::Receiver<Condition>>>,
}

impl Gatherer {
    fn run(mut self, arrivals: &Receiver<News>) {
        let (mut last_turn, mut last_renewal) = (Instant::now(), Instant::now());
        loop {
            let news = arrivals.recv_timeout(TURN).ok();
            if let Some(condition) = self.condition.get() {
                let held = condition.borrow().gpus_held.clone();
                self.gpus.iter_mut().zip(held).for_each(|(gpu, held)| gpu.held = held);
            }
            let now = Instant::now();
            let elapsed = now - std::mem::replace(&mut last_turn, now);
            for parts in self.gpus.chunk_by_mut(|a, b| a.whole_uuid == b.whole_uuid) {
                let is_held = parts.iter().any(|gpu| gpu.held);
                parts.iter_mut().for_each(|gpu| gpu.health.pass(elapsed, is_held));
            }
            match news {
                Some(News::Xid(place, xid)) => self.gpus[place].health.on_xid(xid),
                Some(News::Reading(place, reading)) => {
                    let gpu = &mut self.gpus[place];
                    gpu.health.on_reading(reading, gpu.held);
                }
                Some(News::Stop) => return self.save(),
                None => {}
            }
            if now >= last_renewal + PERIOD {
                last_renewal = now;
                self.tend_files();
            }
            self.publish();
            self.save();
        }
    }

    fn tend_files(&mut self) {
        for parts in self.gpus.chunk_by_mut(|a, b| a.whole_uuid == b.whole_uuid) {
            parts.iter_mut().for_each(|gpu| gpu.rival = gpu.claim.obstacle());
            if parts[0].take_order_to_clear() {
                info!("an administrator has cleared the faults of {}", parts[0].whole_uuid);
                parts.iter_mut().for_each(|gpu| gpu.health.clear());
            }
        }
    }

    fn publish(&mut self) {
        let states: Vec<_> = self.gpus.iter_mut().map(|gpu| gpu.state(&self.agent)).collect();
        if *self.states.borrow() != states {
            self.states.send_replace(states);
        }
        self.checked.send_replace(self.gpus.iter().all(|gpu| gpu.health.is_checked()));
    }

    /// What a full disk refuses is tried again at the next turn.
    fn save(&mut self) {
        let xids = self.gpus.iter().map(|gpu| (gpu.whole_uuid.clone(), gpu.health.xids().clone()));
        self.memory.xids.extend(xids);
        if self.memory == self.saved {
            return;
        }
        let written = self.memory.write(&self.dir);
        match &written {
            Ok(()) => self.saved = self.memory.clone(),
            Err(_) if self.saving_fails => {}
            Err(error) => error!(
                "cannot write {}: {error}; until it can, a restart forgets new Xids",
                self.dir.join(FILE).display()
            ),
        }
        self.saving_fails = written.is_err();
    }
}
