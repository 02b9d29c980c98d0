//! Limits, guarantees and reservations over several shards. The checker watches every offer against them.

use bus_schema::Seconds;
use bus_schema::v1::{SetRole, TaskState};
use tender_sim::Manner;

use crate::support::{Cluster, Options, host, running, tasks};

fn gpu_cluster() -> Cluster {
    Cluster::new(4, 1).agents("gpu", 8, "cpus=32,gpus=8")
}

#[test]
fn a_role_limited_to_eight_gpus_can_run_one_task_of_eight() {
    let mut cluster = gpu_cluster();
    cluster.role("lab", "limit", "gpus=8");
    let lab = cluster.declare("lab", tasks(3, "gpus=8"));
    cluster.expect_running(&lab, 1, 300);
    cluster.run_for(3000);
    assert_eq!(running(&cluster, &lab), 1);
}

#[test]
fn small_tasks_do_not_keep_a_big_one_out_of_their_common_limit() {
    let mut cluster = gpu_cluster();
    cluster.role("lab", "limit", "gpus=8");
    let small = cluster.declare("lab/small", tasks(99, "gpus=1").lasting(500..=2000));
    cluster.expect_running(&small, 8, 500);
    let big = cluster.declare("lab/big", tasks(1, "gpus=8").lasting(500..=500).in_all(1));
    cluster.expect_running(&big, 1, 3000);
    cluster.expect_running(&small, 8, 1500);
}

#[test]
fn a_limit_holds_for_classic_offers_and_for_the_roles_beneath() {
    let mut cluster = gpu_cluster();
    cluster.role("lab", "limit", "cpus=10");
    let frameworks = ["lab/a", "lab/b"].map(|role| {
        cluster.join(role, Manner::Classic, vec![tasks(99, "cpus=1").lasting(200..=900)])
    });
    for _ in 0..5 {
        assert!(cluster.run_until(2000, |world| {
            frameworks.iter().map(|id| running(world, id)).sum::<usize>() == 10
        }));
        cluster.run_for(1000);
    }
    assert!(frameworks.iter().all(|id| cluster.client(id).work[0].ended > 10));
}

#[test]
fn a_gang_fits_a_limit_whole_or_waits_whole() {
    let mut cluster = gpu_cluster();
    cluster.role("lab", "limit", "gpus=24");
    let gang = || tasks(3, "gpus=8").with(|want| want.gang = true).lasting(1000..=1000).in_all(3);
    let gangs = ["lab/a", "lab/b"].map(|role| cluster.declare(role, gang()));
    assert!(
        cluster.run_until(5000, |world| gangs
            .iter()
            .all(|gang| world.client(gang).work[0].ended == 3))
    );
}

#[test]
fn lowering_a_limit_kills_nothing_and_raising_it_takes_effect_at_once() {
    let mut cluster = gpu_cluster();
    cluster.role("lab", "limit", "gpus=6");
    let lab = cluster.declare("lab", tasks(20, "gpus=1"));
    cluster.expect_running(&lab, 6, 500);
    cluster.role("lab", "limit", "gpus=2");
    cluster.run_for(3000);
    assert_eq!(running(&cluster, &lab), 6);
    cluster.role("lab", "limit", "none");
    cluster.expect_running(&lab, 20, 150);
}

#[test]
fn an_unused_guarantee_is_lent_only_to_preemptible_work_and_comes_back_when_asked() {
    let mut cluster = gpu_cluster();
    cluster.role("prod", "guarantee", "gpus=16");
    let firm = cluster.declare("firm", tasks(99, "gpus=1"));
    cluster.run_for(2000);
    assert_eq!(running(&cluster, &firm), 48);
    let filler = cluster.join_preemptible("filler", Manner::Declared, tasks(99, "gpus=1"));
    cluster.expect_running(&filler, 16, 500);
    let prod = cluster.declare("prod/api", tasks(10, "gpus=1"));
    cluster.expect_running(&prod, 10, 2000);
    cluster.run_for(2000);
    assert_eq!(cluster.client(&filler).count_ended(&TaskState::Preempted), 10);
}

#[test]
fn a_want_that_declines_what_it_takes_back_preempts_ever_more_rarely() {
    let mut cluster = Cluster::new(1, 1).agents("node", 1, "cpus=4");
    cluster.role("prod", "guarantee", "cpus=4");
    let filler = cluster.join_preemptible("filler", Manner::Declared, tasks(1, "cpus=4"));
    cluster.expect_running(&filler, 1, 500);
    let fickle = cluster.join("prod", Manner::Declines(1), Vec::new());
    let demand = serde_json::json!({ "wants": [tasks(1, "cpus=4").want] });
    cluster.call(&fickle, bus_schema::v1::Verb::Demand, &demand).unwrap();
    cluster.run_for(120_000);
    let preempted = cluster.client(&filler).count_ended(&TaskState::Preempted);
    assert!((2..=10).contains(&preempted), "{preempted}");
}

#[test]
fn preemptible_work_takes_back_no_more_than_its_guarantee() {
    let mut cluster = gpu_cluster();
    cluster.role("prod", "guarantee", "gpus=6");
    let filler = cluster.join_preemptible("filler", Manner::Declared, tasks(99, "gpus=1"));
    cluster.expect_running(&filler, 64, 500);
    let prod = cluster.join_preemptible("prod", Manner::Declared, tasks(40, "gpus=1"));
    cluster.run_for(5000);
    assert_eq!(
        (running(&cluster, &prod), cluster.client(&filler).count_ended(&TaskState::Preempted)),
        (6, 6)
    );
}

#[test]
fn a_guarantee_within_a_guarantee_is_kept_from_its_siblings() {
    let mut cluster = Cluster::new(3, 1).agents("node", 5, "cpus=4");
    cluster.role("lab", "guarantee", "cpus=12");
    cluster.role("lab/prod", "guarantee", "cpus=4");
    let other = cluster.declare("other", tasks(99, "cpus=1"));
    cluster.run_for(1000);
    let dev = cluster.declare("lab/dev", tasks(99, "cpus=1"));
    cluster.run_for(2000);
    assert_eq!((running(&cluster, &other), running(&cluster, &dev)), (8, 8));
    let prod = cluster.declare("lab/prod", tasks(99, "cpus=1"));
    cluster.expect_running(&prod, 4, 500);
}

#[test]
fn a_reserved_agent_serves_only_its_role_and_those_beneath() {
    let mut cluster = Cluster::new(2, 1);
    cluster
        .add_agent(bus_schema::internal::Machine {
            reserved_for: "lab".parse().ok(),
            ..host("own", "cpus=4")
        })
        .unwrap();
    let outsiders = [("laboratory", Manner::Classic), ("other", Manner::Declared)]
        .map(|(role, manner)| cluster.join(role, manner, vec![tasks(4, "cpus=1")]));
    cluster.run_for(2000);
    assert!(outsiders.iter().all(|id| cluster.client(id).offers_seen == 0));
    let insider = cluster.declare("lab/vision", tasks(4, "cpus=1"));
    cluster.expect_running(&insider, 4, 100);
}

#[test]
fn taking_back_one_guarantee_does_not_break_another() {
    let mut cluster = Cluster::new(1, 1).agents("node", 1, "cpus=12");
    cluster.role("a", "guarantee", "cpus=4");
    cluster.role("b", "guarantee", "cpus=4");
    let [c, a] = [("c", 7), ("a", 5)].map(|(role, count)| {
        let framework = cluster.join_preemptible(role, Manner::Declared, tasks(count, "cpus=1"));
        cluster.expect_running(&framework, count as usize, 500);
        framework
    });
    let b = cluster.declare("b", tasks(4, "cpus=1"));
    cluster.run_for(4000);
    assert_eq!(
        [&a, &b, &c].map(|id| (running(&cluster, id), cluster.client(id).finals.len())),
        [(4, 1), (4, 0), (4, 3)]
    );
}

#[test]
fn a_preemptible_gang_takes_back_nothing_on_a_guarantee_that_is_too_small_for_it() {
    let mut cluster = gpu_cluster();
    cluster.role("lab", "guarantee", "gpus=8");
    let filler = cluster.join_preemptible("filler", Manner::Declared, tasks(64, "gpus=1"));
    cluster.expect_running(&filler, 64, 500);
    cluster.join_preemptible(
        "lab",
        Manner::Declared,
        tasks(3, "gpus=4").with(|want| want.gang = true),
    );
    cluster.run_for(3000);
    assert!(cluster.client(&filler).finals.is_empty());
}

#[test]
fn a_roles_time_limits_bind_its_tasks_and_those_beneath() {
    let mut cluster = gpu_cluster();
    let mut change = SetRole::new("lab".parse().unwrap());
    (change.default_time_secs, change.max_time_secs) =
        (Some(Seconds::new(2)), Some(Seconds::new(5)));
    cluster.set_role(change).unwrap();
    let once = || tasks(1, "gpus=1").in_all(1);
    let silent = cluster.join("lab/a", Manner::Classic, vec![once()]);
    let greedy = cluster
        .declare("lab/b", once().with(|want| want.time_limit_secs = Some(Seconds::new(999))));
    let outsider = cluster.declare("other", once());
    cluster.run_for(4000);
    assert_eq!([&silent, &greedy, &outsider].map(|id| running(&cluster, id)), [0, 1, 1]);
    cluster.run_for(4000);
    assert_eq!([&greedy, &outsider].map(|id| running(&cluster, id)), [0, 1]);
}
