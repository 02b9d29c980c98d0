//! `--exclusive` and `--mem all`. All tasks of a job are of one size, so it keeps to one kind of machine.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bus_schema::v1::{AgentRow, GpuRow, JobSpec};
use bus_schema::{Constraint, Milli, Resources, RoleName};
use tender_client::Client;

/// How much of its machine each task takes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Whole {
    Memory,
    Machine,
}

/// What `spec` asks for so far is the least that the machine must have.
pub async fn take(client: &Client, whole: Whole, spec: &mut JobSpec) -> Result<()> {
    let role = match spec.role.clone() {
        Some(role) => role,
        None => client.whoami().await?.default_role,
    };
    let machine = commonest(&client.agents().await?, spec, &role).with_context(|| {
        format!(
            "a whole machine, or all of its memory, takes its size from an agent, and none that the job may \
             use has {}: see `tender agents`",
            spec.resources
        )
    })?;
    spec.resources.mem_mib = machine.mem_mib;
    if whole == Whole::Machine {
        spec.resources.cpus = machine.cpus;
        // A task with a slice can have no other GPU.
        spec.resources.gpus = if spec.mig.is_some() { Milli::ZERO } else { machine.gpus };
    }
    // Every task needs some CPU, so this keeps others out on machines that join later too.
    spec.constraints.push(format!("{}=={}", Constraint::CPUS, machine.cpus).parse()?);
    Ok(())
}

/// Machines of a kind have the same CPUs and GPUs, and count with the least memory among them.
fn commonest(agents: &[AgentRow], spec: &JobSpec, role: &RoleName) -> Option<Resources> {
    let is_usable = |agent: &&AgentRow| {
        spec.resources.fits_in(&agent.total)
            && has_gpus_for(agent, spec)
            && agent.reserved_for.as_ref().is_none_or(|it| role.is_within(it))
            && spec.constraints.iter().all(|rule| meets(agent, rule))
    };
    let mut kinds = BTreeMap::<_, (usize, u64)>::new();
    for AgentRow { total, gpus, .. } in agents.iter().filter(is_usable) {
        let gpus = Milli::whole(gpus.iter().filter(|gpu| gpu.mig.is_none()).count() as u64);
        let (count, mem_mib) = kinds.entry((gpus, total.cpus)).or_insert((0, u64::MAX));
        (*count, *mem_mib) = (*count + 1, total.mem_mib.min(*mem_mib));
    }
    // Work without GPUs takes a GPU machine only if there is no other. Ties go to the smaller kind.
    let best =
        kinds.into_iter().rev().max_by_key(|&((gpus, _), (count, _))| (gpus == Milli::ZERO, count));
    best.map(|((gpus, cpus), (_, mem_mib))| Resources::new(cpus, mem_mib).with_gpus(gpus))
}

fn has_gpus_for(agent: &AgentRow, spec: &JobSpec) -> bool {
    let asked = spec.resources.gpus;
    let will_do = |gpu: &&GpuRow| {
        let is_kind = match (&gpu.mig, &spec.mig) {
            (Some(own), Some(profile)) => own.eq_ignore_ascii_case(profile),
            (Some(_), None) => asked == Milli::ZERO,
            (None, profile) => profile.is_none(),
        };
        is_kind && gpu.mem_mib >= spec.gpu_mem_mib
    };
    let needed = asked.0.div_ceil(Milli::ONE.0).max(spec.placement().has_gpus().into());
    agent.gpus.iter().filter(will_do).count() as u64 >= needed
}

pub fn meets(agent: &AgentRow, rule: &Constraint) -> bool {
    match rule.key() {
        Constraint::HOSTNAME => rule.allows_agent(&agent.name, &agent.hostname),
        Constraint::GPU_MODEL if !agent.gpus.is_empty() => {
            agent.gpus.iter().all(|gpu| rule.allows(Some(&gpu.model)))
        }
        Constraint::CPUS => rule.allows(Some(&agent.total.cpus.to_string())),
        key => rule.allows(agent.attributes.get(key).map(String::as_str)),
    }
}
