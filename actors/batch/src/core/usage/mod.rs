//! What each user has used in each role.
//!
//! The totals follow from the job log. Before a job's records are removed its total is stored, and on
//! replay that replaces whatever the earlier records have added up to.

mod timeline;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use bus_schema::internal::Time;
use bus_schema::limits::MAX_QUANTITY;
use bus_schema::v1::{Attempt, Code, JobId, ListUsage, Page, Problem, Usage, UsageRow};
use bus_schema::{Milli, Resources, RoleName, Seconds, UserName, quote};
use serde::{Deserialize, Serialize};

use self::timeline::{Timeline, Used};
use super::change::{Change, Entry};
use super::job::Job;

pub const MAX_ROLES_PER_USER: usize = 10_000;
const ROWS_PER_PAGE: usize = 500;

/// Beyond the most that JSON may hold, a stored total could not be read back.
fn seconds(millis: u64) -> Seconds {
    Seconds::from_millis(millis.min(MAX_QUANTITY * 1000))
}

/// Only a task knows its share of a GPU if its job asked by memory or for a slice.
pub fn held(resources: &Resources, gpu_share: Option<Milli>, time: Seconds) -> Usage {
    let times = |amount: Milli| seconds(time.as_millis().saturating_mul(amount.0) / Milli::ONE.0);
    let mut usage = Usage::new();
    usage.run_secs = time;
    usage.gpu_secs = times(gpu_share.unwrap_or(resources.gpus));
    usage.cpu_held_secs = times(resources.cpus);
    usage
}

pub fn of_attempt(attempt: &Attempt, resources: &Resources) -> Usage {
    let mut usage = held(resources, attempt.gpu_share, attempt.run_secs.unwrap_or_default());
    usage.cpu_secs = attempt.cpu_secs.unwrap_or_default();
    usage.gpu_idle_secs = attempt.gpu_idle_secs.unwrap_or_default().min(usage.gpu_secs);
    usage.peak_mem_mib = attempt.peak_mem_mib.unwrap_or(0);
    usage
}

pub fn add(sum: &mut Usage, more: &Usage) {
    let mut both = to_used(0, sum);
    both.add(&to_used(0, more));
    *sum = from_used(&both).1;
}

fn to_used(jobs: u64, usage: &Usage) -> Used {
    let times = [usage.run_secs, usage.cpu_secs, usage.cpu_held_secs, usage.gpu_secs];
    let [run, cpu, cpu_held, gpu] = times.map(Seconds::as_millis);
    Used(
        [Milli::whole(jobs).0, run, cpu, cpu_held, gpu],
        usage.peak_mem_mib,
        usage.gpu_idle_secs.as_millis(),
    )
}

fn from_used(
    &Used([jobs, run, cpu, cpu_held, gpu], peak_mem_mib, gpu_idle): &Used,
) -> (u64, Usage) {
    let mut usage = Usage::new();
    usage.run_secs = seconds(run);
    usage.cpu_secs = seconds(cpu);
    usage.cpu_held_secs = seconds(cpu_held);
    usage.gpu_secs = seconds(gpu);
    usage.gpu_idle_secs = seconds(gpu_idle);
    usage.peak_mem_mib = peak_mem_mib;
    (jobs.saturating_add(Milli::ONE.0 / 2) / Milli::ONE.0, usage)
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredTotal {
    pub user: UserName,
    pub role: RoleName,
    jobs: u64,
    usage: Usage,
    /// What the first release stored lacks it, and so counts in no period.
    #[serde(default)]
    timeline: Timeline,
}

#[derive(Debug, Default, PartialEq)]
struct Total {
    ever: Used,
    timeline: Timeline,
    /// The jobs that have added to it since it was stored.
    unstored: BTreeSet<JobId>,
    /// The stored total that it began from holds the entries before this place in the log.
    counts_from: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Totals(BTreeMap<UserName, BTreeMap<RoleName, Total>>);

impl Totals {
    fn of(&mut self, user: &UserName, role: RoleName) -> &mut Total {
        self.0.entry(user.clone()).or_default().entry(role).or_default()
    }

    pub fn count(&mut self, sequence: u64, job: &Job, entry: &Entry) {
        let total = self.of(&job.submission.user, job.role());
        let (jobs, usage) = match &entry.change {
            _ if sequence < total.counts_from => return,
            Change::Submitted(_) => (1, Usage::new()),
            Change::Attempt(it) if it.verdict.is_some() => {
                (0, of_attempt(it, &job.submission.spec.resources))
            }
            _ => return,
        };
        let (used, Time(at)) = (to_used(jobs, &usage), entry.at_ms);
        total.ever.add(&used);
        total.timeline.add(at.saturating_sub(usage.run_secs.as_millis())..at, &used);
        total.unstored.insert(job.id);
    }

    pub fn restore(&mut self, counts_from: u64, stored: StoredTotal) {
        let (ever, timeline) = (to_used(stored.jobs, &stored.usage), stored.timeline);
        *self.of(&stored.user, stored.role) =
            Total { ever, timeline, unstored: BTreeSet::new(), counts_from };
    }

    /// What has to be stored before this job's records may go.
    pub fn take_unstored(&mut self, job: &Job) -> Option<StoredTotal> {
        let (user, role) = (job.submission.user.clone(), job.role());
        let total =
            Some(self.of(&user, role.clone())).filter(|it| it.unstored.contains(&job.id))?;
        total.unstored.clear();
        let (jobs, usage) = from_used(&total.ever);
        Some(StoredTotal { user, role, jobs, usage, timeline: total.timeline.clone() })
    }

    pub fn check_room_for(&self, user: &UserName, role: Option<&RoleName>) -> Result<(), Problem> {
        let (Some(roles), Some(role)) = (self.0.get(user), role) else { return Ok(()) };
        if roles.len() < MAX_ROLES_PER_USER || roles.contains_key(role) {
            return Ok(());
        }
        let message = format!(
            "{user} has run jobs in {MAX_ROLES_PER_USER} roles, which is the most: \
             use one that `tender usage` lists"
        );
        Err(Problem::new(Code::TooLarge, message))
    }

    /// `active` are the jobs that have live tasks.
    pub fn page<'a>(
        &self,
        list: &ListUsage,
        now: Time,
        active: impl Iterator<Item = &'a Job>,
    ) -> Result<Page<UsageRow>, Problem> {
        let period = list.since_ms.unwrap_or(0)..list.until_ms.unwrap_or(u64::MAX);
        if period.is_empty() {
            return Err(Problem::new(Code::BadRequest, "the period must begin before it ends"));
        }
        let mut running: BTreeMap<_, Used> = BTreeMap::new();
        for job in active {
            let sum = running.entry((&job.submission.user, job.role())).or_default();
            for (since, held) in job.running_use(now) {
                sum.add(&to_used(0, &held).within(&(since.0..now.0), &period));
            }
        }
        let is_all_time = period == (0..u64::MAX);
        let row = |(user, role, total): (&UserName, &RoleName, &Total)| {
            let mut used = if is_all_time { total.ever } else { total.timeline.within(&period) };
            used.add(&running.get(&(user, role.clone())).copied().unwrap_or_default());
            let mut row = UsageRow::new(user.clone(), role.clone());
            (row.jobs, row.usage) = from_used(&used);
            (is_all_time || used != Used::default()).then_some(row)
        };

        let after = list.after.as_deref().map(read_cursor).transpose()?;
        let first_user = after.as_ref().map_or(Bound::Unbounded, |(user, _)| Bound::Included(user));
        let mut rest = (self.0.range((first_user, Bound::Unbounded)))
            .flat_map(|(user, roles)| roles.iter().map(move |(role, total)| (user, role, total)))
            .skip_while(|&(user, role, _)| {
                after.as_ref().is_some_and(|it| (user, role) <= (&it.0, &it.1))
            })
            .filter_map(row);
        let rows: Vec<_> = rest.by_ref().take(ROWS_PER_PAGE).collect();
        let next = rest.next().and(rows.last()).map(|last| format!("{}.{}", last.user, last.role));
        Ok(Page::new(rows, next))
    }
}

fn read_cursor(text: &str) -> Result<(UserName, RoleName), Problem> {
    let read = |(user, role): (&str, &str)| Some((user.parse().ok()?, role.parse().ok()?));
    text.split_once('.').and_then(read).ok_or_else(|| {
        Problem::new(Code::BadRequest, format!("after: {} is not a page's `next`", quote(text)))
    })
}
