//! Listing jobs.

use std::collections::BTreeSet;
use std::ops::Bound;

use bus_schema::internal::Time;
use bus_schema::v1::{
    Cause, Code, JobId, JobRow, ListJobs, MAX_LISTED_IDS, Page, Problem, RECENT_JOBS,
};

use super::archive::ArchiveQuery;
use super::job::Job;
use super::spec::{CALL_BUDGET, json_bytes};
use super::{Answer, Caller, Core, Effect};

pub const JOBS_PER_PAGE: usize = 500;
const RECENT_MILLIS: u64 = 86_400_000;
/// A page's `next` is this and a place in the archive, and once that has been read, a job's id.
pub const ARCHIVE_CURSOR: &str = "archive-";

impl<C> Core<C> {
    pub(super) fn on_list(&mut self, from: Caller<C>, mut list: Box<ListJobs>) {
        let bad_cursor = || Problem::new(Code::BadRequest, "after: it is not a page's `next`");
        if list.ids.len() > MAX_LISTED_IDS {
            let message = format!("a listing names at most {MAX_LISTED_IDS} jobs");
            return self.answer(from, Err(Problem::new(Code::TooLarge, message)));
        }
        let place = match list.after.as_deref() {
            None if list.all => Some(Ok(0)),
            None => None,
            Some(after) => after.strip_prefix(ARCHIVE_CURSOR).map(str::parse),
        };
        let had_ids = !list.ids.is_empty();
        let is_archived = |id: &JobId| self.may_be_archived(*id);
        match place {
            Some(Err(_)) => self.answer(from, Err(bad_cursor())),
            Some(Ok(after)) if !had_ids || list.ids.iter().any(is_archived) => {
                list.ids.retain(is_archived);
                let query = ArchiveQuery::List { filter: list, after };
                self.effects.push(Effect::AnswerFromArchive { to: from, query });
            }
            _ => {
                let after = list.after.as_deref().map_or(Ok(JobId(0)), str::parse);
                let page = after.map(|after| Answer::Jobs(self.list(&list, after)));
                self.answer(from, page.map_err(|_| bad_cursor()));
            }
        }
    }

    /// The jobs that may match. A filter by id or by user costs nothing for the others.
    fn candidates(&self, list: &ListJobs, after: JobId) -> Box<dyn Iterator<Item = &Job> + '_> {
        let (queue, rest) = (&self.queue, (Bound::Excluded(after), Bound::Unbounded));
        if !list.ids.is_empty() {
            let ids: BTreeSet<_> = list.ids.iter().copied().filter(|&id| id > after).collect();
            return Box::new(ids.into_iter().filter_map(|id| queue.get(&id)));
        }
        let Some(user) = &list.user else {
            return Box::new(queue.jobs.range(rest).map(|(_, job)| &**job));
        };
        let own = self.queue.by_user.get(user).into_iter().flat_map(move |ids| ids.range(rest));
        Box::new(own.filter_map(|id| queue.get(id)))
    }

    fn recently_ended(&self, list: &ListJobs) -> BTreeSet<JobId> {
        let since = Time(self.now.0.saturating_sub(RECENT_MILLIS));
        let mut ended: Vec<_> =
            self.candidates(list, JobId(0)).filter(|job| job.ended_at >= Some(since)).collect();
        ended.sort_by_key(|job| job.ended_at);
        let matching = ended.iter().rev().filter(|job| list.matches(&job.row(self.now)));
        matching.take(RECENT_JOBS).map(|job| job.id).collect()
    }

    fn list(&self, list: &ListJobs, after: JobId) -> Page<JobRow> {
        let recent = list.recent.then(|| self.recently_ended(list));
        let is_shown = |job: &&Job| {
            job.ended_at.is_none() || recent.as_ref().is_none_or(|ids| ids.contains(&job.id))
        };
        let shown = self.candidates(list, after).filter(is_shown);
        let mut rest = shown.map(|job| self.row(job)).filter(|row| list.matches(row));
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while rows.len() < JOBS_PER_PAGE
            && bytes < CALL_BUDGET
            && let Some(row) = rest.next()
        {
            bytes += json_bytes(&row);
            rows.push(row);
        }
        let next = rest.next().and(rows.last()).map(|last| last.id.to_string());
        Page::new(rows, next)
    }

    pub(super) fn row(&self, job: &Job) -> JobRow {
        let mut row = job.row(self.now);
        let first = self.queue.wants.get(&job.want).and_then(|group| group.ready.keys().next());
        if job.launchable() > 0 && first.is_some_and(|&first| first != job.id) {
            row.waits_for.get_or_insert(Cause::EarlierJobs);
        }
        row
    }

    pub(super) fn row_answer(&self, id: JobId) -> Result<Answer, Problem> {
        Ok(Answer::Job(Box::new(self.row(self.job(id)?))))
    }
}
