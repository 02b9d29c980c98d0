//! Unfinished jobs, grouped into the wants that are declared for them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::Time;
use bus_schema::limits::{MAX_TASKS_PER_FRAMEWORK, MAX_WANTS};
use bus_schema::v1::{JobId, Want};
use bus_schema::{AgentName, RoleName, Seconds, UserName, WantId};

use super::job::Job;
use super::spec::{CALL_BUDGET, Shape, json_bytes};
use super::start_failures::TROUBLES_BYTES;

/// Identical gangs start in order, so later ones need not be declared yet.
pub const GANGS_OF_A_SHAPE: usize = 32;
/// How long a want that there is no lasting room for is declared, before another gets its place.
pub const TURN: Seconds = Seconds::new(2);
/// Each want that is ranked earns about ten times as much rest as it costs.
const RANKED_FOR_A_MILLISECOND_OF_REST: usize = 100;
/// Rest is taken only once so much is owed, so that a lone change never waits.
const REST_OWED: Seconds = Seconds::from_millis(500);
/// The most that a want's count, its time and the comma after it add to its JSON.
const COUNT_BYTES: usize = 48;

#[derive(Debug, Clone, PartialEq)]
pub struct Group {
    pub shape: Shape,
    /// The jobs that could launch a task now, oldest first. All but arrays have the time at which they
    /// began to wait.
    pub ready: BTreeMap<JobId, Option<Time>>,
    /// Only a group of one job has any.
    avoid: Vec<AgentName>,
    /// Each job's part of `count`.
    parts: BTreeMap<JobId, u64>,
    count: u64,
    /// Of the first that is ready. It stays while none is, which saves a demand.
    waiting_since: Option<Time>,
    bytes: usize,
    turn_ends: Time,
    /// It had no task for an offer, and has had none ready since.
    is_sated: bool,
}

impl Group {
    fn oldest(&self) -> Option<JobId> {
        self.parts.keys().next().copied()
    }

    fn lane(&self) -> Lane {
        (self.shape.user.clone(), self.shape.placement.role.clone())
    }

    fn rank(&self) -> Rank {
        (Reverse(self.shape.placement.priority), self.oldest())
    }

    fn want(&self, id: &WantId) -> Want {
        let count = self.count.min(MAX_TASKS_PER_FRAMEWORK as u64) as u32;
        let mut want = self.shape.want(id.clone(), count);
        want.avoid = self.avoid.clone();
        want.waiting_since_ms = self.waiting_since.map(|since| since.0);
        want
    }
}

pub fn id_of(job: JobId, suffix: &str) -> WantId {
    format!("job-{job}{suffix}").parse().unwrap_or_else(|_| unreachable!("it is a short id"))
}

type Lane = (UserName, Option<RoleName>);
/// The order within a lane.
type Rank = (Reverse<i32>, Option<JobId>);
type Listed<'a> = (&'a WantId, &'a mut Group);

/// What is left of a demand.
#[derive(Clone, Copy)]
struct Room {
    wants: usize,
    bytes: usize,
}

impl Room {
    const WHOLE: Self = Self { wants: MAX_WANTS, bytes: CALL_BUDGET - TROUBLES_BYTES };
    const QUARTER: Self = Self { wants: Self::WHOLE.wants / 4, bytes: Self::WHOLE.bytes / 4 };
    /// When there is no room for all, the first keep so much, so that agents can be held for them.
    const LASTING: Self = Self { wants: 3 * Self::QUARTER.wants, bytes: 3 * Self::QUARTER.bytes };

    /// Takes room for as many of the first groups as there is room for, and tells how many.
    fn take(&mut self, groups: &[Listed<'_>]) -> usize {
        let fitting = groups.iter().map_while(|(_, group)| {
            let (wants, bytes) = (self.wants.checked_sub(1)?, self.bytes.checked_sub(group.bytes)?);
            *self = Self { wants, bytes };
            Some(())
        });
        fitting.count()
    }
}

#[derive(Debug, Default)]
pub struct Wants {
    groups: BTreeMap<WantId, Group>,
    shared: BTreeMap<Shape, WantId>,
    /// The demand may differ from the last one built.
    pub changed: bool,
    /// The last one had no room for all that wait.
    pub take_turns: bool,
    /// Then, for each user and role, the first that had no lasting place.
    first_left_out: BTreeMap<Lane, Rank>,
    /// Such a demand is dear, since it ranks them all. Each moves this on.
    rests_until: Time,
}

impl Wants {
    pub fn get(&self, want: &WantId) -> Option<&Group> {
        self.groups.get(want)
    }

    /// The want that a new job belongs to.
    pub fn id_for(&self, job: JobId, shape: &Shape) -> WantId {
        self.shared.get(shape).cloned().unwrap_or_else(|| id_of(job, ""))
    }

    /// The want of a job that is about to get this shape.
    pub fn id_after_update(&self, job: &Job, shape: &Shape) -> WantId {
        let shared = self.shared.get(shape).filter(|_| !job.is_apart).cloned();
        shared.unwrap_or_else(|| id_of(job.id, &format!("-{}", job.changes)))
    }

    /// Takes account of a job that is new or has changed.
    pub fn track(&mut self, job: &Job) {
        for (id, part) in job.left_behind() {
            if self.groups.contains_key(id) {
                self.set_part(id, job, part, false);
            }
        }
        let id = job.want.clone();
        self.set_part(&id, job, job.wanted(), job.launchable() > 0);
        let is_alone = job.is_gang() || job.is_apart;
        if let Some(group) = self.groups.get_mut(&id).filter(|_| is_alone)
            && !job.avoidance.avoided().eq(&group.avoid)
        {
            group.avoid = job.avoidance.avoided().cloned().collect();
            group.bytes = json_bytes(&group.want(&id)) + COUNT_BYTES;
            self.changed = true;
        }
    }

    fn set_part(&mut self, id: &WantId, job: &Job, part: u64, is_ready: bool) {
        let group = self.groups.entry(id.clone()).or_insert_with(|| {
            let shape = Shape::of(&job.submission.user, &job.submission.spec);
            if !job.is_gang() && !job.is_apart {
                self.shared.insert(shape.clone(), id.clone());
            }
            let bytes = json_bytes(&shape.want(id.clone(), 0)) + COUNT_BYTES;
            let (ready, avoid, parts, count, waiting_since, turn_ends) = Default::default();
            Group {
                shape,
                ready,
                avoid,
                parts,
                count,
                waiting_since,
                bytes,
                turn_ends,
                is_sated: false,
            }
        });
        let before = (group.count, group.ready.is_empty(), group.waiting_since);
        let old_part = match job.ended_at.is_some() || (part == 0 && *id != job.want) {
            true => group.parts.remove(&job.id),
            false => group.parts.insert(job.id, part),
        };
        group.count = group.count - old_part.unwrap_or(0) + part;
        if is_ready {
            group
                .ready
                .insert(job.id, job.submission.spec.array.is_none().then_some(job.queued_at));
            group.is_sated = false;
        } else {
            group.ready.remove(&job.id);
        }
        group.waiting_since = group.ready.values().next().copied().unwrap_or(group.waiting_since);
        // More work for a want that waits for its turn changes nothing until a sweep gives it one.
        let awaits_turn = group.count > before.0
            && group.turn_ends < job.queued_at
            && self.first_left_out.get(&group.lane()).is_some_and(|first| *first <= group.rank());
        self.changed |=
            !awaits_turn && before != (group.count, group.ready.is_empty(), group.waiting_since);
        if group.parts.is_empty() {
            if self.shared.get(&group.shape) == Some(id) {
                self.shared.remove(&group.shape);
            }
            self.groups.remove(id);
        }
    }

    /// A want that launches tasks keeps its place.
    pub fn prolong_turn(&mut self, id: &WantId, now: Time) {
        if let Some(group) = self.groups.get_mut(id) {
            group.turn_ends = now + TURN;
        }
    }

    /// A new proxy does not know the tasks on a silent agent, so their want looks unmet to it, and loans
    /// would be taken back for it again and again. It is left out until it has a task to launch.
    pub fn note_unused_offer(&mut self, id: &WantId) {
        if let Some(group) = self.groups.get_mut(id).filter(|group| group.ready.is_empty()) {
            self.changed |= !std::mem::replace(&mut group.is_sated, true);
        }
    }

    /// The oldest waiting gang that is the same as this one, which is declared if any is.
    pub fn first_alike<'a>(&'a self, id: &'a WantId) -> &'a WantId {
        let first = self.earlier_gangs(id).first().copied();
        let has_it =
            |(_, group): &(_, &Group)| first.is_some_and(|job| group.ready.contains_key(&job));
        first.and_then(|_| self.groups.iter().find(has_it)).map_or(id, |(id, _)| id)
    }

    /// The waiting gangs that are the same as this one and older, oldest first.
    pub fn earlier_gangs(&self, id: &WantId) -> BTreeSet<JobId> {
        let Some(own) = self.groups.get(id).filter(|own| own.shape.gang.is_some()) else {
            return BTreeSet::new();
        };
        let same =
            self.groups.values().filter(|it| (&it.shape, &it.avoid) == (&own.shape, &own.avoid));
        same.flat_map(|it| it.ready.keys().next().copied())
            .filter(|&job| Some(job) < own.oldest())
            .collect()
    }

    pub fn must_rest(&self, now: Time) -> bool {
        self.rests_until > now + REST_OWED
    }

    /// As many wants as one call holds, oldest first.
    pub fn demand(&mut self, now: Time) -> Vec<Want> {
        let groups = self.groups.iter_mut().filter(|(_, group)| group.count > 0 && !group.is_sated);
        let (mut running, waiting): (Vec<_>, _) = groups.partition(|(_, it)| it.ready.is_empty());
        let mut waiting = ranked(waiting);
        let mut room = Room::WHOLE;
        self.first_left_out.clear();
        self.take_turns = room.take(&waiting) < waiting.len();
        if self.take_turns {
            let rest = waiting.len() / RANKED_FOR_A_MILLISECOND_OF_REST;
            self.rests_until = self.rests_until.max(now) + Seconds::from_millis(rest as u64);
            let others = waiting.split_off({ Room::LASTING }.take(&waiting));
            for (_, group) in &others {
                self.first_left_out.entry(group.lane()).or_insert_with(|| group.rank());
            }
            waiting.append(&mut in_turns(others, now));
        } else {
            running.truncate(room.take(&running));
            waiting.append(&mut running);
        }
        waiting.sort_by_key(|(_, group)| group.oldest());
        waiting.iter().map(|(id, group)| group.want(id)).collect()
    }
}

/// Users alternate, and so do a user's roles, so that none crowds out another. Within those, the highest
/// priority and then the oldest job goes first.
fn ranked(mut groups: Vec<Listed<'_>>) -> Vec<Listed<'_>> {
    fn place_among<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K) -> usize {
        *counts.entry(key).and_modify(|place| *place += 1).or_default()
    }
    groups.sort_by_cached_key(|(_, group)| group.rank());
    let (mut of_shape, mut of_role, mut of_user) = Default::default();
    let mut order = Vec::new();
    for (at, (_, group)) in groups.iter().enumerate() {
        let Group { shape, avoid, .. } = &**group;
        if shape.gang.is_none() || place_among(&mut of_shape, (shape, avoid)) < GANGS_OF_A_SHAPE {
            order.push((place_among(&mut of_role, (&shape.user, &shape.placement.role)), at));
        }
    }
    order.sort_unstable();
    let mut ranks = vec![None; groups.len()];
    for (_, at) in order {
        ranks[at] = Some(place_among(&mut of_user, &groups[at].1.shape.user));
    }
    drop((of_shape, of_role, of_user));
    let mut ranked: Vec<_> =
        ranks.into_iter().zip(groups).filter_map(|(rank, group)| Some((rank?, group))).collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, group)| group).collect()
}

/// The first may all be blocked, so the others share a quarter: the one whose turn is longest past goes next.
fn in_turns(mut others: Vec<Listed<'_>>, now: Time) -> Vec<Listed<'_>> {
    others.sort_by_key(|(_, it)| (it.turn_ends <= now, it.turn_ends, Reverse(it.oldest())));
    others.truncate({ Room::QUARTER }.take(&others));
    for (_, group) in others.iter_mut().filter(|(_, group)| group.turn_ends <= now) {
        group.turn_ends = now + TURN;
    }
    others
}
