//! Random machines, roles and jobs. They are small, so that jobs stand in each other's way.

use anyhow::Result;
use bus_schema::internal::{Machine, RoleTable};
use bus_schema::v1::{JobSpec, SetRole};
use bus_schema::{Milli, PortSet, Resources, Seconds};
use fastrand::Rng;

/// Words in a job's command, by which the referee knows a gang's members, `--spread` and `--requeue-lost`.
pub const GANG_MARK: &str = "gang";
pub const SPREAD_MARK: &str = "spread";
pub const REQUEUE_MARK: &str = "requeue";

/// The frameworks are in `sim`.
const ROLES: [&str; 9] =
    ["lab", "lab/a", "lab/b", "lab/a/x", "lab/a/y", "ops", "ops/c", "sim", "sim/jobs"];
const URGENT_ROLE: &str = "lab/b";
/// No guarantee takes the last few CPUs and GPUs, so that every framework can finish.
const LEFT_FOR_FRAMEWORKS: u64 = 3;

fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

fn one_in(rng: &mut Rng, count: u8) -> bool {
    rng.u8(..count) == 0
}

/// All have one range of ports, as agents do by default.
pub fn machines(rng: &mut Rng) -> Vec<Machine> {
    let ports = PortSet::range(31000, pick(rng, &[31005, 31999]));
    let count = rng.u32(3..=6);
    let machine = |at: u32| {
        // The first two can take any framework's gang.
        let gpus = if at < 2 { 2 } else { rng.u64(..3) };
        let total = Resources::new(Milli::whole(pick(rng, &[4, 4, 8])), 16_384);
        let mut machine =
            crate::machine(&format!("node-{at}"), total.with_gpus(Milli::whole(gpus)), "H100");
        machine.total.ports = ports.len();
        machine.ports = ports.clone();
        machine.attributes.insert("rack".into(), (at % 2).to_string());
        machine
    };
    (0..count).map(machine).collect()
}

/// Settings for a cluster that has at least these machines.
pub fn roles(rng: &mut Rng, machines: &[Machine]) -> Result<RoleTable> {
    let mut urgent = SetRole::new(URGENT_ROLE.parse()?);
    urgent.may_preempt = Some(true);
    urgent.min_run_time_secs = Some(Seconds::new(rng.u64(..2)));
    let (mut table, _) = tender_cluster_api::set_role(&RoleTable::default(), urgent)?;
    if one_in(rng, 4) {
        return Ok(table);
    }
    let spare = |amount: fn(&Machine) -> Milli| {
        machines.iter().map(|it| amount(it).0 / Milli::ONE.0).sum::<u64>() - LEFT_FOR_FRAMEWORKS
    };
    let (mut cpus, mut gpus) = (spare(|it| it.total.cpus), spare(|it| it.total.gpus));
    for role in ROLES {
        let mut change = SetRole::new(role.parse()?);
        change.weight = one_in(rng, 5).then(|| Milli::whole(rng.u64(2..=3)));
        change.max_priority = one_in(rng, 4).then_some(1);
        if role == "sim" {
            change.limit = rng.bool().then(|| "cpus=8".parse()).transpose()?;
        } else if one_in(rng, if role == "lab" { 2 } else { 6 }) {
            let limits = ["cpus=4", "cpus=4", "cpus=8", "cpus=8", "gpus=2", "cpus=8,mem=16G"];
            change.limit = Some(pick(rng, &limits).parse()?);
        }
        if one_in(rng, 8) {
            let (kind, left, most) =
                if rng.bool() { ("cpus", &mut cpus, 4) } else { ("gpus", &mut gpus, 2) };
            let amount = rng.u64(1..=most).min(*left);
            *left -= amount;
            change.guarantee = Some(format!("{kind}={amount}").parse()?);
        }
        (table, _) = tender_cluster_api::set_role(&table, change)?;
    }
    Ok(table)
}

/// Some can never run, and stay in the queue among the others.
pub fn job(rng: &mut Rng) -> Result<JobSpec> {
    let runs_ms = rng.u64(..4000);
    let mut resources = Resources::new(
        Milli::whole(pick(rng, &[1, 1, 1, 2, 4, 4, 4, 8])),
        pick(rng, &[512, 512, 512, 12_288]),
    );
    resources.gpus = Milli(pick(rng, &[0, 0, 0, 0, 500, 1000, 2000]));
    resources.ports = pick(rng, &[0, 0, 1, 3]);
    let mut spec = JobSpec::new(vec!["sleep".into(), runs_ms.to_string(), "0".into()], resources);
    // Half are in two sibling roles, where the order between them matters most.
    let roles = if rng.bool() { &ROLES[1..3] } else { &ROLES[..] };
    spec.role = Some(pick(rng, roles).parse()?);
    spec.priority = pick(rng, &[0, 0, 0, 1, 2, -1]);
    spec.preemptible = one_in(rng, 5);
    let may_preempt = spec.role.as_ref().is_some_and(|role| role.as_str() == URGENT_ROLE);
    spec.urgent = may_preempt && !spec.preemptible && one_in(rng, 3);
    spec.time_limit_secs = one_in(rng, 3).then(|| Seconds::new(rng.u64(2..10)));
    if one_in(rng, 6) {
        spec.requeue_lost = true;
        spec.command.push(REQUEUE_MARK.into());
    }
    if one_in(rng, 6) {
        spec.constraints.push(format!("rack=={}", rng.u8(..2)).parse()?);
    }
    match rng.u8(..4) {
        0 => {
            spec.gang = Some(rng.u32(2..=4));
            spec.spread = one_in(rng, 3);
            spec.command.push(GANG_MARK.into());
            spec.command.extend(spec.spread.then(|| SPREAD_MARK.into()));
        }
        // So brief that its indexes are given ahead.
        1 if runs_ms.is_multiple_of(5) => {
            spec.command[1] = (runs_ms / 50).to_string();
            spec.array = Some(format!("0-{}", rng.u32(80..130)).parse()?);
        }
        1 => spec.array = Some(format!("0-{}", rng.u32(1..8)).parse()?),
        _ => {}
    }
    Ok(spec)
}
