//! Whether a job could run on an idle cluster, by plain sums that share nothing with the cores.

use bus_schema::internal::{Machine, RoleTable};
use bus_schema::v1::{JobSpec, Want};
use bus_schema::{Constraint, ResourceSpec, Resources};

use crate::checker::is_within;

/// CPUs, memory and GPUs, which are all that the random roles name.
const KINDS: usize = 3;

fn amounts(resources: &Resources) -> [u64; KINDS] {
    [resources.cpus.0, resources.mem_mib, resources.gpus.0]
}

fn named(spec: &ResourceSpec) -> [Option<u64>; KINDS] {
    [spec.cpus.map(|it| it.0), spec.mem_mib, spec.gpus.map(|it| it.0)]
}

fn members(job: &JobSpec) -> u64 {
    job.gang.unwrap_or(1).into()
}

fn role(job: &JobSpec) -> &str {
    job.role.as_ref().map_or("", |role| role.as_str())
}

/// What it holds at once of one kind.
fn needed(job: &JobSpec, kind: usize) -> u64 {
    amounts(&job.resources)[kind] * members(job)
}

fn tasks_on(machine: &Machine, task: &Resources, constraints: &[Constraint], spread: bool) -> u64 {
    let rack = format!("rack=={}", machine.attributes["rack"]);
    if constraints.iter().any(|rule| rule.to_string() != rack) {
        return 0;
    }
    let ports = (machine.total.ports, task.ports);
    let kinds = amounts(&machine.total).into_iter().zip(amounts(task)).chain([ports]);
    kinds
        .filter_map(|(has, asked)| has.checked_div(asked))
        .chain(spread.then_some(1))
        .min()
        .unwrap_or(0)
}

/// Whether these machines, empty, hold one task of the want, or all of its gang.
pub fn has_room_for(want: &Want, machines: &[Machine]) -> bool {
    let slots = machines
        .iter()
        .map(|machine| tasks_on(machine, &want.resources, &want.constraints, want.spread));
    want.avoid.is_empty() && slots.sum::<u64>() >= want.count.unwrap_or(1).into()
}

pub fn is_within_limits(job: &JobSpec, roles: &RoleTable) -> bool {
    let mut above = roles.roles.iter().filter(|(name, _)| is_within(role(job), name.as_str()));
    above.all(|(_, settings)| {
        let limits = named(&settings.limit);
        (0..KINDS).all(|kind| limits[kind].is_none_or(|limit| needed(job, kind) <= limit))
    })
}

/// What the job and the guarantees lay claim to together. A role claims its guarantee, or what is
/// claimed beneath it if that is more.
fn claimed(job: &JobSpec, roles: &RoleTable, kind: usize) -> u64 {
    let mut claims = vec![(role(job), needed(job, kind))];
    // Backwards, a role comes after those beneath it.
    for (name, settings) in roles.roles.iter().rev() {
        let beneath = claims.extract_if(.., |(role, _)| is_within(role, name.as_str()));
        let beneath: u64 = beneath.map(|(_, claim)| claim).sum();
        claims.push((name.as_str(), beneath.max(named(&settings.guarantee)[kind].unwrap_or(0))));
    }
    claims.iter().map(|(_, claim)| claim).sum()
}

pub fn can_run(job: &JobSpec, machines: &[&Machine], roles: &RoleTable) -> bool {
    let total = |kind: usize| machines.iter().map(|it| amounts(&it.total)[kind]).sum::<u64>();
    let spares_guarantees = (0..KINDS).all(|kind| claimed(job, roles, kind) <= total(kind));
    let mut task = job.resources.clone();
    // Each member of a gang is given one port more, for MASTER_PORT.
    task.ports += u64::from(job.gang.is_some());
    machines
        .iter()
        .map(|machine| tasks_on(machine, &task, &job.constraints, job.spread))
        .sum::<u64>()
        >= members(job)
        && is_within_limits(job, roles)
        && (job.preemptible || spares_guarantees)
}
