//! Every job that is kept, and the indexes over them. Replay and live work change it alike.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::Time;
use bus_schema::v1::{Code, JobId, Problem};
use bus_schema::{Seconds, UserName};
use tender_runtime::shares::{Amount, Shares};

use super::change::{Change, Entry};
use super::dependencies::Dependants;
use super::job::Job;
use super::spec::{erase_secrets, json_bytes};
use super::task::TaskKey;
use super::usage::Totals;
use super::wants::Wants;

const MAX_UNFINISHED_JOBS_PER_USER: usize = 50_000;
const MAX_UNFINISHED_MIB_PER_USER: usize = 512;
/// For the ended jobs of all users together.
pub const ROOM: Amount = Amount { items: 10_000, bytes: 256 << 20 };
/// Whoever follows a job has so long to see how it ended, whatever else ends meanwhile.
pub const KEPT_AT_LEAST: Seconds = Seconds::new(600);

#[derive(Debug, Default)]
struct Unfinished {
    jobs: usize,
    bytes: usize,
}

#[derive(Debug, Default)]
pub struct Queue {
    /// In boxes, since a map that is filled in order leaves half of each node empty.
    pub jobs: BTreeMap<JobId, Box<Job>>,
    pub by_user: BTreeMap<UserName, BTreeSet<JobId>>,
    /// Unfinished jobs whose `on_end` command is not queued.
    pub lacking_on_end: BTreeSet<JobId>,
    pub wants: Wants,
    pub dependants: Dependants,
    pub totals: Totals,
    /// The jobs of which [`Job::has_trouble`] holds.
    pub troubled: BTreeSet<JobId>,
    /// The jobs that have live tasks.
    active: BTreeSet<JobId>,
    highest_id: u64,
    tokens: BTreeMap<(UserName, String), JobId>,
    unfinished: BTreeMap<UserName, Unfinished>,
    ended: Shares<JobId>,
    /// Ended jobs whose secrets are still in the log.
    pub unerased: BTreeSet<JobId>,
}

impl Queue {
    pub fn get(&self, id: &JobId) -> Option<&Job> {
        self.jobs.get(id).map(Box::as_ref)
    }

    pub fn next_id(&self) -> JobId {
        JobId(self.highest_id.saturating_add(1))
    }

    /// Keeps an id that is in use from being given to a new job.
    pub fn reserve(&mut self, id: JobId) {
        self.highest_id = self.highest_id.max(id.0);
    }

    pub fn with_token(&self, user: &UserName, token: Option<&String>) -> Option<&Job> {
        self.get(self.tokens.get(&(user.clone(), token?.clone()))?)
    }

    pub fn active(&self) -> impl Iterator<Item = &Job> {
        self.active.iter().filter_map(|id| self.get(id))
    }

    pub fn live_tasks(&self) -> impl Iterator<Item = TaskKey> {
        self.active().flat_map(Job::live_tasks).map(|(key, _)| key)
    }

    pub fn check_room_for(&self, user: &UserName) -> Result<(), Problem> {
        match self.unfinished.get(user) {
            Some(&Unfinished { jobs, bytes })
                if jobs >= MAX_UNFINISHED_JOBS_PER_USER
                    || bytes >= MAX_UNFINISHED_MIB_PER_USER << 20 =>
            {
                let message = format!(
                    "{user} has {jobs} unfinished jobs of {} MiB, and the most is \
                     {MAX_UNFINISHED_JOBS_PER_USER} jobs or {MAX_UNFINISHED_MIB_PER_USER} MiB: \
                     wait for some to end, or submit an array",
                    bytes >> 20
                );
                Err(Problem::new(Code::TooLarge, message))
            }
            _ => Ok(()),
        }
    }

    /// Tells whether the entry was for a job that is known. `sequence` is its place in the log.
    pub fn apply(&mut self, sequence: u64, id: JobId, entry: &Entry) -> bool {
        self.reserve(id);
        if let Change::Submitted(submission) = &entry.change {
            let last = self.by_user.get(&submission.user).and_then(BTreeSet::last);
            let neighbour = last.and_then(|id| self.get(id));
            self.insert(Job::new(id, entry.at_ms, (**submission).clone(), neighbour));
        }
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        if job.ended_at.is_some() {
            return true;
        }
        job.apply(entry);
        self.wants.track(job);
        if let Change::Launched { .. } = entry.change {
            self.wants.prolong_turn(&job.want, entry.at_ms);
        }
        if job.has_trouble() {
            self.troubled.insert(id);
            self.wants.changed = true;
        } else {
            self.wants.changed |= self.troubled.remove(&id);
        }
        self.dependants.track(job, &entry.change);
        self.totals.count(sequence, job, entry);
        if job.live.is_empty() {
            self.active.remove(&id);
        } else {
            self.active.insert(id);
        }
        if let Some(at) = job.ended_at {
            self.lacking_on_end.remove(&id);
            let had_env = !std::mem::take(&mut job.env).is_empty();
            self.unerased
                .extend((erase_secrets(&mut job.submission.spec) || had_env).then_some(id));
            let bytes = job.log_bytes - job.spec_bytes + json_bytes(&job.submission.spec);
            self.ended.keep(&job.submission.user, (at, id), bytes as u64);
            let own = self.unfinished.entry(job.submission.user.clone()).or_default();
            own.jobs -= 1;
            own.bytes -= job.spec_bytes;
            if own.jobs == 0 {
                self.unfinished.remove(&job.submission.user);
            }
        }
        true
    }

    fn insert(&mut self, job: Job) {
        let user = &job.submission.user;
        if let Some(token) = &job.submission.token {
            let newest = self.tokens.entry((user.clone(), token.clone())).or_insert(job.id);
            *newest = job.id.max(*newest);
        }
        let own = self.unfinished.entry(user.clone()).or_default();
        own.jobs += 1;
        own.bytes += job.spec_bytes;
        self.by_user.entry(user.clone()).or_default().insert(job.id);
        self.lacking_on_end.extend(job.submission.spec.on_end.as_ref().map(|_| job.id));
        if let Some(first) = job.submission.on_end_of {
            self.lacking_on_end.remove(&first);
        }
        self.jobs.insert(job.id, Box::new(job));
    }

    /// If too much is kept, forgets the oldest ended job of the user who keeps the most. The newest job
    /// stays, since the next id follows from it.
    pub fn drop_excess(&mut self, now: Time) -> Option<Job> {
        let newest = self.jobs.keys().next_back();
        let (at, id) = self.ended.excess(ROOM)?.1.find(|(_, id)| Some(id) != newest)?;
        if now.since(at) < KEPT_AT_LEAST {
            return None;
        }
        let job = self.jobs.remove(&id)?;
        self.ended.remove(&job.submission.user, (at, id));
        let own = self.by_user.get_mut(&job.submission.user);
        if own.is_some_and(|own| own.remove(&id) && own.is_empty()) {
            self.by_user.remove(&job.submission.user);
        }
        // A later user of the name may have used it since.
        let token = job.submission.token.clone().map(|token| (job.submission.user.clone(), token));
        if let Some(token) = token.filter(|token| self.tokens.get(token) == Some(&id)) {
            self.tokens.remove(&token);
        }
        Some(*job)
    }
}
