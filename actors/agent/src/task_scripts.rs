//! The prolog and the epilog: holds a task's start and its end back while the operator's script runs.
//!
//! The task has its resources meanwhile. Nothing is journalled: a launch whose prolog was cut short never
//! started, and the launcher tells again of an end whose epilog was.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use bus_schema::AgentName;
use bus_schema::internal::{Allocation, Launch, LaunchId, in_job};
use bus_schema::v1::Reason;
use tokio::sync::{Semaphore, mpsc};
use tracing::{debug, error, warn};

use crate::core::{Effect, Ending, Outcome, Progress};
use crate::script::{Script, Stuck};
use crate::worker::Accounts;
use crate::{AgentError, Config, RunAs};

/// Holds the last failure, so that a restart does not end the drain.
const FAILURE_FILE: &str = "script-failure";
const RUN_AT_ONCE: usize = 64;

pub(crate) struct ScriptEnded(LaunchId, Verdict);

enum Verdict {
    Passed,
    Failed(String),
    NoAccount(String),
}

impl actix::Message for ScriptEnded {
    type Result = ();
}

/// What was held back.
pub(crate) enum Held {
    Start(Arc<Launch>),
    /// The task will not run, but its epilog must.
    NoStart(LaunchId, Outcome),
    End(LaunchId, Box<Ending>),
}

pub(crate) struct TaskScripts {
    agent: AgentName,
    run_as: RunAs,
    prolog: Option<Script>,
    epilog: Option<Script>,
    held: BTreeMap<LaunchId, Held>,
    turns: Arc<Semaphore>,
    ended: mpsc::Sender<ScriptEnded>,
    failure: Option<String>,
    failure_file: PathBuf,
}

impl TaskScripts {
    /// What the receiver brings must be given to [`Self::on_ended`].
    pub(crate) fn open(config: &Config) -> Result<(Self, mpsc::Receiver<ScriptEnded>), AgentError> {
        let failure_file = config.launcher.dir.join(FAILURE_FILE);
        let failure = match fs::read_to_string(&failure_file) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => Some(read.map_err(AgentError::file("read", &failure_file))?),
        };
        let (ended, receiver) = mpsc::channel(RUN_AT_ONCE);
        let scripts = Self {
            agent: config.name.clone(),
            run_as: config.run_as.clone(),
            prolog: config.policy.prolog.clone(),
            epilog: config.policy.epilog.clone(),
            held: BTreeMap::new(),
            turns: Arc::new(Semaphore::new(RUN_AT_ONCE)),
            ended,
            failure,
            failure_file,
        };
        Ok((scripts, receiver))
    }

    /// Why the agent is drained, if a script has failed.
    pub(crate) fn failure(&self) -> Option<String> {
        let agent = &self.agent;
        self.failure.as_ref().map(|it| format!("{it}; mend that, and run `tender undrain {agent}`"))
    }

    pub(crate) fn forget_failure(&mut self) {
        if self.failure.take().is_some()
            && let Err(error) = fs::remove_file(&self.failure_file)
        {
            error!(%error, file = %self.failure_file.display(), "a restart may drain the agent again");
        }
    }

    /// Returns an effect that need not wait for a prolog.
    pub(crate) fn screen_effect(&mut self, effect: Effect) -> Option<Effect> {
        match (effect, self.prolog.clone()) {
            (Effect::Start(launch), Some(prolog)) => {
                let launch = Arc::<Launch>::from(launch);
                self.run("prolog", prolog, &launch.allocation, Some(Arc::downgrade(&launch)));
                self.held.insert(launch.allocation.launch, Held::Start(launch));
                None
            }
            (Effect::Kill { launch, .. }, _) if self.held.contains_key(&launch) => {
                if let Some(held @ Held::Start(_)) = self.held.get_mut(&launch) {
                    let message = "it was killed during its machine's prolog".into();
                    let outcome = Outcome::NotRun { reason: Reason::KillRequested, message };
                    *held = Held::NoStart(launch, outcome);
                }
                None
            }
            (effect, _) => Some(effect),
        }
    }

    /// Turns the end of a live launch into [`Progress::Over`] until its epilog has run.
    pub(crate) fn screen_news(&mut self, live: &Allocation, progress: Progress) -> Progress {
        match (progress, self.epilog.as_ref()) {
            (Progress::Ended(ending), Some(epilog)) if !lacks_account(&ending) => {
                if !self.held.contains_key(&live.launch) {
                    self.run("epilog", epilog.clone(), live, None);
                    self.held.insert(live.launch, Held::End(live.launch, ending.into()));
                }
                Progress::Over
            }
            (progress, _) => progress,
        }
    }

    pub(crate) fn on_ended(&mut self, ScriptEnded(launch, verdict): ScriptEnded) -> Option<Held> {
        let (held, agent) = (self.held.remove(&launch), &self.agent);
        let (reason, message) = match verdict {
            Verdict::Passed => return held,
            Verdict::NoAccount(why) => {
                (Reason::AccountUnusable, format!("the command never ran: on {agent}, {why}"))
            }
            Verdict::Failed(how) => {
                warn!(%launch, "agent {agent} is draining: {how}");
                if let Err(error) = fs::write(&self.failure_file, &how) {
                    error!(%error, file = %self.failure_file.display(), "a restart will end this drain");
                }
                let message = format!("nothing ran on {agent}: {how}; launch it again");
                self.failure = Some(how);
                (Reason::NeverStarted, message)
            }
        };
        held.map(|held| match held {
            Held::Start(_) => Held::NoStart(launch, Outcome::NotRun { reason, message }),
            other => other,
        })
    }

    /// A prolog is skipped if its task, `to_start`, is killed before its turn or has no account here.
    fn run(
        &self,
        name: &'static str,
        script: Script,
        of: &Allocation,
        to_start: Option<Weak<Launch>>,
    ) {
        let mut env = vec![
            ("TENDER_AGENT", self.agent.to_string()),
            ("TENDER_LAUNCH", of.launch.to_string()),
            (in_job::USER_VARIABLE, of.owner.to_string()),
            ("TENDER_GPU_UUIDS", of.gpus.join(",")),
        ];
        // A framework may give its tasks any label.
        let job = of.labels.get("job").filter(|_| of.framework.is_batch());
        env.extend(job.map(|id| ("TENDER_JOB_ID", id.clone())));
        let run_as = self.run_as.clone();
        let (launch, turns, ended) = (of.launch, self.turns.clone(), self.ended.clone());
        actix::spawn(async move {
            let _turn = turns.acquire().await;
            let with_account = move || {
                if let Some(launch) = to_start {
                    let launch = launch.upgrade().ok_or(Verdict::Passed)?;
                    let account = Accounts::default().for_task(&run_as, &launch);
                    env.push(("TENDER_ACCOUNT", account.map_err(Verdict::NoAccount)?.name));
                }
                Ok(env)
            };
            let failed = |how| Verdict::Failed(format!("its {name} {how}"));
            let verdict = match tokio::task::spawn_blocking(with_account).await {
                Ok(Ok(env)) => {
                    script.run(&env, &mut Stuck::default()).await.map_or(Verdict::Passed, failed)
                }
                Ok(Err(skipped)) => skipped,
                Err(error) => failed(format!("cannot be run: {error}")),
            };
            if ended.send(ScriptEnded(launch, verdict)).await.is_err() {
                debug!(%launch, "the agent is stopping, and its next life will settle this");
            }
        });
    }
}

/// A script would fail for such a task, which would then drain one machine after another.
fn lacks_account(ending: &Ending) -> bool {
    matches!(ending.outcome, Outcome::NotRun { reason: Reason::AccountUnusable, .. })
}
