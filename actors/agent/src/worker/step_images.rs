//! Steps that run in an image of their own. Each request for one waits a little for the image, and is
//! repeated until that is there.

use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use bus_schema::internal::LaunchId;
use bus_schema::task::ProcessSpec;
use bus_schema::v1::{Code, Problem, StartStep};
use bus_schema::{UserName, quote};
use tender_host::machine::Account;
use tender_launcher::relay::StepSpec;

use super::pulls::Parts;
use super::{Work, container, host_id};
use crate::Config;

/// Long enough to find an image in the cache.
const LEAST_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct StepImage {
    pub(super) launch: LaunchId,
    pub(super) owner: UserName,
    pub(super) asked: StartStep,
    /// Takes the step with its container, or why it can have none.
    reply: SyncSender<Result<StepSpec, String>>,
}

/// Blocks. Gives the step its container, or tells what it waits for.
pub(crate) fn await_image(
    worker: &SyncSender<Work>,
    launch: LaunchId,
    owner: UserName,
    step: &mut StepSpec,
) -> Result<Option<String>, Problem> {
    let (asked, (reply, answer)) = (step.asked.clone(), mpsc::sync_channel(1));
    let image = quote(asked.image.as_deref().unwrap_or_default());
    let wait = Duration::from_millis(asked.wait_ms).max(LEAST_WAIT);
    let sent =
        worker.try_send(Work::StepImage(Box::new(StepImage { launch, owner, asked, reply })));
    match sent.ok().and_then(|()| answer.recv_timeout(wait).ok()) {
        Some(built) => *step = built.map_err(|cause| Problem::new(Code::BadRequest, cause))?,
        None => return Ok(Some(format!("image {image} is being pulled"))),
    }
    Ok(None)
}

impl StepImage {
    /// That of its allocation, whose sandbox belongs to it.
    pub(super) fn account(&self, config: &Config) -> Result<Account, String> {
        let id = host_id(self.launch).map_err(|error| error.to_string())?;
        let sandbox = std::fs::symlink_metadata(config.launcher.files(&id).sandbox);
        let uid = sandbox.map_err(|error| format!("cannot find the task's user: {error}"))?.uid();
        let account = Account::by_uid(uid).map_err(|error| error.to_string())?;
        account.ok_or_else(|| format!("there is no Unix account with the number {uid}"))
    }

    pub(super) fn answer(self, parts: Result<Parts, String>, gpus: &[String], config: &Config) {
        let built = parts.and_then(|parts| self.build(parts, gpus, config));
        if self.reply.try_send(built).is_err() {
            tracing::debug!("the caller will ask for its step again");
        }
    }

    fn build(&self, parts: Parts, gpus: &[String], config: &Config) -> Result<StepSpec, String> {
        let (account, mut asked) = (self.account(config)?, self.asked.clone());
        let mut process = ProcessSpec::new(Vec::new());
        process.volumes = std::mem::take(&mut asked.volumes);
        process.env.insert("PATH".into(), super::spec::DEFAULT_PATH.into());
        process.env.extend(container::variables(&parts));
        let id = host_id(self.launch).map_err(|error| error.to_string())?;
        let sandbox = config.launcher.files(&id).sandbox;
        let mut container =
            container::furnish(&mut process, parts, &account, gpus, sandbox, config)?;
        let workdir = asked.workdir.take().or(process.workdir).unwrap_or("/".into());
        container.folders.extend([account.home, workdir.clone().into()]);
        (asked.workdir, asked.registry_auth, asked.wait_ms) = (Some(workdir), None, 0);
        Ok(StepSpec { asked, is_exec: false, container: Some((container, process.env)) })
    }
}
