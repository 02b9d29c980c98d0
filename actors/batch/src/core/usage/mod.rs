//! What each user has used in each role.
//!
//! The totals follow from the job log. Before a job's records are removed its total is stored, and on
//! replay that replaces whatever the earlier records have added up to.

use std::collections::BTreeMap;
use std::ops::Bound;

use bus_schema::limits::MAX_QUANTITY;
use bus_schema::v1::{Attempt, Code, List, Page, Problem, Usage, UsageRow};
use bus_schema::{Milli, RoleName, Seconds, UserName, quote};

use super::change::Change;
use super::job::Job;

pub const MAX_ROLES_PER_USER: usize = 10_000;
const ROWS_PER_PAGE: usize = 500;

pub fn add_attempt(usage: &mut Usage, attempt: &Attempt, gpus: Milli) {
    // Beyond the most that JSON may hold, a stored total could not be read back.
    let add = |total: &mut Seconds, millis: u64| {
        *total =
            Seconds::from_millis(total.as_millis().saturating_add(millis).min(MAX_QUANTITY * 1000));
    };
    let ran = attempt.run_secs.unwrap_or_default().as_millis();
    add(&mut usage.run_secs, ran);
    add(&mut usage.gpu_secs, ran.saturating_mul(gpus.0) / Milli::ONE.0);
    add(&mut usage.cpu_secs, attempt.cpu_secs.unwrap_or_default().as_millis());
    usage.peak_mem_mib = usage.peak_mem_mib.max(attempt.peak_mem_mib.unwrap_or(0));
}

#[derive(Debug, Default, PartialEq)]
struct Total {
    jobs: u64,
    usage: Usage,
    is_stored: bool,
    /// The stored total that it began from holds the entries before this place in the log.
    counts_from: u64,
}

impl Total {
    fn row(&self, user: &UserName, role: &RoleName) -> UsageRow {
        let mut row = UsageRow::new(user.clone(), role.clone());
        row.jobs = self.jobs;
        row.usage = self.usage;
        row
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Totals(BTreeMap<UserName, BTreeMap<RoleName, Total>>);

impl Totals {
    fn of(&mut self, user: &UserName, role: RoleName) -> &mut Total {
        self.0.entry(user.clone()).or_default().entry(role).or_default()
    }

    pub fn count(&mut self, sequence: u64, job: &Job, change: &Change) {
        let total = self.of(&job.submission.user, job.role());
        match change {
            _ if sequence < total.counts_from => return,
            Change::Submitted(_) => total.jobs += 1,
            Change::Attempt(it) => {
                add_attempt(&mut total.usage, it, job.submission.spec.resources.gpus)
            }
            _ => return,
        }
        total.is_stored = false;
    }

    pub fn restore(&mut self, counts_from: u64, row: UsageRow) {
        *self.of(&row.user, row.role) =
            Total { jobs: row.jobs, usage: row.usage, is_stored: true, counts_from };
    }

    /// What has to be stored before this job's records may go.
    pub fn take_unstored(&mut self, job: &Job) -> Option<UsageRow> {
        let total = self.of(&job.submission.user, job.role());
        let was_stored = std::mem::replace(&mut total.is_stored, true);
        (!was_stored).then(|| total.row(&job.submission.user, &job.role()))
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

    pub fn page(&self, list: &List) -> Result<Page<UsageRow>, Problem> {
        let after = list.after.as_deref().map(read_cursor).transpose()?;
        let first_user = after.as_ref().map_or(Bound::Unbounded, |(user, _)| Bound::Included(user));
        let mut rest = (self.0.range((first_user, Bound::Unbounded)))
            .flat_map(|(user, roles)| roles.iter().map(move |(role, total)| (user, role, total)))
            .skip_while(|&(user, role, _)| {
                after.as_ref().is_some_and(|it| (user, role) <= (&it.0, &it.1))
            })
            .map(|(user, role, total)| total.row(user, role));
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
