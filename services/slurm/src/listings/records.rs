//! Tender's jobs as Slurm lists them: a row for each job, and for an array one for each element that has
//! started and one for the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use anyhow::{Context, Result};
use bus_schema::UserName;
use bus_schema::v1::{
    Attempt, Cause, Code, Follow, JobRow, JobSpec, JobState, JobTasks, ListJobs, MAX_LISTED_IDS,
    Reason, Verdict,
};
use bus_schema::{AgentName, Indexes, Milli, Seconds, quote};
use futures_util::{StreamExt, TryStreamExt, stream};
use tender_cli::moments::now_ms;
use tender_client::Client;

use crate::getopt::Given;
use crate::ids::{self, Target};
use crate::{hostlist, request};

const ASKED_AT_ONCE: usize = 16;

/// Its code and its name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct State(pub &'static str, pub &'static str);

impl State {
    pub const PENDING: Self = Self("PD", "PENDING");
    pub const RUNNING: Self = Self("R", "RUNNING");
    pub const COMPLETED: Self = Self("CD", "COMPLETED");
    pub const FAILED: Self = Self("F", "FAILED");
    pub const CANCELLED: Self = Self("CA", "CANCELLED");
    const TIMEOUT: Self = Self("TO", "TIMEOUT");
    const OUT_OF_MEMORY: Self = Self("OOM", "OUT_OF_MEMORY");
    const NODE_FAIL: Self = Self("NF", "NODE_FAIL");
    const PREEMPTED: Self = Self("PR", "PREEMPTED");
    /// No job is ever in the later ones, which may be asked for all the same.
    #[rustfmt::skip]
    const ALL: [Self; 18] = [
        Self::PENDING, Self::RUNNING, Self::COMPLETED, Self::FAILED, Self::CANCELLED, Self::TIMEOUT,
        Self::OUT_OF_MEMORY, Self::NODE_FAIL, Self::PREEMPTED,
        Self("CG", "COMPLETING"), Self("CF", "CONFIGURING"), Self("S", "SUSPENDED"), Self("ST", "STOPPED"),
        Self("BF", "BOOT_FAIL"), Self("DL", "DEADLINE"), Self("RQ", "REQUEUED"), Self("RS", "RESIZING"), Self("RV", "REVOKED"),
    ];

    pub fn is_final(self) -> bool {
        self != Self::PENDING && self != Self::RUNNING
    }

    /// Those that an option lists. `None` if it is not given.
    pub fn listed(given: &Given, option: &str) -> Result<Option<Vec<Self>>> {
        let read = |word: &str| {
            let is_it = |it: &Self| ["ALL", it.0, it.1].contains(&word.to_uppercase().as_str());
            let found: Vec<_> = Self::ALL.into_iter().filter(is_it).collect();
            Some(found)
                .filter(|it| !it.is_empty())
                .with_context(|| format!("Invalid job state specified: {}", quote(word)))
        };
        let states = given.list(option).map(read).collect::<Result<Vec<_>>>()?;
        Ok(given.has(option).then(|| states.concat()))
    }

    /// With the exit code and the signal, as in `ExitCode`.
    fn of_failure(reason: Option<&Reason>, code: u8) -> (Self, (u8, u8)) {
        match reason {
            Some(Reason::TimeLimit) => (Self::TIMEOUT, (0, 0)),
            Some(Reason::OutOfMemory) => (Self::OUT_OF_MEMORY, (0, 125)),
            Some(Reason::Reclaimed) => (Self::PREEMPTED, (0, 0)),
            Some(Reason::AgentLost | Reason::MachineShutdown | Reason::MachineOutOfMemory) => {
                (Self::NODE_FAIL, (1, 0))
            }
            Some(Reason::Signal) => (Self::FAILED, (0, code & 127)),
            _ => (Self::FAILED, (code, 0)),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    Whole,
    Element(u32),
    /// With the `%N` of the array, if they wait.
    Elements(Indexes, Option<u32>),
}

#[derive(Debug, Clone)]
pub struct Record {
    pub job: Rc<JobRow>,
    pub part: Part,
    pub state: State,
    pub nodes: Vec<AgentName>,
    pub started_ms: Option<u64>,
    pub ended_ms: Option<u64>,
    pub limit: Option<Seconds>,
    /// The code and the signal.
    pub exit: (u8, u8),
    pub restarts: u32,
    pub cpu_time: Seconds,
    pub peak_mem_mib: u64,
    /// Why it waits, or why it failed.
    pub cause: Option<Cause>,
    pub failure: Option<Reason>,
    /// Only where a table needs it, and only for its owner.
    pub spec: Option<Rc<JobSpec>>,
    /// It is the row of the job's script, beneath the job's own.
    pub is_batch_step: bool,
}

impl Record {
    fn of(job: Rc<JobRow>) -> Self {
        let code = job.exit_code.unwrap_or(0);
        let (state, exit) = match job.state {
            JobState::Queued => (State::PENDING, (0, 0)),
            JobState::Finished if code == 0 => (State::COMPLETED, (0, 0)),
            JobState::Finished | JobState::Failed => State::of_failure(job.failure.as_ref(), code),
            JobState::Cancelled => (State::CANCELLED, (0, 0)),
            _ => (State::RUNNING, (0, 0)),
        };
        let is_pending = state == State::PENDING;
        Self {
            part: Part::Whole,
            state,
            nodes: if is_pending { Vec::new() } else { job.agents.clone() },
            started_ms: job.started_at_ms.filter(|_| !is_pending),
            ended_ms: job.ended_at_ms,
            limit: job.time_limit_secs,
            exit,
            restarts: 0,
            cpu_time: job.usage.cpu_secs,
            peak_mem_mib: job.usage.peak_mem_mib,
            cause: job.waits_for.clone(),
            failure: job.failure.clone(),
            spec: None,
            is_batch_step: false,
            job,
        }
    }

    /// A part of this job that has not started.
    fn part(&self, part: Part, state: State) -> Self {
        let (nodes, started_ms, exit, cpu_time, peak_mem_mib, failure) = Default::default();
        let ended_ms = self.ended_ms.filter(|_| state.is_final());
        Self {
            part,
            state,
            nodes,
            started_ms,
            ended_ms,
            exit,
            cpu_time,
            peak_mem_mib,
            failure,
            ..self.clone()
        }
    }

    fn ended_element(&self, attempt: &Attempt) -> Self {
        let code = attempt.signal.or(attempt.exit_code).unwrap_or(1) as u8;
        let (state, exit) = match (&attempt.verdict, attempt.reason.as_ref()) {
            (Some(Verdict::Finished), None) => (State::COMPLETED, (0, 0)),
            (Some(Verdict::Cancelled), _) => (State::CANCELLED, (0, 0)),
            (_, reason) => State::of_failure(reason, code),
        };
        Self {
            nodes: attempt.agent.iter().cloned().collect(),
            started_ms: attempt
                .at_ms
                .zip(attempt.run_secs)
                .map(|(end, ran)| end.saturating_sub(ran.as_millis())),
            ended_ms: attempt.at_ms,
            exit,
            restarts: attempt.number.saturating_sub(1),
            cpu_time: attempt.cpu_secs.unwrap_or_default(),
            peak_mem_mib: attempt.peak_mem_mib.unwrap_or(0),
            failure: attempt.reason.clone().filter(|_| state != State::CANCELLED),
            ..self.part(Part::Element(attempt.index), state)
        }
    }

    /// `42`, `42_7` or `42_[3-9%2]`
    pub fn id(&self) -> String {
        let index = self.index().map(|it| {
            if matches!(self.part, Part::Element(_)) {
                format!("_{it}")
            } else {
                format!("_[{it}]")
            }
        });
        format!("{}{}{}", self.job.id, index.unwrap_or_default(), self.step())
    }

    pub fn raw_id(&self) -> String {
        match self.part {
            Part::Element(index) => {
                format!("{}{}", ids::element_id(self.job.id, index), self.step())
            }
            _ => format!("{}{}", self.job.id, self.step()),
        }
    }

    fn step(&self) -> &str {
        if self.is_batch_step { ".batch" } else { "" }
    }

    pub fn index(&self) -> Option<String> {
        match &self.part {
            Part::Whole => None,
            Part::Element(index) => Some(index.to_string()),
            Part::Elements(indexes, at_once) => {
                // Programs expand ranges, but not those with a step.
                let text = indexes.to_string();
                let text = if text.contains(':') {
                    Vec::from_iter(indexes.iter().map(|it| it.to_string())).join(",")
                } else {
                    text
                };
                Some(format!(
                    "{text}{}",
                    at_once.map(|count| format!("%{count}")).unwrap_or_default()
                ))
            }
        }
    }

    /// A row for each of its elements.
    pub fn elements(self) -> Vec<Self> {
        match &self.part {
            Part::Elements(indexes, _) => indexes
                .iter()
                .map(|it| Self { part: Part::Element(it), ..self.part(Part::Whole, self.state) })
                .collect(),
            _ => vec![self],
        }
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.job.labels.get(&request::label(name)).map(String::as_str)
    }

    pub fn partition(&self) -> &str {
        self.label("partition").unwrap_or("main")
    }

    pub fn account(&self) -> &str {
        self.label("account").unwrap_or(self.job.role.as_str())
    }

    pub fn qos(&self) -> &str {
        self.label("qos").unwrap_or("normal")
    }

    pub fn node_count(&self) -> u64 {
        if self.job.gang { self.job.tasks.total } else { 1 }
    }

    pub fn node_list(&self) -> String {
        hostlist::pack(&Vec::from_iter(self.nodes.iter().map(AgentName::as_str)))
    }

    pub fn tasks(&self) -> String {
        self.label("tasks").map_or(self.node_count().to_string(), String::from)
    }

    pub fn cpus(&self) -> u64 {
        (self.job.resources.cpus.0 * self.node_count()).div_ceil(Milli::ONE.0)
    }

    pub fn tres(&self) -> String {
        let (each, nodes) = (&self.job.resources, self.node_count());
        let gpus = match crate::allocation::gpus_of(&self.job) {
            Milli::ZERO => String::new(),
            gpus => format!(",gres/gpu={}", Milli(gpus.0 * nodes)),
        };
        format!(
            "cpu={}{gpus},mem={},node={nodes}",
            self.cpus(),
            crate::units::size(each.mem_mib * nodes)
        )
    }

    pub fn elapsed_secs(&self) -> u64 {
        self.started_ms
            .map_or(0, |start| self.ended_ms.unwrap_or_else(now_ms).saturating_sub(start) / 1000)
    }

    pub fn limit_secs(&self) -> Option<u64> {
        self.limit.map(|limit| limit.as_millis().div_ceil(1000))
    }

    /// Tender's cause, in Slurm's word for it if there is one.
    pub fn reason(&self) -> String {
        let word = match (self.state, &self.cause, &self.failure) {
            (State::PENDING, Some(cause), _) => match cause {
                Cause::JobHeld => "JobHeldUser",
                Cause::ArrayLimit => "JobArrayTaskLimit",
                Cause::EarlierJobs | Cause::FairShare | Cause::Hold => "Priority",
                Cause::Busy | Cause::Gang | Cause::NextInLine => "Resources",
                Cause::Limit => "AssociationResourceLimit",
                Cause::NoAgents | Cause::Draining | Cause::Unreachable => "ReqNodeNotAvail",
                Cause::Fits | Cause::OpenOffer => "None",
                other => other.as_str(),
            },
            (State::CANCELLED, ..)
                if self.job.reason == Some(bus_schema::v1::JobReason::DependencyFailed) =>
            {
                "DependencyNeverSatisfied"
            }
            (_, _, Some(Reason::ExitCode)) => "NonZeroExitCode",
            (_, _, Some(other)) => other.as_str(),
            _ => "None",
        };
        let capitalise =
            |part: &str| part.split_at_checked(1).map(|(first, rest)| first.to_uppercase() + rest);
        word.split('_').filter_map(capitalise).collect()
    }

    /// By the options that `squeue`, `sacct` and `scancel` share.
    pub fn meets(&self, given: &Given) -> bool {
        let is_on = |list: &str| {
            hostlist::expand(list).is_ok_and(|hosts| {
                self.nodes.iter().any(|node| hosts.iter().any(|it| it == node.as_str()))
            })
        };
        let is_owner = |name| UserName::of_account(name).is_ok_and(|it| it == self.job.user);
        (!given.has("user") || given.list("user").any(is_owner))
            && given.allows("name", &self.job.name)
            && given.allows("partition", self.partition())
            && given.allows("account", self.account())
            && given.allows("qos", self.qos())
            && given.get("nodelist").is_none_or(is_on)
    }
}

/// The jobs of `filter`, which is narrowed to `targets` if there are any, and to what `given` names.
pub async fn jobs(
    client: &Client,
    mut filter: ListJobs,
    targets: &[Target],
    given: &Given,
) -> Result<Vec<JobRow>> {
    given.parsed("nodelist", hostlist::expand)?;
    let only = |option| {
        Some(Vec::from_iter(given.list(option))).filter(|all| all.len() == 1).map(|all| all[0])
    };
    filter.user = only("user").and_then(|name| UserName::of_account(name).ok());
    filter.name = only("name").map(String::from);
    if targets.is_empty() {
        return Ok(client.find_jobs(filter).await?);
    }
    let (ids, mut rows) =
        (Vec::from_iter(BTreeSet::from_iter(targets.iter().map(|it| it.job))), Vec::new());
    for some in ids.chunks(MAX_LISTED_IDS) {
        filter.ids = some.into();
        rows.extend(client.find_jobs(filter.clone()).await?);
    }
    Ok(rows)
}

/// Without `with_ended`, the elements that have ended are left out.
pub async fn of(
    client: &Client,
    jobs: Vec<JobRow>,
    targets: &[Target],
    with_ended: bool,
) -> Result<Vec<Record>> {
    let each =
        stream::iter(jobs).map(|job| of_job(client, job, with_ended)).buffered(ASKED_AT_ONCE);
    let all = each.try_collect::<Vec<_>>().await?.concat();
    let named = |mut record: Record| {
        let mut own = targets.iter().filter(|target| target.job == record.job.id).peekable();
        match &mut record.part {
            _ if own.peek().is_none() || own.clone().any(|target| target.indexes.is_none()) => {}
            Part::Element(index) if own.clone().any(|target| target.has(*index)) => {}
            Part::Elements(indexes, _) => {
                *indexes =
                    indexes.iter().filter(|&it| own.clone().any(|target| target.has(it))).collect();
                return record.elements();
            }
            _ => return Vec::new(),
        }
        vec![record]
    };
    Ok(all.into_iter().flat_map(named).collect())
}

async fn of_job(client: &Client, job: JobRow, with_ended: bool) -> Result<Vec<Record>> {
    let mut whole = Record::of(Rc::new(job));
    // The row has only the first attempt's start, and the limit of later attempts.
    if !whole.job.array && whole.state != State::RUNNING {
        return Ok(vec![whole]);
    }
    let JobTasks { job, array, queued, placed, .. } = match client.job_tasks(whole.job.id).await {
        // It is in the archive, which has no elements.
        Err(error) if error.code() == Some(Code::NotFound) => return Ok(vec![whole]),
        other => other?,
    };
    whole = Record::of(Rc::new(job));
    let Some(array) = array else {
        if let Some(first) = placed.first().filter(|_| whole.state == State::RUNNING) {
            (whole.started_ms, whole.restarts) =
                (first.started_at_ms, first.attempt.saturating_sub(1));
            whole.limit = first.time_limit_secs;
            whole.nodes = placed.into_iter().filter_map(|task| task.agent).collect();
        }
        return Ok(vec![whole]);
    };
    let mut elements = BTreeMap::new();
    for task in placed {
        let mut record = whole.part(Part::Element(task.index), State::RUNNING);
        (record.started_ms, record.limit) = (task.started_at_ms, task.time_limit_secs);
        (record.nodes, record.restarts) =
            (task.agent.into_iter().collect(), task.attempt.saturating_sub(1));
        elements.insert(task.index, record);
    }
    let mut rest = Vec::new();
    // They are read last, so an element that ends meanwhile is not missed.
    match if with_ended { ends(client, &whole.job).await? } else { None } {
        Some(ends) => {
            elements
                .extend(ends.iter().map(|attempt| (attempt.index, whole.ended_element(attempt))));
            let dropped = array
                .indexes()
                .iter()
                .filter(|&it| !elements.contains_key(&it) && !queued.contains(it));
            rest.push((dropped.collect(), None, State::CANCELLED));
        }
        None if whole.state.is_final() => return Ok(vec![whole]),
        None => {}
    }
    rest.push((
        queued.iter().filter(|it| !elements.contains_key(it)).collect(),
        array.at_once(),
        State::PENDING,
    ));
    let rest = rest.into_iter().filter(|(indexes, ..): &(Indexes, _, _)| !indexes.is_empty());
    let rest =
        rest.map(|(indexes, at_once, state)| whole.part(Part::Elements(indexes, at_once), state));
    Ok(elements.into_values().chain(rest).collect())
}

/// The last attempts of the elements that have ended. `None` if the job is another user's.
async fn ends(client: &Client, job: &JobRow) -> Result<Option<Vec<Attempt>>> {
    let (mut follow, mut ends) = (Follow::new(job.id), Vec::new());
    let is_last = |it: &Attempt| {
        matches!(it.verdict, Some(Verdict::Finished | Verdict::Failed | Verdict::Cancelled))
    };
    loop {
        let progress = match client.follow(&follow).await {
            Err(error) if matches!(error.code(), Some(Code::NotPermitted | Code::NotFound)) => {
                return Ok(None);
            }
            other => other?,
        };
        ends.extend(progress.attempts.into_iter().filter(is_last));
        if !progress.more {
            return Ok(Some(ends));
        }
        follow.cursor = Some(progress.cursor);
    }
}

/// Fills in what the jobs that wait for the cluster wait for.
pub async fn explain(client: &Client, records: &mut [Record]) {
    let waiting = records.iter().filter(|it| it.state == State::PENDING && it.cause.is_none());
    let rows = waiting.map(|record| {
        let mut row = JobRow::clone(&record.job);
        // The rest of an array is explained even while some of it runs.
        row.tasks.running = 0;
        (row.id, row)
    });
    let causes = tender_cli::causes::causes(
        client,
        &Vec::from_iter(BTreeMap::from_iter(rows).into_values()),
    )
    .await;
    for record in records.iter_mut().filter(|it| it.cause.is_none()) {
        record.cause = causes.get(&record.job.id).cloned();
    }
}

pub async fn add_specs(client: &Client, records: &mut [Record]) -> Result<()> {
    for same in records.chunk_by_mut(|a, b| a.job.id == b.job.id) {
        let mut get = bus_schema::v1::GetJob::new(same[0].job.id);
        get.with_spec = true;
        let spec = client.status(&get).await?.spec.map(Rc::new);
        same.iter_mut().for_each(|record| record.spec.clone_from(&spec));
    }
    Ok(())
}
