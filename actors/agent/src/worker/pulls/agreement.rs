//! Asks batch which digest a job's tag stands for, so that all of its tasks run one image.

use std::sync::mpsc;
use std::time::Duration;

use async_nats::Request;
use bus_schema::AgentName;
use bus_schema::internal::{Allocation, JobImage, agent_inbox, image_proposal_subject};
use bus_schema::v1::{JobId, Reply};
use tender_images::{Error, Watch};
use tender_runtime::Bus;
use tokio::runtime::Handle;

const PATIENCE: Duration = Duration::from_secs(2);
const RETRY_DELAY: Duration = Duration::from_millis(500);

pub(super) fn job_of(allocation: &Allocation) -> Option<JobId> {
    allocation.labels.get("job").filter(|_| allocation.framework.is_batch())?.parse().ok()
}

#[derive(Clone)]
pub(super) struct Batch {
    agent: AgentName,
    bus: Bus,
    runtime: Handle,
}

impl Batch {
    /// Call it on the runtime that drives the bus.
    pub(super) fn new(agent: AgentName, bus: Bus) -> Self {
        Self { agent, bus, runtime: Handle::current() }
    }

    /// Blocks until batch answers or the pull is cancelled. Like a queued task, this one waits out a
    /// loss of the servers.
    pub(super) fn agree(&self, proposal: &JobImage, watch: &Watch) -> Result<String, Error> {
        watch.say("asking the servers which digest its job has");
        loop {
            // As a task of the runtime, which merely drops it when the agent stops.
            let (batch, proposal, (sender, answer)) =
                (self.clone(), proposal.clone(), mpsc::channel());
            self.runtime.spawn(async move { sender.send(batch.propose(&proposal).await).is_ok() });
            match answer.recv().unwrap_or_else(|stopped| Err(stopped.into())) {
                Ok(agreed) => return Ok(agreed.digest),
                Err(cause) => watch.say(format!(
                    "no server says which digest its job has ({cause}); if that lasts, see that \
                     the servers run and are no older than the agent"
                )),
            }
            watch.sleep(RETRY_DELAY)?;
        }
    }

    async fn propose(
        &self,
        proposal: &JobImage,
    ) -> Result<JobImage, Box<dyn std::error::Error + Send + Sync>> {
        let inbox = format!("{}{:x}", agent_inbox(self.agent.as_str()), fastrand::u64(..));
        let payload = serde_json::to_vec(proposal)?.into();
        let request = Request::new().inbox(inbox).payload(payload).timeout(Some(PATIENCE));
        let subject = image_proposal_subject(&self.agent);
        let answer = self.bus.client().send_request(subject, request).await?;
        Ok(Reply::read(&answer.payload)?.map_err(|problem| problem.message)?.body)
    }
}
