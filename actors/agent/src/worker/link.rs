//! One connection to the launcher, and the thread that listens to it.

use std::thread::{self, JoinHandle};

use bus_schema::AgentName;
use bus_schema::internal::LaunchId;
use tender_host::HostError;
use tender_host::cgroup::Isolation;
use tender_launcher::{self as launcher, Event, Intervention, Receiver, Sender};
use tokio::sync::watch;
use tracing::{debug, error, warn};

use super::spans::Spans;
use super::{News, news};
use crate::core::Progress;

pub(crate) fn host_id(launch: LaunchId) -> Result<launcher::LaunchId, HostError> {
    launcher::LaunchId::new(launch.to_string())
}

pub(super) struct Link {
    pub(super) sender: Sender,
    /// Its tasks can open only the devices that they are given.
    pub(super) filters_devices: bool,
    listener: JoinHandle<()>,
}

impl Link {
    pub(super) fn new(
        sender: Sender,
        receiver: Receiver,
        isolation: &Isolation,
        agent: AgentName,
        news: News,
        spans: Spans,
        hindrance: watch::Sender<Option<String>>,
    ) -> std::io::Result<Self> {
        let thread = thread::Builder::new().name("launcher-events".into());
        Ok(Self {
            sender,
            filters_devices: matches!(isolation, Isolation::Enforced { .. }),
            listener: thread.spawn(move || listen(receiver, &agent, &news, &spans, &hindrance))?,
        })
    }

    pub(super) fn is_broken(&self) -> bool {
        self.listener.is_finished()
    }

    /// Everything that the launcher had said has been passed on when this returns.
    pub(super) fn close(self) {
        if let Err(error) = self.sender.disconnect() {
            debug!(%error, "the launcher had hung up already");
        }
        self.wait_for_end();
    }

    pub(super) fn wait_for_end(self) {
        if self.listener.join().is_err() {
            error!("the thread that listened to the launcher has panicked");
        }
    }
}

fn listen(
    mut receiver: Receiver,
    agent: &AgentName,
    news: &News,
    spans: &Spans,
    hindrance: &watch::Sender<Option<String>>,
) {
    loop {
        let event = receiver.recv();
        event.iter().flatten().for_each(|event| spans.on_event(event));
        let (id, progress) = match event {
            Ok(Some(Event::Started { id, .. })) => (id, Progress::Started),
            Ok(Some(Event::Ended { id, ending })) => {
                // It refuses every launch until the last task has had its grace.
                if ending.intervention == Some(Intervention::Shutdown) {
                    hindrance.send_replace(Some("its launcher is being stopped".into()));
                }
                (id, news::ended(ending, agent))
            }
            Ok(Some(Event::Stuck { id, pids })) => {
                let trace_id = id.as_str().parse().ok().and_then(|id| spans.trace_id(id));
                error!(%agent, launch = %id, ?pids, trace_id, "SIGKILL has not ended a task");
                (id, Progress::Stuck)
            }
            Ok(Some(Event::NotFound { id })) => {
                debug!(%agent, launch = %id, "a kill named a launch that never reached the launcher");
                continue;
            }
            Ok(Some(Event::Warning { message })) => {
                warn!(%agent, "the launcher says: {message}");
                continue;
            }
            Ok(None) => return,
            Err(error) => return warn!(%agent, "{error}"),
        };
        match id.as_str().parse() {
            Ok(launch) => news.tell(launch, progress),
            Err(error) => warn!(%agent, %error, "the launcher has a task that is not ours"),
        }
    }
}
