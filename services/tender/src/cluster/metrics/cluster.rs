//! What describes the whole cluster.

use std::cmp::Reverse;

use bus_schema::v1::{AgentState, FrameworkState, RoleRow};
use bus_schema::{Kind, ResourceSpec, Resources};
use tender_dashboard::view::{Census, Conduct, Framework, GpuState, Snapshot, gpu_states};
use tender_runtime::metrics::{Page, Samples, known};

use super::quantities::{Kinds, units};
use super::{gpus, waiting};

/// Users make roles and frameworks at will, so only so many of each get series.
const MAX_ROLES: usize = 200;
const MAX_FRAMEWORKS: usize = 100;

const GPU_STATES: [(GpuState, &str); 8] = [
    (GpuState::Busy, "busy"),
    (GpuState::Partial, "partial"),
    (GpuState::Idle, "idle"),
    (GpuState::Offered, "offered"),
    (GpuState::Free, "free"),
    (GpuState::Draining, "draining"),
    (GpuState::OutOfService, "out_of_service"),
    (GpuState::Unreachable, "unreachable"),
];

pub fn write(page: &mut Page, snapshot: &Snapshot) {
    let (census, kinds) = (&snapshot.census, Kinds::of(&snapshot.census.total));
    let offered = census.agents.iter().fold(Resources::default(), |sum, it| sum.plus(&it.offered));
    page.gauge("cluster_capacity", "What all agents have", kinds.samples(&census.total));
    page.gauge("cluster_allocated", "What tasks hold", kinds.samples(&census.used));
    page.gauge("cluster_offered", "What is in open offers", kinds.samples(&offered));
    write_agents(page, census);
    write_gpus(page, census);
    write_roles(page, snapshot, &kinds);
    write_frameworks(page, &census.frameworks);
    waiting::write(page, snapshot);

    let mut omitted = Samples::default();
    omitted.add(&[("kind", "role")], snapshot.roles.len().saturating_sub(MAX_ROLES) as f64);
    let frameworks = census.frameworks.len().saturating_sub(MAX_FRAMEWORKS);
    omitted.add(&[("kind", "framework")], frameworks as f64);
    page.gauge("omitted", "Roles and frameworks that have no series of their own", omitted);
}

fn write_agents(page: &mut Page, census: &Census) {
    let (mut counts, mut each) = (Samples::zeroes("state", AgentState::KNOWN), Samples::default());
    for agent in &census.agents {
        let state = ("state", known(AgentState::KNOWN, agent.state.as_str()));
        counts.add(&[state], 1.0);
        each.add(&[("agent", agent.name.as_str()), state], 1.0);
    }
    page.gauge("agents", "Agents, by state", counts);
    page.gauge("agent_state", "1 for the state that each agent is in", each);
}

fn write_gpus(page: &mut Page, census: &Census) {
    let [mut counts, mut idle, mut idle_for] = [(); 3].map(|()| Samples::default());
    for (state, word) in GPU_STATES {
        counts.add(&[("state", word)], census.count(state) as f64);
    }
    page.gauge("gpus", "GPUs, by state", counts);

    // The last readings of an unreachable agent say nothing of the present.
    let heard = || census.agents.iter().filter(|it| it.state != AgentState::Unreachable);
    for agent in heard() {
        for (gpu, state) in agent.gpus.iter().zip(gpu_states(agent)) {
            let labels = [("agent", agent.name.as_str()), ("uuid", &gpu.uuid)];
            idle.add(&labels, (state == GpuState::Idle).into());
            idle_for.add(&labels, gpu.idle_secs.unwrap_or_default().as_millis() as f64 / 1000.0);
        }
    }
    page.gauge("gpu_allocated_idle", "Whether a task holds the GPU and leaves it idle", idle);
    page.gauge("gpu_allocated_idle_seconds", "For how long that has been so", idle_for);
    let each = heard().flat_map(|agent| agent.gpus.iter().map(|gpu| (agent.name.as_str(), gpu)));
    gpus::write(page, "gpu", each);
}

fn write_roles(page: &mut Page, snapshot: &Snapshot, kinds: &Kinds) {
    let queued = waiting::by_role(&snapshot.jobs);
    let queued = |role: &RoleRow| queued.get(&role.name).copied().unwrap_or(0);
    let mut roles: Vec<_> = snapshot.roles.iter().collect();
    roles.sort_by_key(|it| {
        Reverse((!it.guarantee.is_empty() || !it.limit.is_empty(), it.share, queued(it)))
    });
    let [mut share, mut weight, mut waiting, mut used, mut due, mut guarantee, mut limit] =
        <[Samples; 7]>::default();
    for role in roles.into_iter().take(MAX_ROLES) {
        let labels = [("role", role.name.as_str())];
        share.add(&labels, units(role.share));
        weight.add(&labels, units(role.weight));
        waiting.add(&labels, queued(role) as f64);
        kinds.add(&mut used, &labels, |kind| Some(role.used.get(kind)));
        kinds.add(&mut due, &labels, |kind| Some(role.entitlement.get(kind)));
        kinds.add(&mut guarantee, &labels, |kind| named_in(&role.guarantee, kind));
        kinds.add(&mut limit, &labels, |kind| named_in(&role.limit, kind));
    }
    page.gauge("role_share_ratio", "The largest part of any resource that the role holds", share);
    page.gauge("role_weight", "The role's weight among its siblings", weight);
    page.gauge("role_queued_tasks", "The queued tasks of the role's jobs", waiting);
    page.gauge("role_allocated", "What the role's tasks hold", used);
    page.gauge("role_entitlement", "The role's due, were every busy role to want all", due);
    page.gauge("role_guarantee", "What is kept for the role", guarantee);
    page.gauge("role_limit", "The most that the role may hold", limit);
}

fn named_in(spec: &ResourceSpec, kind: Kind<'_>) -> Option<u64> {
    spec.iter().find(|(named, _)| *named == kind).map(|(_, amount)| amount)
}

fn write_frameworks(page: &mut Page, frameworks: &[Framework]) {
    let mut states = Samples::zeroes("state", FrameworkState::KNOWN);
    for Framework { row, .. } in frameworks {
        states.add(&[("state", known(FrameworkState::KNOWN, row.state.as_str()))], 1.0);
    }
    page.gauge("frameworks", "Frameworks, by state", states);
    let tasks: u64 = frameworks.iter().map(|it| it.row.tasks).sum();
    page.gauge("tasks", "The tasks of all frameworks", tasks as f64);

    let mut ranked: Vec<_> = frameworks.iter().collect();
    ranked.sort_by_key(|it| {
        (!it.id().is_batch(), it.conduct, Reverse((it.row.used.gpus, it.row.tasks, it.row.waiting)))
    });
    let [mut tasks, mut waiting, mut open, mut hoards, mut offers] = <[Samples; 5]>::default();
    for framework in ranked.into_iter().take(MAX_FRAMEWORKS) {
        let (id, row) = (framework.id().to_string(), &framework.row);
        let label = ("framework", id.as_str());
        tasks.add(&[label], row.tasks as f64);
        waiting.add(&[label], row.waiting as f64);
        open.add(&[label], row.open_offers as f64);
        hoards.add(&[label], (framework.conduct == Conduct::Hoards).into());
        offers.add(&[label, ("outcome", "accepted")], row.offers.accepted as f64);
        offers.add(&[label, ("outcome", "declined")], row.offers.declined as f64);
        offers.add(&[label, ("outcome", "lapsed")], row.offers.lapsed as f64);
    }
    page.gauge("framework_tasks", "The framework's tasks", tasks);
    page.gauge("framework_waiting_tasks", "The tasks that the framework's wants lack", waiting);
    page.gauge("framework_open_offers", "The offers that the framework has not answered", open);
    page.gauge("framework_hoarding", "Whether the framework has lately sat on its offers", hoards);
    page.counter("framework_offers", "The framework's offers that have ended", offers);
}

#[cfg(test)]
mod tests {
    use bus_schema::Milli;

    use super::*;

    #[test]
    fn of_many_roles_those_with_settings_and_the_largest_get_series() {
        let role = |number: u64| {
            let mut role = RoleRow::new(format!("r{number}").parse().unwrap(), Milli::ONE);
            role.share = Milli(number);
            role
        };
        let mut snapshot = Snapshot { roles: (0..1000).map(role).collect(), ..Snapshot::default() };
        snapshot.roles[0].limit = "mem=1G".parse().unwrap();
        let mut page = Page::default();
        write(&mut page, &snapshot);
        let page = page.render().unwrap();
        assert_eq!(page.matches("\ntender_role_share_ratio").count(), MAX_ROLES);
        for line in [
            r#"tender_role_limit{role="r0",resource="mem",unit="bytes"} 1073741824.0"#,
            r#"tender_role_share_ratio{role="r999"} 0.999"#,
            r#"tender_omitted{kind="role"} 800.0"#,
        ] {
            assert!(page.lines().any(|it| it == line), "no {line} in {page}");
        }
    }
}
