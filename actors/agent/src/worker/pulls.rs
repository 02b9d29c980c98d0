//! Launches that wait for their images. Each image is fetched on a thread of its own, once for all who wait.

mod agreement;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bus_schema::internal::{JobImage, Launch, LaunchId};
use bus_schema::v1::{Reason, RegistryAuth, split_archive};
use bus_schema::{AgentName, UserName, quote};
use tender_host::machine::Account;
use tender_images::driver::Driver;
use tender_images::{
    Cache, Error, Fetched, Image, Kind, Login, Owner, Registries, RegistryPolicy, Source, Watch,
};
use tender_runtime::Bus;
use tracing::warn;

use self::agreement::{Batch, job_of};
use super::step_images::StepImage;
use crate::Config;
use crate::core::Outcome;

const MAX_THREADS: usize = 32;
/// So that one user's slow registry leaves threads for the others.
const MAX_THREADS_PER_USER: usize = 4;
const MAX_STEPS_OF_LAUNCH: usize = 64;
/// A shorter wait needs no explaining.
const FIRST_REPORT: Duration = Duration::from_secs(1);
const REPORT_PERIOD: Duration = Duration::from_secs(2);
const FASTEST_CHECK: Duration = Duration::from_millis(1);
const SLOWEST_CHECK: Duration = Duration::from_millis(20);

/// Launches share a fetch only if they agree on all of this.
#[derive(Clone, PartialEq)]
struct Request {
    owner: Owner,
    /// Whose rights an archive is read with, if not the agent's.
    account: Option<Account>,
    image: String,
    login: Option<Login>,
    /// Once a job's tag has been looked up, a second fetch gets what batch says that it stands for.
    proposal: Option<JobImage>,
    /// Only then is the driver looked for, which takes longer than finding a cached image.
    may_have_gpus: bool,
}

/// What a container is made of.
#[derive(Clone)]
pub(super) struct Parts {
    pub(super) image: Image,
    /// Only a GPU task fails for the lack of it.
    pub(super) driver: Result<Driver, Error>,
}

type Pulled = (Fetched, Result<Driver, Error>);

pub(super) struct Waiting {
    pub(super) launch: Launch,
    pub(super) account: Account,
    report_at: Instant,
}

struct Pull {
    request: Request,
    began: Instant,
    watch: Arc<Watch>,
    thread: Option<JoinHandle<Result<Pulled, Error>>>,
    waiting: BTreeMap<LaunchId, Waiting>,
    /// By their launches and their names.
    steps: BTreeMap<(LaunchId, String), StepImage>,
}

impl Pull {
    /// Once it is not, it is cancelled, and stays only until its thread ends.
    fn is_wanted(&self) -> bool {
        !self.waiting.is_empty() || !self.steps.is_empty()
    }
}

pub(super) struct Pulls {
    agent: AgentName,
    batch: Batch,
    cache: Arc<Cache>,
    registries: Arc<Registries>,
    cdi_dirs: Vec<PathBuf>,
    /// Oldest first. There are no more than the agent has live launches, and threads.
    pulls: Vec<Pull>,
    /// What launches are to be told with the next reports.
    remarks: Vec<(LaunchId, String)>,
    /// The steps whose wait is over.
    pub(super) steps_done: Vec<(StepImage, Result<Parts, String>)>,
}

impl Pulls {
    pub(super) fn open(
        config: &Config,
        bus: Bus,
        is_live: impl Fn(LaunchId) -> bool,
    ) -> Result<Self, Error> {
        let (dir, policy) = (config.launcher.dir.join("images"), &config.policy);
        let is_kept = |pin: &str| pin.split('+').next().unwrap_or(pin).parse().is_ok_and(&is_live);
        let cache = Cache::open(&dir, policy.image_cache_bytes, is_kept)?;
        let (insecure, patience) = (policy.insecure_registries.clone(), policy.pull_timeout);
        Ok(Self {
            agent: config.name.clone(),
            batch: Batch::new(config.name.clone(), bus),
            cache: Arc::new(cache),
            registries: Arc::new(Registries::new(RegistryPolicy { insecure, patience })),
            cdi_dirs: policy.cdi_dirs.clone(),
            pulls: Vec::new(),
            remarks: Vec::new(),
            steps_done: Vec::new(),
        })
    }

    /// How soon to look whether a pull has ended. That of a cached image takes next to no time.
    pub(super) fn next_check(&self) -> Option<Duration> {
        Some(self.pulls.last()?.began.elapsed().clamp(FASTEST_CHECK, SLOWEST_CHECK))
    }

    pub(super) fn add(&mut self, launch: Launch, image: String, account: Account, switches: bool) {
        let (owner, login) = (&launch.allocation.owner, launch.process.registry_auth.as_ref());
        let may_have_gpus = !launch.allocation.gpus.is_empty();
        let request =
            Request { may_have_gpus, ..Request::new(owner, &account, switches, image, login) };
        let report_at = Instant::now() + FIRST_REPORT;
        self.join(request, Waiting { launch, account, report_at });
    }

    /// One that finds no room gets no answer, and is asked for again.
    pub(super) fn add_step(&mut self, step: StepImage, account: Account, switches: bool) {
        let (image, login) = (step.asked.image.clone(), step.asked.registry_auth.as_ref());
        let request =
            Request::new(&step.owner, &account, switches, image.unwrap_or_default(), login);
        let key = (step.launch, step.asked.exec.clone());
        let others = self.pulls.iter().flat_map(|pull| pull.steps.keys());
        if others.filter(|other| other.0 == key.0 && **other != key).count() < MAX_STEPS_OF_LAUNCH {
            self.pull_of(request).steps.insert(key, step);
        }
    }

    fn join(&mut self, request: Request, waiting: Waiting) {
        self.pull_of(request).waiting.insert(waiting.launch.allocation.launch, waiting);
    }

    fn pull_of(&mut self, request: Request) -> &mut Pull {
        let found = self.pulls.iter().position(|it| it.request == request && it.is_wanted());
        let at = found.unwrap_or_else(|| {
            let (watch, waiting, steps) = <(Arc<Watch>, _, _)>::default();
            watch.say("waiting for other pulls to end");
            self.pulls.push(Pull {
                request,
                began: Instant::now(),
                watch,
                thread: None,
                waiting,
                steps,
            });
            self.pulls.len() - 1
        });
        &mut self.pulls[at]
    }

    /// Tells whether the launch itself was waiting. Its steps wait no longer either.
    pub(super) fn withdraw(&mut self, launch: LaunchId) -> bool {
        let mut was_waiting = false;
        for pull in &mut self.pulls {
            was_waiting |= pull.waiting.remove(&launch).is_some();
            pull.steps.retain(|(own, _), _| *own != launch);
            if !pull.is_wanted() {
                pull.watch.cancel();
            }
        }
        was_waiting
    }

    /// Starts what there is room for, and returns the launches whose wait is over.
    pub(super) fn advance(&mut self) -> Vec<(Waiting, Result<Parts, Outcome>)> {
        let is_over = |pull: &mut Pull| {
            pull.thread.as_ref().map_or(!pull.is_wanted(), JoinHandle::is_finished)
        };
        let mut over = Vec::new();
        for mut pull in self.pulls.extract_if(.., is_over) {
            let panicked = |_| Err(Error::new(Kind::Local, "its pull has panicked"));
            let result = pull.thread.take().map(|thread| thread.join().unwrap_or_else(panicked));
            over.extend(result.map(|result| (pull, result)));
        }
        while let Some(next) = self.next_to_start() {
            match self.spawn(&self.pulls[next]) {
                Ok(thread) => self.pulls[next].thread = Some(thread),
                Err(cause) => {
                    let error = Error::new(Kind::Local, format!("no thread starts: {cause}"));
                    over.push((self.pulls.remove(next), Err(error)));
                }
            }
        }
        let mut done = Vec::new();
        for (pull, result) in over {
            for step in pull.steps.into_values() {
                let pinned = result.clone().and_then(|(Fetched { image, .. }, driver)| {
                    let key = BuildHasherDefault::<DefaultHasher>::new().hash_one(image.rootfs());
                    let pinned = self.cache.pin(&format!("{}+{key:x}", step.launch), &image);
                    pinned.map(|()| Parts { image, driver })
                });
                let (agent, image) = (&self.agent, quote(&pull.request.image));
                let failed = |error| format!("{agent} cannot get image {image}: {error}");
                self.steps_done.push((step, pinned.map_err(failed)));
            }
            let result = result.map_err(|error| failure(&self.agent, &pull.request.image, &error));
            if let Ok((Fetched { unconfirmed: Some(cause), .. }, _)) = &result {
                let (agent, image) = (&self.agent, quote(&pull.request.image));
                let remark =
                    format!("{agent} goes by its cached copy of image {image}, since {cause}");
                warn!("{remark}");
                self.remarks.extend(pull.waiting.keys().map(|&id| (id, remark.clone())));
            }
            for (id, waiting) in pull.waiting {
                let resolved =
                    result.as_ref().ok().and_then(|(fetched, _)| fetched.resolved.clone());
                if let Some((job, digest)) = job_of(&waiting.launch.allocation).zip(resolved) {
                    let proposal = Some(JobImage { job, digest });
                    self.join(Request { proposal, ..pull.request.clone() }, waiting);
                    continue;
                }
                let pinned = result.clone().and_then(|(fetched, driver)| {
                    let parts = Parts { image: fetched.image, driver };
                    let pinned = self.cache.pin(&id.to_string(), &parts.image);
                    pinned.map(|()| parts).map_err(|it| super::agent_error(&self.agent, it))
                });
                done.push((waiting, pinned));
            }
        }
        done
    }

    /// How far each launch that is due a report has got.
    pub(super) fn reports(&mut self) -> Vec<(LaunchId, String)> {
        let (now, mut reports) = (Instant::now(), std::mem::take(&mut self.remarks));
        for Pull { request, watch, waiting, .. } in &mut self.pulls {
            for (&id, waiting) in waiting.iter_mut().filter(|(_, it)| it.report_at <= now) {
                waiting.report_at = now + REPORT_PERIOD;
                let (agent, image) = (&self.agent, quote(&request.image));
                reports
                    .push((id, format!("{agent} is pulling image {image}: {}", watch.progress())));
            }
        }
        reports
    }

    /// The launch has ended, so its image may be evicted.
    pub(super) fn release(&mut self, launch: LaunchId) {
        self.withdraw(launch);
        if let Err(error) = self.cache.unpin(&launch.to_string()) {
            warn!(%launch, "{error}");
        }
    }

    fn next_to_start(&self) -> Option<usize> {
        let running: Vec<_> = self.pulls.iter().filter(|pull| pull.thread.is_some()).collect();
        let has_room = |user: &str| {
            let own = running.iter().filter(|pull| pull.request.owner.user == user);
            running.len() < MAX_THREADS && own.count() < MAX_THREADS_PER_USER
        };
        self.pulls
            .iter()
            .position(|pull| pull.thread.is_none() && has_room(&pull.request.owner.user))
    }

    fn spawn(&self, pull: &Pull) -> std::io::Result<JoinHandle<Result<Pulled, Error>>> {
        let (mut request, watch, cache) =
            (pull.request.clone(), pull.watch.clone(), self.cache.clone());
        let (registries, cdi_dirs) = (self.registries.clone(), self.cdi_dirs.clone());
        let batch = self.batch.clone();
        thread::Builder::new().name("image-pull".into()).spawn(move || {
            if let Some(proposal) = &request.proposal {
                request.image = format!("{}@{}", request.image, batch.agree(proposal, &watch)?);
            }
            let source = request.source(&registries)?;
            let fetched = tender_images::fetch(&cache, &request.owner, source, &watch)?;
            let driver = request.may_have_gpus.then(|| Driver::find(&cdi_dirs));
            Ok((fetched, driver.unwrap_or(Ok(Driver::default()))))
        })
    }
}

impl Drop for Pulls {
    fn drop(&mut self) {
        self.pulls.iter().for_each(|pull| pull.watch.cancel());
    }
}

impl Request {
    fn new(
        owner: &UserName,
        account: &Account,
        switches: bool,
        image: String,
        login: Option<&RegistryAuth>,
    ) -> Self {
        Self {
            owner: Owner { user: owner.to_string(), uid: account.uid, gid: account.gid },
            account: switches.then(|| account.clone()),
            image,
            login: login.map(|auth| Login {
                username: auth.username.clone(),
                password: auth.password.0.clone(),
            }),
            proposal: None,
            may_have_gpus: true,
        }
    }

    fn source<'a>(&'a self, registries: &'a Registries) -> Result<Source<'a>, Error> {
        let Some((_, path)) = split_archive(&self.image) else {
            return Ok(Source::Registry {
                reference: &self.image,
                login: self.login.as_ref(),
                registries,
            });
        };
        let opened = tender_host::open_as(self.account.as_ref(), path.as_ref());
        opened.map(Source::Archive).map_err(|cause| {
            let is_denied = cause.kind() == ErrorKind::PermissionDenied;
            Error::new(
                if is_denied { Kind::AccessDenied } else { Kind::NotFound },
                format!(
                    "it cannot be opened: {cause}; put it where the task's user can read it there"
                ),
            )
        })
    }
}

fn failure(agent: &AgentName, image: &str, error: &Error) -> Outcome {
    let reason = match error.kind {
        Kind::NotFound => Reason::ImageNotFound,
        Kind::AccessDenied => Reason::ImageAccessDenied,
        Kind::Corrupt => Reason::ImageCorrupt,
        Kind::TooLarge => Reason::ImageTooLarge,
        Kind::Unreachable | Kind::Busy | Kind::Cancelled => Reason::ImagePullFailed,
        Kind::Local => Reason::AgentError,
    };
    let message =
        format!("the command never ran: {agent} cannot get image {}: {error}", quote(image));
    Outcome::NotRun { reason, message }
}
