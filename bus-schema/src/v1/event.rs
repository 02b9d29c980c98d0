//! What Tender tells a framework.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

use super::Empty;
use crate::{AgentName, Milli, PortSet, Resources, RoleName, Seconds, TaskId, WantId};

message! {
    /// One message on a framework's event subject. A gap in `seq` means: reconcile.
    pub struct Envelope {
        session: u64,
        seq: u64,
        #[serde(deserialize_with = "known_or_not")]
        event: Event,
        ;
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    Offers(Vec<Offer>),
    Rescind(Rescind),
    Updates(Vec<Update>),
    Heartbeat(Empty),
    /// A kind from a later release. Ignore it, but count its `seq`.
    Unknown(Empty),
}

fn known_or_not<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Event, D::Error> {
    #[derive(Deserialize)]
    struct Kinds {
        offers: Option<Vec<Offer>>,
        rescind: Option<Rescind>,
        updates: Option<Vec<Update>>,
        heartbeat: Option<Empty>,
    }
    if !deserializer.is_human_readable() {
        return Event::deserialize(deserializer);
    }
    let kinds = Kinds::deserialize(deserializer)?;
    Ok((kinds.offers.map(Event::Offers))
        .or(kinds.rescind.map(Event::Rescind))
        .or(kinds.updates.map(Event::Updates))
        .or(kinds.heartbeat.map(Event::Heartbeat))
        .unwrap_or(Event::Unknown(Empty::new())))
}

message! {
    /// Resources on one agent, kept for one framework until it answers or the offer expires.
    pub struct Offer {
        id: String,
        agent: AgentName,
        role: RoleName,
        resources: Resources,
        ;
        hostname: String,
        address: String,
        attributes: BTreeMap<String, String>,
        gpu_devices: Vec<OfferedGpu>,
        port_ranges: PortSet,
        /// The want that this was cut for; none in a classic offer.
        want: Option<WantId>,
        /// How many tasks of the want's shape it holds.
        slots: Option<u32>,
        /// Only preemptible tasks may use it.
        preemptible: bool,
        /// If set, the most that tasks without GPUs may use: the rest is kept for GPU tasks.
        without_gpus: Option<Resources>,
        expires_in_ms: u64,
        /// Its agent can run tasks that have an `image`.
        runs_images: bool,
        /// It is the last of an event that was full, and a gang's offers go on in the next event.
        more: bool,
    }
}

message! {
    pub struct OfferedGpu {
        uuid: String,
        model: String,
        /// How much of this GPU the offer holds, up to 1.
        free: Milli,
        ;
        mem_mib: Option<u64>,
        /// Its profile, if it is a MIG slice.
        mig: Option<String>,
    }
}

message! {
    /// These offers can no longer be accepted.
    pub struct Rescind { offers: Vec<String>, reason: RescindReason, ; }
}

words! {
    RescindReason {
        Expired = "expired",
        /// It went unanswered while another framework waited for it.
        WantedElsewhere = "wanted_elsewhere",
        /// Its want was lowered, changed or withdrawn.
        DemandChanged = "demand_changed",
        AgentUnavailable = "agent_unavailable",
        /// Another offer of its gang was declined, or was accepted without it.
        GangBroken = "gang_broken",
        /// The server that made it was replaced.
        Failover = "failover",
    }
}

words! {
    TaskState {
        Staging = "staging",
        Running = "running",
        Unreachable = "unreachable",
        Finished = "finished",
        Failed = "failed",
        Killed = "killed",
        Preempted = "preempted",
        Lost = "lost",
    }
}

impl TaskState {
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Finished | Self::Failed | Self::Killed | Self::Preempted | Self::Lost)
    }
}

words! {
    /// Why a task is in its state.
    Reason {
        ExitCode = "exit_code",
        /// A signal that Tender did not send ended it.
        Signal = "signal",
        OutOfMemory = "out_of_memory",
        /// Its machine ran out of memory while the task was within its own limit.
        MachineOutOfMemory = "machine_out_of_memory",
        /// Its machine was shut down or restarted.
        MachineShutdown = "machine_shutdown",
        /// It stayed above its part of a shared GPU's memory.
        GpuMemory = "gpu_memory",
        /// Its GPUs were idle for its role's `idle_gpu_timeout_secs`, and other work needed its place.
        GpuIdle = "gpu_idle",
        /// Of a job's attempt: it made no progress for the job's `stall_timeout_secs`.
        Stalled = "stalled",
        ExecFailed = "exec_failed",
        /// Its cgroup could not be set up, so the command never ran.
        IsolationFailed = "isolation_failed",
        /// The user has no usable Unix account on the agent.
        AccountUnusable = "account_unusable",
        WorkdirUnusable = "workdir_unusable",
        /// Its `output` file could not be opened.
        OutputUnusable = "output_unusable",
        /// No registry or archive has its image, or none for the agent's platform.
        ImageNotFound = "image_not_found",
        /// The registry refused the login or wants one, or the user may not read the archive.
        ImageAccessDenied = "image_access_denied",
        /// A part of its image does not match its digest, is malformed or reaches outside its root.
        ImageCorrupt = "image_corrupt",
        /// Its image does not fit the agent's cache or disk.
        ImageTooLarge = "image_too_large",
        /// The registry could not be reached, failed or stalled.
        ImagePullFailed = "image_pull_failed",
        /// The user cannot reach a volume's source, or its target cannot be made.
        VolumeUnusable = "volume_unusable",
        /// The container could not be built from its image.
        ContainerFailed = "container_failed",
        /// The agent could not prepare the launch: its journal, the sandbox or the launcher failed.
        AgentError = "agent_error",
        KillRequested = "kill_requested",
        /// Its framework killed it in order to run it again.
        Requeued = "requeued",
        TimeLimit = "time_limit",
        /// What it had borrowed was taken back.
        Reclaimed = "reclaimed",
        GangFailed = "gang_failed",
        /// Its framework was torn down, or was silent for longer than `failover_secs`.
        FrameworkRemoved = "framework_removed",
        /// The launch did not reach its agent or no longer fitted there. Nothing ran.
        NeverStarted = "never_started",
        /// It was given ahead, and no slot came to it in time, or others were owed them. Nothing ran.
        NotReached = "not_reached",
        /// It ended while no launcher was its parent.
        ExitUnknown = "exit_unknown",
        /// Of a finished task: its stdin was ended early, since its writer had gone.
        InputLost = "input_lost",
        /// Of a finished task: some of its output was neither stored nor passed on.
        OutputLost = "output_lost",
        AgentSilent = "agent_silent",
        AgentLost = "agent_lost",
        UnknownTask = "unknown_task",
    }
}

words! {
    /// What a task that makes no progress is doing. The earlier ones are the likelier cause of a gang's stall.
    Posture {
        /// One of its processes has been stopped, as by SIGSTOP.
        Stopped = "stopped",
        /// One of its processes waits in the kernel, as for a disk or a driver.
        Blocked = "blocked",
        /// It uses neither CPUs nor GPUs.
        Asleep = "asleep",
        /// A GPU is busy and moves no data, as when it waits for other ranks.
        Spinning = "spinning",
    }
}

message! {
    pub struct Standstill {
        posture: Posture,
        /// For how long, when its agent said so.
        secs: Seconds,
        ;
    }
}

impl Reason {
    /// Its agent tried to start the task, and the command never ran. It might on another machine.
    pub fn is_failure_to_start(&self) -> bool {
        matches!(
            self,
            Self::ExecFailed
                | Self::IsolationFailed
                | Self::AccountUnusable
                | Self::WorkdirUnusable
                | Self::OutputUnusable
                | Self::ImageNotFound
                | Self::ImageAccessDenied
                | Self::ImageCorrupt
                | Self::ImageTooLarge
                | Self::ImagePullFailed
                | Self::VolumeUnusable
                | Self::ContainerFailed
                | Self::AgentError
        )
    }
}

message! {
    /// A task's state. A final update is sent again until it is acknowledged.
    pub struct Update with [result_fields] {
        task: TaskId,
        /// Rises with each change, also when the task's id is used again.
        version: u64,
        state: TaskState,
        #[serde(rename = "final")]
        is_final: bool,
        ;
        agent: Option<AgentName>,
        /// Names this run of the task when asking its agent for logs.
        launch: Option<String>,
        gpus: Vec<String>,
        ports: Vec<u16>,
        /// Its own, or its role's.
        time_limit_secs: Option<Seconds>,
    }
}
