//! What waits, and the cluster's chief reason for that in a few words.

use std::collections::BTreeSet;
use std::fmt;

use bus_schema::v1::{
    AgentRow, AgentState, Cause, Code, Finding, JobId, JobRow, Standing, TimeRange, WhyFramework,
};
use bus_schema::{FrameworkId, Milli, Resources, RoleName, Seconds, UserName, WantId};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tender_client::{Client, Error};

use super::Census;

/// Each explanation has every shard look at every agent.
const JOBS_EXPLAINED: usize = 24;
const FRAMEWORKS_EXPLAINED: usize = 8;
const WANTS_KEPT_PER_FRAMEWORK: usize = 4;
const ASKED_AT_ONCE: usize = 4;

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Waiter {
    Job { job: Box<JobRow>, waited_secs: Option<Seconds>, start: Option<TimeRange> },
    Want { framework: String, want: Option<WantId> },
}

impl fmt::Display for Waiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job { job, .. } => write!(f, "job {}", job.id),
            Self::Want { framework, .. } => write!(f, "framework {framework}"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Obstacle {
    pub cause: Cause,
    /// A few words, such as "it would exceed its role's limit".
    pub label: String,
    /// The particulars.
    pub message: String,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Wait {
    #[serde(flatten)]
    pub who: Waiter,
    /// For each task.
    pub resources: Resources,
    pub gpu_mem_mib: Option<u64>,
    pub mig: Option<String>,
    pub obstacle: Obstacle,
    /// All that the cluster says, the obstacle included.
    pub findings: Vec<Finding>,
}

pub(super) async fn read(
    client: &Client,
    census: &Census,
    jobs: &[JobRow],
) -> Result<Vec<Wait>, Error> {
    let jobs = stream::iter(jobs_to_explain(jobs)).map(|id| of_job(client, census, id));
    let mut waits: Vec<Wait> = jobs.buffered(ASKED_AT_ONCE).try_concat().await?;
    let waiting = census.frameworks.iter().filter(|it| it.row.waiting > 0).map(|it| it.id());
    let waiting: Vec<_> = waiting.filter(|id| !id.is_batch()).take(FRAMEWORKS_EXPLAINED).collect();
    let wants = stream::iter(waiting).map(|id| of_framework(client, census, id));
    waits.extend(wants.buffered(ASKED_AT_ONCE).try_concat().await?);
    Ok(waits)
}

/// Jobs that have this in common wait for the same, and are shown as one.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Likeness<'a> {
    owner: (&'a UserName, &'a RoleName),
    needs: (&'a Resources, Option<u64>, Option<&'a str>),
    gang_size: Option<u64>,
    priority: i64,
    own_cause: Option<&'a Cause>,
}

impl<'a> Likeness<'a> {
    pub fn of(job: &'a JobRow) -> Self {
        Self {
            owner: (&job.user, &job.role),
            needs: (&job.resources, job.gpu_mem_mib, job.mig.as_deref()),
            gang_size: job.gang.then_some(job.tasks.total),
            priority: job.priority.into(),
            own_cause: job.waits_for.as_ref().filter(|&cause| *cause != Cause::EarlierJobs),
        }
    }
}

/// The first of each likeness, so that one user's thousand like jobs do not hide another's.
fn jobs_to_explain(jobs: &[JobRow]) -> Vec<JobId> {
    let mut seen = BTreeSet::new();
    let first = jobs.iter().filter(|job| job.tasks.queued > 0 && seen.insert(Likeness::of(job)));
    first.take(JOBS_EXPLAINED).map(|job| job.id).collect()
}

async fn of_job(client: &Client, census: &Census, id: JobId) -> Result<Vec<Wait>, Error> {
    let Some(why) = unless_gone(client.why(id).await)?.filter(|it| it.job.tasks.queued > 0) else {
        return Ok(Vec::new());
    };
    let resources = why.job.resources.clone();
    let who =
        Waiter::Job { job: Box::new(why.job), waited_secs: why.waited_secs, start: why.start };
    Ok(vec![Wait::new(who, resources, why.standing, why.causes, &census.agents)])
}

async fn of_framework(
    client: &Client,
    census: &Census,
    id: FrameworkId,
) -> Result<Vec<Wait>, Error> {
    let mut question = WhyFramework::new(id.name.clone());
    question.user = Some(id.user.clone());
    let why = unless_gone(client.why_framework(&question).await)?.unwrap_or_default();
    let is_unmet = |it: &Standing| it.causes.iter().all(|it| it.code != Cause::Satisfied);
    let wait = |standing: Standing| {
        let who = Waiter::Want { framework: id.to_string(), want: standing.want.clone() };
        let resources = standing.resources.clone().unwrap_or_default();
        Wait::new(who, resources, Some(standing), why.causes.clone(), &census.agents)
    };
    Ok(why.wants.into_iter().filter(is_unmet).take(WANTS_KEPT_PER_FRAMEWORK).map(wait).collect())
}

/// It may have gone since it was listed.
fn unless_gone<T>(answer: Result<T, Error>) -> Result<Option<T>, Error> {
    answer
        .map(Some)
        .or_else(|it| if it.code() == Some(Code::NotFound) { Ok(None) } else { Err(it) })
}

impl Wait {
    pub(crate) fn new(
        who: Waiter,
        resources: Resources,
        standing: Option<Standing>,
        mut findings: Vec<Finding>,
        agents: &[AgentRow],
    ) -> Self {
        let never_fits = standing.as_ref().is_some_and(|it| it.never_fits);
        let chief = Standing::chief_with(standing.as_ref(), &findings);
        let obstacle = Obstacle::of(chief, never_fits, &resources, agents);
        let (gpu_mem_mib, mig) =
            standing.as_ref().map(|it| (it.gpu_mem_mib, it.mig.clone())).unwrap_or_default();
        findings.splice(..0, standing.into_iter().flat_map(|it| it.causes));
        Self { who, resources, gpu_mem_mib, mig, obstacle, findings }
    }

    pub fn is_for_gpus(&self) -> bool {
        self.resources.gpus > Milli::ZERO || self.gpu_mem_mib.is_some() || self.mig.is_some()
    }
}

impl Obstacle {
    fn of(
        chief: Option<&Finding>,
        never_fits: bool,
        shape: &Resources,
        agents: &[AgentRow],
    ) -> Self {
        let room = Room::of(shape, agents);
        let (cause, message) = chief
            .map_or((Cause::NextInLine, String::new()), |it| (it.code.clone(), it.message.clone()));
        let label = match (&cause, room.lacks) {
            _ if never_fits => label(&Cause::NeverFits),
            (Cause::Busy, Some(kind)) => format!("the agents with free GPUs are short of {kind}"),
            (Cause::Busy, None) if shape.gpus > Milli::ZERO && room.free_gpus >= shape.gpus.0 => {
                "the free GPUs are scattered".into()
            }
            _ => label(&cause),
        };
        Self { cause, label, message }
    }
}

/// What no task holds on the agents that are open to all.
#[derive(Default)]
struct Room {
    /// In thousandths, on open agents.
    free_gpus: u64,
    /// What an open agent lacks although it has the GPUs.
    lacks: Option<String>,
}

impl Room {
    fn of(shape: &Resources, agents: &[AgentRow]) -> Self {
        let mut room = Self::default();
        let is_open = |it: &&AgentRow| it.state == AgentState::Active && it.reserved_for.is_none();
        for agent in agents.iter().filter(is_open) {
            let healthy = agent.gpus.iter().filter(|gpu| gpu.healthy && gpu.mig.is_none());
            let parts = healthy.map(|gpu| Milli::ONE.0.saturating_sub(gpu.used.0));
            let usable = parts.clone().filter(|&part| part >= shape.gpus.min(Milli::ONE).0);
            let free = agent.total.minus(&agent.used).with_gpus(Milli(usable.sum()));
            room.free_gpus += parts.sum::<u64>();
            if room.lacks.is_none() && Milli::ZERO < shape.gpus && shape.gpus <= free.gpus {
                room.lacks = shape.shortage_in(&free).map(|kind| kind.to_string());
            }
        }
        room
    }
}

fn label(cause: &Cause) -> String {
    let words = match cause {
        Cause::NoAgents => "there are no agents",
        Cause::NeverFits => "no agent could ever run it",
        Cause::Busy => "too little is free",
        Cause::Constraint => "its constraints rule out what is free",
        Cause::Avoided => "its framework avoids some agents",
        Cause::Reservation => "what is free is reserved",
        Cause::Unreachable => "agents are unreachable",
        Cause::Draining => "agents are draining",
        Cause::Headroom => "what is free is kept for GPU tasks",
        Cause::Hold => "what is free is held for work that is ahead or level",
        Cause::OpenOffer => "what is free is in unanswered offers",
        Cause::Filtered => "its framework declined what is free",
        Cause::Limit => "it would exceed its role's limit",
        Cause::Guarantee => "what is free is guaranteed to another role",
        Cause::FairShare => "others are ahead by fair share",
        Cause::NextInLine => "it is next in line",
        Cause::Reclaiming => "other tasks are making way",
        Cause::Gang => "there is room for only part of its gang",
        Cause::Suppressed => "its framework has suppressed offers",
        Cause::Silent => "its framework is silent",
        Cause::OfferWindow => "its framework declines or ignores offers",
        Cause::Pace => "offers are being made as fast as they are answered",
        Cause::Fits => "it fits, and is about to get an offer",
        Cause::EarlierJobs => "earlier jobs go first",
        Cause::Dependency => "another job must finish first",
        Cause::JobHeld => "it is on hold",
        Cause::BeginTime => "its time to begin has not come",
        Cause::ArrayLimit => "its array is at its own limit",
        Cause::ShardSilent => "a shard is not answering",
        Cause::Failover => "a server has just taken over",
        other => return other.as_str().replace('_', " "),
    };
    words.into()
}
