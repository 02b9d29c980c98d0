//! Weighted hierarchical DRF: exact on one shard, and close over several.

use bus_schema::v1::Want;
use bus_schema::{Milli, Resources};
use tender_sim::{Manner, Work, machine};

use crate::support::{Cluster, Options, running, tasks};

/// CPUs, GiB and GPUs.
type Amount = (u64, u64, u64);

/// Each role wants its shape without end, on one machine.
#[derive(Default)]
struct Case {
    total: Amount,
    /// With the number of tasks that each must end up with.
    roles: &'static [(&'static str, Amount, usize)],
    settings: &'static [(&'static str, &'static str, &'static str)],
    /// GPUs that a role holds beforehand.
    held: Option<(&'static str, u64)>,
}

/// The protocol demands some CPU and memory, so a shape that has none asks for the least, and the
/// machine has just enough more for that.
fn work((cpus, gib, gpus): Amount, count: u32) -> Work {
    let resources = Resources::new(Milli((cpus * 1000).max(1)), (gib << 20).max(1))
        .with_gpus(Milli::whole(gpus));
    Work::new(Want::new(format!("{resources}").parse().unwrap(), resources))
        .with(|want| want.count = Some(count))
}

fn check(case: Case) {
    let mut cluster = Cluster::new(1, 1);
    case.settings.iter().for_each(|(role, setting, value)| cluster.role(role, setting, value));
    let slack = |lacks: fn(&Amount) -> bool, slack: u64| {
        if case.roles.iter().any(|(_, shape, _)| lacks(shape)) { slack } else { 0 }
    };
    let (cpus, gib, gpus) = case.total;
    let cpus =
        Milli(cpus * 1000 + slack(|shape| shape.0 == 0, 100).max(case.held.map_or(0, |_| 1)));
    let total = Resources::new(cpus, (gib << 20) + slack(|shape| shape.1 == 0, 1 << 19))
        .with_gpus(Milli::whole(gpus));
    let mut frameworks = Vec::new();
    for &(role, shape, expected) in case.roles {
        let held =
            case.held.filter(|&(holder, _)| holder == role).map(|(_, gpus)| work((0, 0, gpus), 1));
        // Preemptible work ignores headroom, which these cases leave aside.
        let work = work(shape, 100_000).with(|want| want.preemptible = Some(gpus > 0));
        let framework =
            cluster.join(role, Manner::Declared, held.into_iter().chain([work]).collect());
        frameworks.push((
            framework,
            expected + usize::from(case.held.is_some_and(|(holder, _)| holder == role)),
        ));
    }
    cluster.run_for(100);
    cluster.add_agent(machine("pool", total, "any")).unwrap();
    cluster.run_for(1000);

    for round in 0..=5 {
        let counts: Vec<_> =
            frameworks.iter().map(|(id, _)| (id.clone(), running(&cluster, id))).collect();
        assert_eq!(counts, frameworks, "after {round} rounds of replacement");
        let churned =
            cluster.running().filter(|task| case.held.is_none() || task.allocation.gpus.is_empty());
        let mut oldest_first: Vec<_> =
            churned.map(|task| (task.started, task.allocation.launch)).collect();
        oldest_first.sort();
        for (_, launch) in oldest_first {
            cluster.end_task(launch, 0).unwrap();
            cluster.run_for(12);
        }
    }
}

/// From Ghodsi et al., "Dominant Resource Fairness", NSDI 2011.
#[test]
fn two_dominant_resources() {
    check(Case {
        total: (9, 18, 0),
        roles: &[("a", (1, 4, 0), 3), ("b", (3, 1, 0), 2)],
        ..Case::default()
    });
}

#[test]
fn a_common_bottleneck_splits_evenly() {
    check(Case {
        total: (168, 168, 0),
        roles: &[("a", (3, 2, 0), 28), ("b", (4, 1, 0), 21)],
        ..Case::default()
    });
}

#[test]
fn inflating_a_request_gains_nothing() {
    check(Case {
        total: (600, 600, 0),
        roles: &[("a", (16, 8, 0), 25), ("b", (1, 2, 0), 200)],
        ..Case::default()
    });
}

/// This and the next two are from Bhattacharya et al., "Hierarchical Scheduling for Diverse Datacenter
/// Workloads", SoCC 2013, with the figures of Volcano's design notes.
#[test]
fn a_sibling_that_fills_the_cpus_costs_no_gpus() {
    let roles = &[("n1", (0, 0, 1), 5), ("n2/a", (1, 0, 0), 10), ("n2/b", (0, 0, 1), 5)];
    check(Case { total: (10, 0, 10), roles, ..Case::default() });
}

#[test]
fn blocked_roles_do_not_skew_the_rest() {
    let roles = &[
        ("n1", (1, 0, 0), 10),
        ("n2", (1, 0, 0), 10),
        ("n3/a", (1, 0, 0), 10),
        ("n3/b", (0, 0, 1), 15),
        ("n4", (0, 0, 1), 15),
    ];
    check(Case { total: (30, 0, 30), roles, ..Case::default() });
}

#[test]
fn the_tree_is_not_flattened() {
    let roles = &[("sci", (1, 1, 0), 5), ("eng/dev", (1, 0, 0), 5), ("eng/prod", (0, 1, 0), 5)];
    check(Case { total: (10, 10, 0), roles, ..Case::default() });
}

/// This and the next three have the figures of Mesos 1.11's allocator tests.
#[test]
fn weights() {
    let roles = &[("r1", (2, 2, 0), 1), ("r2", (2, 2, 0), 2), ("r3", (2, 2, 0), 3)];
    check(Case {
        total: (12, 12, 0),
        roles,
        settings: &[("r2", "weight", "2"), ("r3", "weight", "3")],
        held: None,
    });
}

#[test]
fn a_guarantee_comes_first() {
    let roles = &[("n", (1, 1, 0), 0), ("q", (1, 1, 0), 2)];
    check(Case {
        total: (2, 2, 0),
        roles,
        settings: &[("q", "guarantee", "cpus=2,mem=2T")],
        held: None,
    });
}

#[test]
fn an_absent_roles_guarantee_is_kept_from_work_that_cannot_be_preempted() {
    check(Case {
        total: (4, 4, 0),
        roles: &[("n", (2, 2, 0), 1)],
        settings: &[("q", "guarantee", "cpus=2,mem=2T")],
        held: None,
    });
}

#[test]
fn a_limit_caps_the_poorer_role() {
    let roles = &[("q", (1, 1, 0), 1), ("n", (1, 1, 0), 3)];
    check(Case {
        total: (4, 4, 0),
        roles,
        settings: &[("q", "limit", "cpus=1,mem=1T")],
        held: None,
    });
}

/// This and the next are after MESOS-5377.
#[test]
fn holding_the_only_gpu_costs_no_cpus() {
    let roles = &[("ml", (4, 0, 0), 500), ("batch", (4, 0, 0), 500)];
    check(Case { total: (4000, 0, 1), roles, held: Some(("ml", 1)), ..Case::default() });
}

#[test]
fn holding_most_gpus_costs_no_cpus() {
    let roles = &[("ml", (4, 0, 0), 500), ("batch", (4, 0, 0), 500)];
    check(Case { total: (4000, 0, 4), roles, held: Some(("ml", 3)), ..Case::default() });
}

#[test]
fn over_four_shards_under_churn_every_role_is_within_two_points_of_its_share() {
    let mut cluster = Cluster::new(4, 1);
    cluster.role("lab", "weight", "2");
    cluster.role("lab/vision", "weight", "3");
    cluster.role("capped", "limit", "cpus=100");
    let shares = [("lab/vision", 450), ("lab/speech", 150), ("ops", 300), ("capped", 100)];
    let frameworks =
        shares.map(|(role, _)| cluster.declare(role, tasks(2000, "cpus=1").lasting(1000..=5000)));
    // Or the first would have had the whole cluster, and would have to make up for that.
    cluster.run_for(100);
    let mut cluster = cluster.agents("node", 50, "cpus=20");
    cluster.run_for(6000);
    for _ in 0..60 {
        cluster.run_for(170);
        for (framework, (role, share)) in frameworks.iter().zip(shares) {
            let has = running(&cluster, framework);
            assert!(has.abs_diff(share) <= 20, "{role} has {has} of 1,000 slots and not {share}");
        }
    }
}

#[test]
fn the_frameworks_of_a_role_split_its_share() {
    let mut cluster = Cluster::new(1, 1);
    let mut join = |name, role| {
        cluster
            .add_framework(
                name,
                serde_json::json!({ "roles": [role] }),
                Manner::Declared,
                vec![tasks(99, "cpus=1")],
            )
            .unwrap()
    };
    let expected = [(join("x", "shared"), 3), (join("y", "shared"), 3), (join("z", "own"), 6)];
    cluster.run_for(100);
    let mut cluster = cluster.agents("node", 1, "cpus=12");
    expected.iter().for_each(|(framework, count)| cluster.expect_running(framework, *count, 100));
}

#[test]
fn priority_orders_a_frameworks_own_wants_and_nothing_else() {
    let mut cluster = Cluster::new(1, 1);
    let urgent = tasks(9, "cpus=1").with(|want| want.priority = 5);
    let mine = cluster.join("mine", Manner::Declared, vec![tasks(8, "cpus=1"), urgent]);
    let theirs = cluster.declare("theirs", tasks(9, "cpus=1"));
    cluster.run_for(100);
    let cluster = cluster.agents("node", 1, "cpus=8");
    assert_eq!(cluster.client(&mine).work.iter().map(|work| work.live).collect::<Vec<_>>(), [0, 4]);
    assert_eq!(running(&cluster, &theirs), 4);
}
