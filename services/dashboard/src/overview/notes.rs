//! Who or what is behind the GPUs that do no work.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bus_schema::v1::{AgentRow, AgentState, TaskRow};
use serde::Serialize;

use super::{counted, job_of};
use crate::view::{Census, Conduct, GpuState, Snapshot, gpu_states};

/// Of each kind. The tiles and the other pages have the rest.
const NOTES_SHOWN: usize = 3;

#[derive(Debug, Serialize)]
pub struct Note {
    /// The colour of its mark.
    state: GpuState,
    /// The note reads `subject`, which is a link to `path`, and then `text`.
    pub subject: String,
    pub path: String,
    pub text: String,
}

pub fn of(snapshot: &Snapshot, tasks: &[TaskRow]) -> Vec<Note> {
    let mut notes = idle_holders(snapshot, tasks);
    notes.extend(hoarders(&snapshot.census));
    for state in [GpuState::OutOfService, GpuState::Unreachable, GpuState::Draining] {
        let agents = snapshot.census.agents.iter();
        notes.extend(agents.filter_map(|agent| of_agent(agent, state)).take(NOTES_SHOWN));
    }
    notes
}

fn idle_holders(snapshot: &Snapshot, tasks: &[TaskRow]) -> Vec<Note> {
    let gpus = snapshot.census.agents.iter().flat_map(|it| it.gpus.iter().zip(gpu_states(it)));
    let gpus = gpus.filter(|&(_, state)| state == GpuState::Idle);
    let idle: BTreeMap<_, _> = gpus.map(|(gpu, _)| (&gpu.uuid, gpu.idle_secs)).collect();
    let mut holders: BTreeMap<_, BTreeSet<&String>> = BTreeMap::new();
    for task in tasks.iter().filter(|task| task.gpus.iter().any(|gpu| idle.contains_key(gpu))) {
        let (user, framework) = (&task.user, &task.framework);
        let holder = match job_of(snapshot, task) {
            Some(job) => (format!("Job {} ({})", job.id, job.name), format!("/jobs/{}", job.id)),
            None => (format!("Framework {framework}"), format!("/frameworks/{user}.{framework}")),
        };
        let held = task.gpus.iter().filter(|gpu| idle.contains_key(gpu));
        holders.entry((holder, user)).or_default().extend(held);
    }
    let mut holders: Vec<_> = holders.into_iter().collect();
    holders.sort_by_key(|(_, gpus)| Reverse(gpus.len()));
    let notes = holders.into_iter().take(NOTES_SHOWN).map(|(((subject, path), user), gpus)| {
        let least = gpus.iter().filter_map(|gpu| *idle.get(gpu)?).min().unwrap_or_default();
        let gpus = counted(gpus.len() as u64, "GPU that has", "GPUs that have");
        let text = format!("of {user} holds {gpus} been idle for {least}.");
        Note { state: GpuState::Idle, subject, path, text }
    });
    notes.collect()
}

fn hoarders(census: &Census) -> impl Iterator<Item = Note> {
    let mut hoarders: Vec<_> =
        census.frameworks.iter().filter(|it| it.conduct == Conduct::Hoards).collect();
    hoarders.sort_by_key(|it| Reverse(it.row.offered.gpus));
    hoarders.into_iter().take(NOTES_SHOWN).map(|framework| {
        let text = match &framework.row.offered {
            offered if offered.is_empty() => "sits on the offers that it gets.".into(),
            offered => format!("sits on its offers, which now hold {offered}."),
        };
        let id = framework.id();
        let (subject, path) = (format!("Framework {id}"), format!("/frameworks/{id}"));
        Note { state: GpuState::Offered, subject, path, text }
    })
}

fn of_agent(agent: &AgentRow, state: GpuState) -> Option<Note> {
    let with_cause = |text: &str, cause: Option<&String>| {
        cause.map_or_else(|| format!("{text}."), |cause| format!("{text}: {cause}"))
    };
    let text = match (state, &agent.state) {
        (GpuState::Unreachable, AgentState::Unreachable) => "is unreachable.".into(),
        (GpuState::Draining, AgentState::Draining) => {
            with_cause("is draining", agent.notices.last())
        }
        (GpuState::OutOfService, AgentState::Active | AgentState::Draining) => {
            let mut faulty = agent.gpus.iter().filter(|gpu| !gpu.healthy);
            let first = faulty.next()?;
            let gpus = counted(faulty.count() as u64 + 1, "GPU", "GPUs");
            with_cause(&format!("has {gpus} out of service"), first.fault.as_ref())
        }
        _ => return None,
    };
    let (subject, path) = (format!("Agent {}", agent.name), format!("/agents/{}", agent.name));
    Some(Note { state, subject, path, text })
}
