//! Carries out a scheduler's calls, one at a time. Their outcomes reach it as events.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::v1::{self, Code, Kill};
use bus_schema::{Seconds, TaskId};
use tender_client::Error;
use tracing::warn;

use super::Framework;
use super::outbox::End;
use super::placing::Placing;
use super::tasks::MAX_OPEN_QUESTIONS;
use crate::lock;
use crate::wire::call::Call;
use crate::wire::status::{Refusal, Status};
use crate::wire::task::Launch;

impl Framework {
    pub(super) async fn obey(&self, call: Call) {
        let outcome = match call {
            Call::Accept { offers, launches, refuse } => {
                self.accept(offers, launches, refuse).await
            }
            Call::Acknowledge { task, uuid } => {
                if let Ok(task) = task.parse()
                    && lock(&self.tasks).acknowledge(&task, &uuid)
                {
                    self.driver.ack(&task);
                }
                Ok(())
            }
            Call::Kill { task, grace } => self.kill(task, grace).await,
            Call::Reconcile(tasks) => {
                self.reconcile(tasks);
                Ok(())
            }
            Call::Suppress(roles) => self.set_suppressed(&roles, true).await,
            Call::Revive(roles) => self.set_suppressed(&roles, false).await,
            Call::Teardown => {
                self.driver.teardown().await.inspect(|()| self.outbox.end(End::Released))
            }
            Call::Request => Ok(()),
        };
        if let Err(error) = outcome {
            warn!(framework = %self.tender_id(), %error, "a Mesos call was not carried out");
        }
    }

    async fn accept(
        &self,
        offers: Vec<String>,
        launches: Vec<Launch>,
        refuse: Option<Seconds>,
    ) -> Result<(), Error> {
        let offers: Vec<_> = BTreeSet::from_iter(offers).into_iter().collect();
        let open: Vec<_> = offers.iter().filter_map(|it| lock(&self.offers).remove(it)).collect();
        let has_stale = open.len() < offers.len();
        let (mut placing, mut agents) = (Placing::new(offers, open), BTreeMap::new());
        for launch in launches {
            let id = launch.task.as_ref().ok().map(|task| task.0.id.clone());
            let placed = match id.as_ref().is_some_and(|id| lock(&self.tasks).is_live(id)) {
                true => Err(Refusal::Invalid("a task with this id is live: use another".into())),
                false => placing.add(&launch),
            };
            match placed {
                Ok(agent) => {
                    let agent = agent.or(launch.agent);
                    id.iter().for_each(|id| lock(&self.tasks).on_launching(id, agent.as_deref()));
                    agents.insert(launch.id, agent);
                }
                Err(why) => self.refuse(launch.id, launch.agent, why),
            }
        }
        if placing.accept.tasks.is_empty() {
            return self.decline(placing.accept.offers, refuse).await;
        }
        let rejected: Vec<_> = match self.driver.accept(placing.accept).await {
            Ok(reply) => {
                // A repeated accept gets the first one's answer, and its tasks may be long gone.
                if has_stale && !reply.accepted.is_empty() {
                    self.driver.reconcile(reply.accepted);
                }
                reply.rejected.into_iter().map(|it| (it.task, it.code, it.message)).collect()
            }
            Err(Error::Refused(problem)) if !stops_driver(&problem.code) => {
                let each =
                    |id: &String| (id.clone(), problem.code.clone(), problem.message.clone());
                agents.keys().map(each).collect()
            }
            // They may have been launched, which the scheduler finds out by reconciling.
            Err(error) => return Err(error),
        };
        for (task, code, message) in rejected {
            task.parse().iter().for_each(|task| lock(&self.tasks).on_refused(task));
            let why = match code {
                Code::StaleOffer | Code::GpuHeadroom => Refusal::Dropped,
                _ => Refusal::Invalid,
            };
            let agent = agents.remove(&task).flatten();
            self.refuse(task, agent, why(format!("{code}: {message}")));
        }
        Ok(())
    }

    fn refuse(&self, task: String, agent: Option<String>, why: Refusal) {
        self.tell(&Status::refused(task, agent, why, self.partition_aware));
    }

    /// Tells the scheduler if no task can have this id.
    fn task_id(&self, id: String) -> Option<TaskId> {
        let parsed = id.parse::<TaskId>();
        let tell =
            |cause| self.tell(&Status::impossible(id, format!("{cause}"), self.partition_aware));
        parsed.map_err(tell).ok()
    }

    async fn kill(&self, task: String, grace: Option<Seconds>) -> Result<(), Error> {
        let Some(task) = self.task_id(task) else { return Ok(()) };
        let mut kill = Kill::new();
        kill.tasks = vec![task.clone()];
        kill.grace_secs = grace;
        // As in Mesos, a kill of an unknown task is answered like its reconciliation.
        if !lock(&self.tasks).knows(&task) {
            self.ask_about(vec![task]);
        }
        self.driver.kill(kill).await
    }

    fn reconcile(&self, tasks: Vec<String>) {
        if tasks.is_empty() {
            // Those that are not known yet are on their way: a driver begins by asking for all.
            lock(&self.tasks).reconcile_all();
        }
        self.ask_about(tasks.into_iter().filter_map(|task| self.task_id(task)).collect());
        self.tell_due();
    }

    fn ask_about(&self, tasks: Vec<TaskId>) {
        let (unknown, left_out) = lock(&self.tasks).reconcile(tasks);
        if !unknown.is_empty() {
            self.driver.reconcile(unknown);
        }
        // Mesos promises no answer either, and tells frameworks to ask again.
        if left_out > 0 {
            warn!(
                framework = %self.tender_id(),
                "{left_out} tasks are not reconciled, since {MAX_OPEN_QUESTIONS} answers are still due"
            );
        }
    }

    async fn set_suppressed(&self, named: &[String], suppressed: bool) -> Result<(), Error> {
        let mut roles = v1::Roles::new();
        roles.roles = self.roles.ours(|role| named.contains(role));
        match suppressed {
            _ if roles.roles.is_empty() && !named.is_empty() => {
                Err(v1::Problem::new(Code::NotFound, "it names none of its own roles").into())
            }
            true => self.driver.suppress(roles).await,
            false => self.driver.revive(roles).await,
        }
    }
}

fn stops_driver(code: &Code) -> bool {
    matches!(code, Code::StaleSession | Code::NotSubscribed | Code::Unavailable | Code::TooFast)
}
