//! Unfinished jobs, grouped into the wants that are declared for them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bus_schema::WantId;
use bus_schema::limits::{MAX_TASKS_PER_FRAMEWORK, MAX_WANTS};
use bus_schema::v1::{JobId, Want};

use super::job::Job;
use super::spec::{CALL_BUDGET, Shape, json_bytes};

#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub shape: Shape,
    /// The jobs that could launch a task now, oldest first.
    pub ready: BTreeSet<JobId>,
    /// Each job's part of `count`.
    parts: BTreeMap<JobId, u64>,
    count: u64,
    bytes: usize,
}

#[derive(Debug, Default)]
pub struct Wants {
    groups: BTreeMap<WantId, Group>,
    shared: BTreeMap<Shape, WantId>,
    /// The demand may differ from the last one built.
    pub changed: bool,
}

impl Wants {
    pub fn get(&self, want: &WantId) -> Option<&Group> {
        self.groups.get(want)
    }

    /// The want that a new job belongs to.
    pub fn id_for(&self, job: JobId, shape: &Shape) -> WantId {
        self.shared.get(shape).cloned().unwrap_or_else(|| {
            format!("job-{job}").parse().unwrap_or_else(|_| unreachable!("it is a short id"))
        })
    }

    /// Takes account of a job that is new or has changed.
    pub fn track(&mut self, job: &Job) {
        let id = &job.submission.want;
        let group = self.groups.entry(id.clone()).or_insert_with(|| {
            let shape = Shape::of(&job.submission.user, &job.submission.spec);
            if !job.is_gang() {
                self.shared.insert(shape.clone(), id.clone());
            }
            let bytes = json_bytes(&shape.want(id.clone(), u32::MAX)) + 1;
            Group { shape, ready: BTreeSet::new(), parts: BTreeMap::new(), count: 0, bytes }
        });
        let before = (group.count, group.ready.is_empty());
        let old_part = match job.ended_at {
            Some(_) => group.parts.remove(&job.id),
            None => group.parts.insert(job.id, job.wanted()),
        };
        group.count = group.count - old_part.unwrap_or(0) + job.wanted();
        if job.launchable() > 0 {
            group.ready.insert(job.id);
        } else {
            group.ready.remove(&job.id);
        }
        self.changed |= before != (group.count, group.ready.is_empty());
        if group.parts.is_empty() {
            if self.shared.get(&group.shape) == Some(id) {
                self.shared.remove(&group.shape);
            }
            self.groups.remove(id);
        }
    }

    /// As many wants as one call holds, oldest first. When some must be left out, those with nothing to
    /// launch go first, and users take turns so that none can crowd out another. Each
    /// user's highest priorities stay.
    pub fn demand(&self) -> Vec<Want> {
        let oldest = |group: &Group| group.parts.keys().next().copied();
        let mut groups: Vec<_> = self.groups.iter().filter(|(_, it)| it.count > 0).collect();
        groups.sort_by_key(|(_, group)| {
            (group.ready.is_empty(), Reverse(group.shape.priority), oldest(group))
        });
        let mut turns = BTreeMap::new();
        let mut ranked: Vec<_> = (groups.into_iter())
            .map(|(id, group)| {
                let turn =
                    turns.entry(&group.shape.user).and_modify(|turn| *turn += 1).or_insert(0);
                ((group.ready.is_empty(), *turn), id, group)
            })
            .collect();
        ranked.sort_by_key(|(rank, ..)| *rank);
        ranked.truncate(MAX_WANTS);
        let mut bytes = 0;
        ranked.retain(|(.., group)| {
            bytes += group.bytes;
            bytes <= CALL_BUDGET
        });
        ranked.sort_by_key(|(.., group)| oldest(group));
        let count = |group: &Group| group.count.min(MAX_TASKS_PER_FRAMEWORK as u64) as u32;
        ranked
            .into_iter()
            .map(|(_, id, group)| group.shape.want(id.clone(), count(group)))
            .collect()
    }
}
