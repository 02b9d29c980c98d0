//! What every user may see, from the shared view.
//!
//! The view asks with the server's credentials, which may see more. So nothing of a command, an
//! environment, a task's labels or its output may pass through here.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::response::{IntoResponse, Response};
use bus_schema::v1::{Code, JobState, ListUsage, TaskRow};
use bus_schema::{AgentName, FrameworkId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Site;
use super::failure::Failure;
use crate::overview::{Filter, Overview, job_of};
use crate::view::{GpuState, Reading, Snapshot, Wait, Waiter, gpu_states, no_answer_yet, now_ms};

const ROWS_SHOWN: usize = 200;

type Answer = Result<Response, Failure>;

/// Every answer tells how far it can be trusted.
#[derive(Serialize)]
struct Dated<T> {
    now_ms: u64,
    age_ms: u128,
    /// Why it is not newer.
    problem: Option<String>,
    #[serde(flatten)]
    body: T,
}

fn dated<T>(reading: &Reading<T>, body: impl Serialize) -> Answer {
    let (age_ms, problem) = (reading.age().as_millis(), reading.error.as_ref());
    let problem = problem.map(ToString::to_string);
    Ok(Json(Dated { now_ms: now_ms(), age_ms, problem, body }).into_response())
}

fn value<T>(reading: &Reading<T>) -> Result<&T, Failure> {
    match (&reading.value, &reading.error) {
        (Some(value), error) if error.as_ref().and_then(|it| it.code()) != Some(Code::NotFound) => {
            Ok(value)
        }
        (_, error) => Err(error.clone().unwrap_or_else(no_answer_yet).into()),
    }
}

/// The first of the live tasks that are `wanted`, and how many there are. A page does without them
/// rather than fail.
async fn tasks(site: &Site, snapshot: &Snapshot, wanted: impl Fn(&TaskRow) -> bool) -> Value {
    let reading = site.view.tasks().await;
    let tasks = match value(&reading) {
        Ok(tasks) => tasks.iter().filter(|task| wanted(task)),
        Err(Failure(_, problem)) => return json!({"rows": [], "count": 0, "problem": problem}),
    };
    let row = |task: &TaskRow| {
        let job = job_of(snapshot, task).map(|job| json!({"id": job.id, "name": job.name}));
        let mut task = task.clone();
        task.labels.clear();
        json!({"task": task, "job": job})
    };
    let rows: Vec<_> = tasks.clone().take(ROWS_SHOWN).map(row).collect();
    json!({"rows": rows, "count": tasks.count()})
}

#[derive(Deserialize)]
pub struct Span {
    #[serde(default)]
    span_secs: u64,
}

pub async fn overview(
    State(site): State<Arc<Site>>,
    Query(filter): Query<Filter>,
    Query(Span { span_secs }): Query<Span>,
) -> Answer {
    #[derive(Serialize)]
    struct Body<'a> {
        #[serde(flatten)]
        overview: Overview<'a>,
        history: Vec<crate::view::Sample>,
    }
    let reading = site.view.snapshot().await;
    let snapshot = value(&reading)?;
    let mut tasks = None;
    if snapshot.census.count(GpuState::Idle) > 0 {
        tasks = site.view.tasks().await.value;
    }
    let overview = Overview::new(snapshot, tasks.as_deref().map_or(&[], Vec::as_slice), &filter);
    dated(&reading, Body { overview, history: site.view.history(Duration::from_secs(span_secs)) })
}

pub async fn agent(State(site): State<Arc<Site>>, Path(name): Path<String>) -> Answer {
    let (name, reading): (AgentName, _) = (name.parse()?, site.view.snapshot().await);
    let snapshot = value(&reading)?;
    let agent = snapshot.census.agents.iter().find(|agent| agent.name == name);
    let agent = agent.ok_or_else(|| Failure::not_found(format!("there is no agent {name}")))?;
    let tasks = tasks(&site, snapshot, |task| task.agent == name).await;
    let states: Vec<_> = gpu_states(agent).collect();
    dated(&reading, json!({"agent": agent, "gpu_states": states, "tasks": tasks}))
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct JobFilter {
    /// An id, or part of a name, user or role.
    find: String,
    state: Option<JobState>,
}

pub async fn jobs(State(site): State<Arc<Site>>, Query(filter): Query<JobFilter>) -> Answer {
    let reading = site.view.snapshot().await;
    let (snapshot, wanted) = (value(&reading)?, filter.find.trim().to_lowercase());
    let has = |text: &str| text.to_lowercase().contains(&wanted);
    let mut counts: BTreeMap<&JobState, usize> = BTreeMap::new();
    let mut jobs: Vec<_> = (snapshot.jobs.iter())
        .filter(|job| {
            [&job.name, job.user.as_str(), job.role.as_str()].into_iter().any(has)
                || job.id.to_string() == wanted
        })
        .inspect(|job| *counts.entry(&job.state).or_default() += 1)
        .filter(|job| filter.state.as_ref().is_none_or(|state| job.state == *state))
        .collect();
    let matching = jobs.len();
    jobs.sort_by_key(|job| (job.state.is_final(), Reverse(job.id)));
    jobs.truncate(ROWS_SHOWN);
    dated(&reading, json!({"jobs": jobs, "matching": matching, "counts": counts}))
}

pub async fn job(State(site): State<Arc<Site>>, Path(id): Path<String>) -> Answer {
    let id = id.parse()?;
    let (cluster, reading) = tokio::join!(site.view.snapshot(), site.view.job(id));
    let reading = reading?;
    let (why, snapshot) = (value(&reading)?, value(&cluster)?);
    let wait = (why.job.tasks.queued > 0).then(|| {
        let who = Waiter::Job {
            job: Box::new(why.job.clone()),
            waited_secs: why.waited_secs,
            start: why.start,
        };
        let (shape, agents) = (why.job.resources.clone(), &snapshot.census.agents);
        Wait::new(who, shape, why.standing.clone(), why.causes.clone(), agents)
    });
    let tasks =
        tasks(&site, snapshot, |it| job_of(snapshot, it).is_some_and(|it| it.id == id)).await;
    dated(&reading, json!({"job": why.job, "wait": wait, "causes": why.causes, "tasks": tasks}))
}

pub async fn usage(State(site): State<Arc<Site>>, Query(period): Query<ListUsage>) -> Answer {
    let rows = site.view.usage(period).await?;
    Ok(Json(Dated { now_ms: now_ms(), age_ms: 0, problem: None, body: json!({"rows": rows}) })
        .into_response())
}

pub async fn frameworks(State(site): State<Arc<Site>>) -> Answer {
    let reading = site.view.snapshot().await;
    let mut frameworks: Vec<_> = value(&reading)?.census.frameworks.iter().collect();
    let count = frameworks.len();
    frameworks.sort_by_key(|it| (it.conduct, Reverse(it.row.tasks + it.row.waiting > 0)));
    frameworks.truncate(ROWS_SHOWN);
    dated(&reading, json!({"frameworks": frameworks, "count": count}))
}

pub async fn framework(State(site): State<Arc<Site>>, Path(id): Path<String>) -> Answer {
    let (id, reading): (FrameworkId, _) = (id.parse()?, site.view.snapshot().await);
    let snapshot = value(&reading)?;
    let framework = snapshot.census.frameworks.iter().find(|it| it.id() == id);
    let framework =
        framework.ok_or_else(|| Failure::not_found(format!("there is no framework {id}")))?;
    // A job's task is listed under the job's user.
    let is_own = |task: &TaskRow| match job_of(snapshot, task) {
        Some(_) => id.is_batch(),
        None => task.user == id.user && task.framework == id.name,
    };
    let (why, tasks) = tokio::join!(site.view.framework(&id), tasks(&site, snapshot, is_own));
    let why = why?;
    dated(&reading, json!({"framework": framework, "why": value(&why)?, "tasks": tasks}))
}
