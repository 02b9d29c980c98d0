//! One subscription of a Mesos framework: its calls go to a driver, whose notices become its events.

mod calls;
pub mod outbox;
mod placing;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bus_schema::v1::{self, Code, Decline, Offer, Problem, Reason, Update};
use bus_schema::{AgentName, FrameworkId, Seconds};
use tender_client::{Client, Driver, DriverSettings, Error, Notice};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, interval, sleep, timeout};
use tracing::{debug, info, warn};

use self::outbox::{End, Outbox};
use self::tasks::Tasks;
use crate::lock;
use crate::names::{Roles, framework_name};
use crate::wire::call::{Call, Subscribe};
use crate::wire::event;
use crate::wire::status::Status;

/// The cluster cannot tell a gateway's silence from a scheduler's, so it waits at least this long.
/// The gateway itself sees to a shorter `failover_timeout`.
const GATEWAY_ABSENCE: Seconds = Seconds::new(600);
/// For each of the things that are left to do once a stream has ended.
const PARTING_PATIENCE: Duration = Duration::from_secs(30);

pub struct Framework {
    /// As Mesos knows it.
    pub id: String,
    pub outbox: Arc<Outbox>,
    driver: Driver,
    roles: Roles,
    failover_timeout: Seconds,
    partition_aware: bool,
    began: Instant,
    offers: Mutex<BTreeMap<String, Offer>>,
    tasks: Mutex<Tasks>,
    lost_agents: Mutex<BTreeSet<AgentName>>,
}

impl Framework {
    pub async fn subscribe(client: &Client, id: String, ask: Subscribe) -> Result<Self, Error> {
        let invalid = |cause| Problem::new(Code::BadRequest, format!("{cause}"));
        let roles = Roles::new(ask.roles, &client.whoami().await?.default_role).map_err(invalid)?;
        let mut settings = DriverSettings::default();
        settings.classic_offers = true;
        settings.manual_acks = true;
        settings.subscribe.roles = roles.ours(|_| true);
        settings.subscribe.suppressed = !ask.suppressed_roles.is_empty();
        settings.subscribe.failover_secs = Some(ask.failover_timeout.max(GATEWAY_ABSENCE));
        let driver = client.driver(framework_name(&id).map_err(invalid)?, settings).await?;
        let mut awake = v1::Roles::new();
        awake.roles = roles.ours(|role| !ask.suppressed_roles.contains(role));
        if !ask.suppressed_roles.is_empty() && !awake.roles.is_empty() {
            driver.revive(awake).await?;
        }
        let outbox = Outbox::new();
        outbox.push(&event::subscribed(&id));
        info!(framework = %driver.id(), "a Mesos framework has subscribed");
        Ok(Self {
            id,
            outbox,
            driver,
            roles,
            failover_timeout: ask.failover_timeout,
            partition_aware: ask.partition_aware,
            began: Instant::now(),
            offers: Mutex::default(),
            tasks: Mutex::new(Tasks::new(ask.partition_aware)),
            lost_agents: Mutex::default(),
        })
    }

    pub fn tender_id(&self) -> &FrameworkId {
        self.driver.id()
    }

    pub fn on_taken_over(&self) {
        // Schedulers look for Mesos' own words.
        self.outbox.push(&event::error("Framework failed over"));
        self.outbox.end(End::Released);
    }

    /// Returns when nothing is left to do for this subscription.
    pub async fn run(&self, mut calls: mpsc::Receiver<(Call, OwnedSemaphorePermit)>) {
        // Calls that were answered with 202 are carried out, even if the scheduler has left since.
        let obey = async {
            loop {
                tokio::select! {
                    biased;
                    Some((call, _room)) = calls.recv() => self.obey(call).await,
                    _ = self.outbox.ended() => break,
                }
            }
        };
        let relay = async {
            self.relay().await;
            sleep(PARTING_PATIENCE).await;
            warn!(framework = %self.tender_id(), "its last calls were not carried out in time");
        };
        tokio::select! { () = obey => {}, () = relay => {} }
        if let End::Disconnected(cause) = self.outbox.ended().await {
            let (framework, timeout) = (self.tender_id(), self.failover_timeout);
            info!(%framework, cause, failover_timeout = %timeout, "a Mesos framework is disconnected");
            tokio::select! {
                biased;
                () = self.outbox.released() => {}
                outcome = self.await_failover() => match outcome {
                    Err(error) if error.code() != Some(Code::StaleSession) => {
                        warn!(%framework, %error, "the cluster is left to remove it");
                    }
                    _ => {}
                }
            }
        }
    }

    async fn relay(&self) {
        let mut ticks = interval(Duration::from_secs(1));
        loop {
            tokio::select! {
                _ = self.outbox.ended() => return,
                _ = ticks.tick() => self.outbox.end_if_stalled(),
                () = self.outbox.drained.notified() => {}
                notice = self.driver.next(), if self.outbox.has_room() => match notice {
                    Ok(notice) => self.on_notice(notice),
                    Err(error) => self.on_stopped(&error),
                }
            }
            self.tell_due();
        }
    }

    fn on_notice(&self, notice: Notice) {
        let framework = self.tender_id();
        match notice {
            Notice::Offers(offers) => {
                let show = |it: &Offer| event::offer(it, &self.id, self.roles.theirs(&it.role));
                self.outbox.push(&event::offers(offers.iter().map(show).collect()));
                for offer in offers {
                    lock(&self.lost_agents).remove(&offer.agent);
                    lock(&self.offers).insert(offer.id.clone(), offer);
                }
            }
            Notice::Rescind(rescind) => {
                for offer in rescind.offers {
                    lock(&self.offers).remove(&offer);
                    self.outbox.push(&event::rescind(&offer));
                }
            }
            Notice::Update(update) => self.on_update(*update),
            Notice::Outage(error) => warn!(%framework, %error, "its calls wait for the cluster"),
            Notice::Restored => info!(%framework, "the cluster answers again"),
            other => debug!(%framework, ?other, "Mesos has no event for this"),
        }
    }

    fn on_update(&self, update: Update) {
        let ended = update.is_final.then(|| update.task.clone());
        let lost_agent = update.agent.clone().filter(|_| update.reason == Some(Reason::AgentLost));
        let Some(status) = lock(&self.tasks).on_update(update, self.began.elapsed()) else {
            return;
        };
        self.tell(&status);
        if let Some(task) = ended.filter(|_| status.uuid.is_none()) {
            self.driver.ack(&task);
        }
        if let Some(agent) = lost_agent.filter(|it| lock(&self.lost_agents).insert(it.clone())) {
            self.outbox.push(&event::agent_failure(agent.as_str()));
        }
    }

    fn on_stopped(&self, error: &Error) {
        match error.code() {
            Some(Code::StaleSession) => return self.on_taken_over(),
            // It has torn itself down.
            Some(Code::NotSubscribed) => {}
            // An ERROR is fatal to a scheduler, while a closed stream makes it subscribe again.
            _ if error.is_transient() => warn!(framework = %self.tender_id(), %error, "giving up"),
            _ => self.outbox.push(&event::error(&error.to_string())),
        }
        self.outbox.end(End::Released);
    }

    fn tell(&self, status: &Status) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.outbox.push(&status.event(now.as_secs_f64()));
    }

    fn tell_due(&self) {
        let mut tasks = lock(&self.tasks);
        while self.outbox.has_room()
            && let Some(status) = tasks.next_due(self.began.elapsed())
        {
            self.tell(&status);
        }
    }

    /// Every call here is refused once another gateway has the framework.
    async fn await_failover(&self) -> Result<(), Error> {
        let deadline = sleep(self.failover_timeout.min(GATEWAY_ABSENCE).into());
        self.briefly(self.driver.suppress(v1::Roles::new())).await?;
        let open = std::mem::take(&mut *lock(&self.offers));
        self.briefly(self.decline(open.into_keys().collect(), None)).await?;
        if self.failover_timeout > GATEWAY_ABSENCE {
            return self.briefly(self.driver.close()).await;
        }
        let mut deadline = std::pin::pin!(deadline);
        loop {
            tokio::select! {
                () = &mut deadline => return self.briefly(self.driver.teardown()).await,
                notice = self.driver.next() => if let Notice::Offers(late) = notice? {
                    let late = late.into_iter().map(|offer| offer.id).collect();
                    self.briefly(self.decline(late, None)).await?;
                }
            }
        }
    }

    async fn briefly(&self, call: impl Future<Output = Result<(), Error>>) -> Result<(), Error> {
        let silence = |_| Problem::new(Code::Unavailable, "the cluster is not answering");
        timeout(PARTING_PATIENCE, call).await.map_err(silence)?
    }

    async fn decline(&self, offers: Vec<String>, refuse: Option<Seconds>) -> Result<(), Error> {
        if offers.is_empty() {
            return Ok(());
        }
        let mut decline = Decline::new();
        decline.offers = offers;
        decline.refuse_secs = refuse;
        self.driver.decline(decline).await
    }
}
