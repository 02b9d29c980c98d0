//! GPUs are never stranded by work without GPUs, and GPU machines are never closed to it.

use bus_schema::v1::TaskState;
use tender_sim::Manner;

use crate::support::{Cluster, Options, running, tasks};

#[test]
fn an_all_gpu_cluster_gives_most_cpus_to_plain_work() {
    for manner in [Manner::Classic, Manner::Declared] {
        let mut cluster = Cluster::new(2, 1).agents("gpu", 5, "cpus=40,gpus=4");
        let plain = cluster.join("plain", manner, vec![tasks(300, "cpus=1")]);
        cluster.run_for(3000);
        assert_eq!(running(&cluster, &plain), 180, "{manner:?}");
    }
}

#[test]
fn preemptible_work_gets_all_and_gives_back_only_what_a_gpu_task_needs() {
    for manner in [Manner::Classic, Manner::Declared] {
        let mut cluster = Cluster::new(4, 1).agents("gpu", 8, "cpus=40,gpus=4");
        let filler = cluster.join_preemptible("filler", manner, tasks(400, "cpus=1"));
        cluster.expect_running(&filler, 320, 1000);
        let train = cluster.declare("train", tasks(2, "gpus=1,cpus=10"));
        cluster.expect_running(&train, 2, 1000);
        cluster.run_for(5000);
        assert_eq!(cluster.client(&filler).count_ended(&TaskState::Preempted), 20, "{manner:?}");
        assert_eq!(running(&cluster, &filler), 300);
    }
}

#[test]
fn a_lone_gpu_machine_among_flooded_ones_takes_a_gpu_task_at_once() {
    for manner in [Manner::Classic, Manner::Declared] {
        let mut cluster =
            Cluster::new(3, 1).agents("cpu", 9, "cpus=16").agents("gpu", 1, "cpus=16,gpus=4");
        let flood = cluster.join("flood", manner, vec![tasks(500, "cpus=1")]);
        cluster.run_for(12_000);
        assert_eq!(running(&cluster, &flood), 144, "{manner:?}");
        let train = cluster.declare("train", tasks(4, "gpus=1,cpus=4"));
        cluster.expect_running(&train, 4, 20);
        assert!(cluster.client(&flood).finals.is_empty());
    }
}

#[test]
fn a_classic_framework_reaches_a_fully_protected_gpu_machine() {
    let mut cluster =
        Cluster::new(2, 1).agents("cpu", 9, "cpus=16").agents("gpu", 1, "cpus=16,gpus=4");
    cluster.join("flood", Manner::Classic, vec![tasks(500, "cpus=1")]);
    cluster.run_for(1000);
    let train = cluster.join("train", Manner::Classic, vec![tasks(4, "gpus=1,cpus=4")]);
    cluster.expect_running(&train, 4, 1000);
}

#[test]
fn work_without_gpus_fills_other_machines_first_on_every_shard() {
    let mut cluster =
        Cluster::new(4, 1).agents("cpu", 2, "cpus=8").agents("gpu", 12, "cpus=8,gpus=1");
    let plain = cluster.declare("plain", tasks(16, "cpus=1"));
    cluster.expect_running(&plain, 16, 100);
    assert!(
        cluster.client(&plain).work[0]
            .launches
            .iter()
            .all(|(_, offer)| offer.agent.as_str().starts_with("cpu"))
    );
    cluster.change_work(&plain, |client| client.work[0].want.count = Some(20));
    cluster.expect_running(&plain, 20, 100);
}

#[test]
fn a_task_that_only_headroom_keeps_out_may_take_it_while_no_gpu_work_waits() {
    let mut cluster =
        Cluster::new(2, 1).agents("wide", 1, "cpus=8,gpus=2").agents("deep", 1, "cpus=4,gpus=4");
    let train = cluster.declare("train", tasks(2, "gpus=4"));
    cluster.run_for(500);
    let whole = cluster.declare("whole", tasks(1, "cpus=8"));
    cluster.run_for(3000);
    assert_eq!(running(&cluster, &whole), 0);
    // GPU work that its limit stops is not waiting for GPUs.
    cluster.role("train", "limit", "gpus=4");
    cluster.expect_running(&whole, 1, 1500);
    assert_eq!(running(&cluster, &train), 1);
}

#[test]
fn a_task_that_waits_for_headroom_holds_nothing_from_the_gpu_work_that_it_waits_for() {
    let mut cluster = Cluster::new(2, 1).agents("gpu", 1, "cpus=8,gpus=2");
    let once = |spec| tasks(1, spec).lasting(3000..=3000).in_all(1);
    let jobs =
        [("first", "cpus=1"), ("whole", "cpus=8"), ("train", "gpus=1")].map(|(role, spec)| {
            cluster.run_for(700);
            cluster.declare(role, once(spec))
        });
    assert!(
        cluster
            .run_until(10_000, |world| jobs.iter().all(|job| world.client(job).finals.len() == 1))
    );
}

#[test]
fn whole_cpu_tasks_get_most_of_an_all_gpu_cluster_whatever_its_machines_size() {
    for cpus in 7..=24 {
        let mut cluster = Cluster::new(2, 1).agents("gpu", 4, &format!("cpus={cpus},gpus=2"));
        let plain = cluster.declare("plain", tasks(99, "cpus=1"));
        cluster.run_for(1000);
        assert!(running(&cluster, &plain) * 100 >= 85 * 4 * cpus, "machines of {cpus} CPUs");
    }
}

#[test]
fn preemptible_work_that_borrowed_nothing_is_left_alone_by_its_kind() {
    let mut cluster = Cluster::new(2, 1).agents("cpu", 2, "cpus=8");
    let filler = cluster.join_preemptible("filler", Manner::Declared, tasks(16, "cpus=1"));
    cluster.expect_running(&filler, 16, 100);
    let other = cluster.join_preemptible("other", Manner::Declared, tasks(1, "cpus=1"));
    cluster.run_for(5000);
    assert_eq!((running(&cluster, &other), cluster.client(&filler).finals.len()), (0, 0));
}
