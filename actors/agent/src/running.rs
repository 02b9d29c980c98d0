//! Starting and stopping an agent.

use std::sync::mpsc::{self, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use actix::{Actor, Addr};
use bus_schema::internal::{ALL_AGENTS, KillOrder, ToAgent, agent_subject};
use bus_schema::v1::Reason;
use bus_schema::{Seconds, subject};
use tender_host::cgroup::Isolation;
use tender_launcher::{self as launcher, Connection, LaunchState};
use tender_runtime::{Bus, Service};
use tokio::sync::watch;
use tracing::{debug, warn};

use crate::actor::{AgentActor, Condition};
use crate::core::{Agent, Effect, Input, Settings, TICK};
use crate::gpus::Monitor;
use crate::health::HealthCheck;
use crate::job_socket::JobSocket;
use crate::journal::{Journal, Opened};
use crate::task_scripts::TaskScripts;
use crate::worker::{News, Work, Worker};
use crate::{AgentError, Config, GpuState, Probe, arrivals};

const MAX_QUEUED_WORK: usize = 64 * 1024;
/// Of one user. An attacher holds one of the runtime's 512 blocking threads.
const LOG_READERS_EACH: usize = 1024;
const ATTACHERS_EACH: usize = 96;
const CLOSING_GRACE: Seconds = Seconds::new(2);
const CLOSING_PATIENCE: Duration = Duration::from_secs(5);
/// Time for frameworks to hear how their tasks ended. The journal keeps what they do not.
const ACK_PATIENCE: Duration = Duration::from_millis(300);
/// The same before a reboot, after which the journal may not be read for a long time.
const LAST_ACK_PATIENCE: Duration = Duration::from_secs(5);

/// What becomes of the tasks when an agent stops.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Departure {
    /// They run on for its next life. If there are none, the launcher stops too.
    LeaveTasks,
    EndTasks,
}

/// An agent that has its folder and its launcher, and has not spoken to the cluster yet.
pub struct PreparedAgent {
    config: Config,
    opened: Opened,
    connection: Connection,
}

impl PreparedAgent {
    /// Blocks. Follow it with [`start`](Self::start), since a launcher may be running from here on.
    pub fn open(mut config: Config) -> Result<Self, AgentError> {
        let opened = Journal::open(&config.launcher.dir, &tender_host::machine::boot_id()?)?;
        let connection = launcher::connect_or_spawn(&config.launcher, &config.launcher_command)?;
        let snapshot = &connection.snapshot;
        let is_listed = |id: &str| id.parse().is_ok_and(|it| opened.journal.saved().is_live(it));
        let live = snapshot.launches.iter().filter(|(_, it)| !matches!(it, LaunchState::Ended(_)));
        let count = live.filter(|(id, _)| !is_listed(id.as_str())).count();
        if count > 0 {
            return Err(AgentError::UnlistedTasks { count, launcher_pid: snapshot.launcher_pid });
        }
        // A launcher from an earlier life has the settings of that life.
        if let Isolation::Unisolated { cause, remedy, .. } = snapshot.isolation.clone()
            && !config.launcher.allow_unisolated
        {
            return Err(
                launcher::ConnectError::CannotIsolate { cause: cause.into(), remedy }.into()
            );
        }
        config.machine.notices.extend(snapshot.isolation.warning());
        config.machine.images = crate::worker::image_support(&connection);
        Ok(Self { config, opened, connection })
    }

    pub fn isolation(&self) -> &Isolation {
        &self.connection.snapshot.isolation
    }

    /// Runs the agent on this thread's arbiter.
    pub async fn start(self, bus: &Bus) -> Result<RunningAgent, AgentError> {
        let Self { config, opened: Opened { journal, clock, rebooted }, connection } = self;
        let monitor = Monitor::start(&config, &journal, &connection.snapshot)?;
        let (name, header) = (config.name.clone(), journal.header().clone());
        let mut machine = config.machine.clone();
        let mut health = config.health_script.clone().map(|it| HealthCheck::new(it, name.clone()));
        // Before registering, so that a sick machine is never offered.
        let sickness = match &mut health {
            Some(health) => health.check().await,
            None => None,
        };
        let (scripts, mut scripts_ended) = TaskScripts::open(&config)?;
        let unfit = sickness.clone().or(crate::worker::hindrance(&connection.sender));
        machine.draining = unfit.clone().or(scripts.failure());
        let mut gpu_states = monitor.checked().await;
        for (gpu, state) in machine.gpus.iter_mut().zip(&*gpu_states.borrow_and_update()) {
            gpu.fault.clone_from(&state.fault);
        }
        let settings = Settings { name: name.clone(), identity: header.identity, machine };
        let (core, effects) = Agent::start(header.incarnation, settings, journal.saved().clone());
        let (posts, first_work): (Vec<_>, _) =
            effects.into_iter().partition(|effect| matches!(effect, Effect::Post(_)));

        let (work, queue) = mpsc::sync_channel(MAX_QUEUED_WORK);
        let (news, mut arrivals) = tokio::sync::mpsc::channel(arrivals::MAX_QUEUED);
        let (sizes, mut measured) = tokio::sync::mpsc::channel(arrivals::MAX_QUEUED);
        let actor =
            AgentActor::new(&config, core, bus.clone(), clock, work.clone(), scripts, unfit);
        let (condition, actor) = (actor.condition(), actor.start());
        monitor.follow(condition.clone());
        let probe = Probe {
            name: name.clone(),
            machine: config.machine.clone(),
            bus: bus.clone(),
            condition: condition.clone(),
            gpus: monitor.states(),
        };
        let dir = config.launcher.dir.clone();
        let job_socket = JobSocket {
            agent: name.clone(),
            bus: bus.clone(),
            launcher: config.launcher.clone(),
            tasks: actor.clone().recipient(),
            has_cgroups: matches!(connection.snapshot.isolation, Isolation::Enforced { .. }),
        };
        let job_socket = job_socket.open()?;
        let worker = Worker::new(config, journal, clock, bus.clone(), News(news), sizes)?;
        let hindrance = worker.hindrance.subscribe();
        let worker = thread::Builder::new()
            .name("agent-worker".into())
            .spawn(move || worker.run(connection, rebooted, first_work, &queue))
            .map_err(AgentError::file("start a thread for", &dir))?;

        let mut service = Service::new();
        AgentActor::follow_users(&actor, &mut service, bus, &name).await?;
        for subject in [agent_subject(&name), ALL_AGENTS.to_owned()] {
            service.pump::<ToAgent>(bus, subject, actor.clone().recipient()).await?;
        }
        for effect in posts {
            if let Effect::Post(post) = effect {
                bus.post(post);
            }
        }
        let (logs, attach) = (subject::logs_requests(&name), subject::attach_requests(&name));
        service.pump_in_turns(bus, logs, |_| LOG_READERS_EACH, actor.clone().recipient()).await?;
        service.pump_in_turns(bus, attach, |_| ATTACHERS_EACH, actor.clone().recipient()).await?;
        service.spawn(job_socket);
        service.spawn(watch_health(health, sickness, hindrance, actor.clone()));
        service.spawn(watch_gpus(gpu_states, actor.clone()));
        service.tick(TICK.into(), actor.clone().recipient());
        let mailbox = actor.clone();
        service.spawn(async move {
            let mut sizes = Vec::new();
            while measured.recv_many(&mut sizes, arrivals::MAX_QUEUED).await > 0
                && mailbox.send(Input::Measured(std::mem::take(&mut sizes))).await.is_ok()
            {
            }
        });
        let mailbox = actor.clone();
        service.spawn(async move {
            while let Some(batch) =
                arrivals::next_batch(&mut arrivals, tender_host::machine::are_cpus_crowded).await
                && mailbox.send(Input::Launcher(batch)).await.is_ok()
            {}
        });
        let mailbox = actor.clone();
        service.spawn(async move {
            while let Some(ended) = scripts_ended.recv().await
                && mailbox.send(ended).await.is_ok()
            {}
        });
        Ok(RunningAgent {
            bus: bus.clone(),
            actor,
            condition,
            probe,
            monitor,
            service,
            work,
            worker,
        })
    }
}

/// The agent drains while its health script finds it sick, or its launcher can be given no task.
async fn watch_health(
    mut health: Option<HealthCheck>,
    mut sickness: Option<String>,
    mut hindrance: watch::Receiver<Option<String>>,
    actor: Addr<AgentActor>,
) {
    loop {
        let interval = health.as_ref().map_or(Duration::MAX, HealthCheck::interval);
        match (tokio::time::timeout(interval, hindrance.changed()).await, &mut health) {
            (Ok(Err(_worker_is_gone)), _) => return,
            (Err(_is_due), Some(health)) => sickness = health.check().await,
            _ => {}
        }
        let reason = sickness.clone().or_else(|| hindrance.borrow().clone());
        if actor.send(Input::Health(reason)).await.is_err() {
            return;
        }
    }
}

async fn watch_gpus(mut states: watch::Receiver<Vec<GpuState>>, actor: Addr<AgentActor>) {
    loop {
        let latest = states.borrow_and_update().clone();
        if actor.send(Input::Gpus(latest)).await.is_err() || states.changed().await.is_err() {
            return;
        }
    }
}

pub struct RunningAgent {
    bus: Bus,
    actor: Addr<AgentActor>,
    condition: watch::Receiver<Condition>,
    probe: Probe,
    monitor: Monitor,
    service: Service,
    work: SyncSender<Work>,
    worker: JoinHandle<bool>,
}

impl RunningAgent {
    /// Waits until an allocator has accepted the agent.
    pub async fn registered(&self) -> Result<(), AgentError> {
        self.wait_until(|condition| condition.welcome).await
    }

    /// The latest readings and faults of its GPUs, in the machine's order.
    pub fn gpus(&self) -> watch::Receiver<Vec<GpuState>> {
        self.monitor.states()
    }

    pub fn probe(&self) -> Probe {
        self.probe.clone()
    }

    /// Waits until the agent cannot go on, and tells why.
    pub async fn failure(&self) -> AgentError {
        loop {
            if let Err(error) = self.wait_until(|_| false).await {
                return error;
            }
        }
    }

    /// Returns whether its launcher has stopped too, leaving no process or cgroup.
    pub async fn stop(self, departure: Departure) -> Result<bool, AgentError> {
        if departure == Departure::EndTasks {
            self.end_tasks().await;
        }
        let Self { bus, actor, monitor, service, work, worker, .. } = self;
        drop(service);
        // Otherwise it would be offered, and sent launches, until its silence was noticed.
        if let Err(error) = actor.send(Input::Health(Some("it has been stopped".into()))).await {
            debug!(%error, "the cluster will notice the agent's silence");
        }
        if let Err(error) = bus.finish().await {
            debug!(%error, "the agent's next life will repeat its last statuses");
        }
        let join =
            move || work.send(Work::Depart(departure)).ok().and_then(|()| worker.join().ok());
        let joined = tokio::task::spawn_blocking(join).await;
        monitor.stop().await;
        joined.ok().flatten().ok_or_else(|| AgentError::Stopped("the agent's worker failed".into()))
    }

    /// Ends every task with its own grace, since the machine is going down, and waits for them.
    /// Only the init system's timeout bounds that wait.
    pub async fn evacuate(&self) -> Result<(), AgentError> {
        let order = KillOrder {
            reason: Reason::MachineShutdown,
            message: format!("its machine, {}, was shut down or restarted", self.probe.name),
            grace: None,
        };
        for input in [Input::Health(Some("it is shutting down".into())), Input::Close(order)] {
            self.actor.send(input).await.map_err(|it| AgentError::Stopped(it.to_string()))?;
        }
        self.wait_until(|condition| condition.running == 0).await?;
        self.await_acks(LAST_ACK_PATIENCE).await;
        Ok(())
    }

    async fn end_tasks(&self) {
        let order = KillOrder {
            reason: Reason::KillRequested,
            message: "its agent was shut down, and ended its tasks; launch it again".into(),
            grace: Some(CLOSING_GRACE),
        };
        let had_tasks = self.condition.borrow().running > 0;
        if let Err(error) = self.actor.send(Input::Close(order)).await {
            return warn!(%error, "the agent has stopped, so its tasks get no grace");
        }
        let ended = self.wait_until(|condition| condition.running == 0);
        if !matches!(tokio::time::timeout(CLOSING_PATIENCE, ended).await, Ok(Ok(()))) {
            debug!("the launcher will end the tasks that are left");
        }
        if had_tasks {
            self.await_acks(ACK_PATIENCE).await;
        }
    }

    async fn await_acks(&self, patience: Duration) {
        let heard = self.wait_until(|condition| condition.unacknowledged == 0);
        if !matches!(tokio::time::timeout(patience, heard).await, Ok(Ok(()))) {
            debug!("the agent's next life will tell how its tasks ended");
        }
    }

    async fn wait_until(&self, holds: impl Fn(&Condition) -> bool) -> Result<(), AgentError> {
        let mut condition = self.condition.clone();
        let reached = condition.wait_for(|it| it.failure.is_some() || holds(it)).await;
        let failure =
            reached.map_or(Some("the agent's actor failed".into()), |it| it.failure.clone());
        failure.map_or(Ok(()), |failure| Err(AgentError::Stopped(failure)))
    }
}
