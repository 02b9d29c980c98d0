//! Which agent, and which of its GPUs.

use bus_schema::internal::Machine;
use bus_schema::v1::Verb;
use serde_json::json;
use tender_sim::Manner;
use tender_sim::pack::{NodeRow, Pod, pack};

use crate::support::{Cluster, Options, host, running, tasks};

/// Its GPUs alternate between two NVLink islands.
fn two_islands() -> Machine {
    let mut machine = host("dgx", "cpus=64,gpus=8");
    for (at, gpu) in machine.gpus.iter_mut().enumerate() {
        gpu.closeness = (0..8).map(|other| if other % 2 == at % 2 { 3 } else { 1 }).collect();
    }
    machine
}

#[test]
fn four_gpus_come_from_one_island_also_after_two_single_ones() {
    for manner in [Manner::Declared, Manner::Classic] {
        let mut cluster = Cluster::new(2, 1);
        cluster.add_agent(two_islands()).unwrap();
        for (role, spec) in [("a", "gpus=1"), ("b", "gpus=1"), ("c", "gpus=4")] {
            let framework = cluster.join(role, manner, vec![tasks(1, spec)]);
            cluster.expect_running(&framework, 1, 6000);
            cluster.call(&framework, Verb::Suppress, &json!({})).unwrap();
            cluster.run_for(10);
        }
        let big = cluster.running().find(|task| task.allocation.gpus.len() == 4).unwrap();
        assert_eq!(big.allocation.gpus, ["dgx/1", "dgx/3", "dgx/5", "dgx/7"], "{manner:?}");
    }
}

#[test]
fn fractions_share_a_gpu_and_leave_the_others_whole() {
    for manner in [Manner::Declared, Manner::Classic] {
        let mut cluster = Cluster::new(1, 1).agents("gpu", 1, "cpus=64,gpus=2");
        let small = cluster.join("small", manner, vec![tasks(3, "gpus=0.3")]);
        cluster.expect_running(&small, 3, 100);
        let whole = cluster.declare("whole", tasks(2, "gpus=1"));
        cluster.run_for(2000);
        assert_eq!(running(&cluster, &whole), 1, "{manner:?}");
    }
}

#[test]
fn the_only_agent_that_meets_a_constraint_is_found_among_hundreds() {
    let mut cluster = Cluster::new(2, 1).agents("node", 400, "cpus=8");
    let rule = |text: &'static str| {
        move |want: &mut bus_schema::v1::Want| want.constraints = vec![text.parse().unwrap()]
    };
    let picky =
        cluster.declare("picky", tasks(9, "cpus=1").with(rule("hostname==node-137|nowhere")));
    cluster.expect_running(&picky, 8, 100);
    assert_eq!(cluster.nodes[&"node-137".parse().unwrap()].running.len(), 8);
}

#[test]
fn a_model_constraint_picks_among_the_gpus_of_one_agent() {
    let mut machine = host("mixed", "cpus=8,gpus=3");
    machine.gpus[1].model = "NVIDIA A10".into();
    machine.gpus[2].model = "NVIDIA A100-SXM4-80GB".into();
    let mut cluster = Cluster::new(1, 1);
    cluster.add_agent(machine).unwrap();
    cluster.declare(
        "picky",
        tasks(3, "gpus=1").with(|want| want.constraints = vec!["gpu.model==a10".parse().unwrap()]),
    );
    cluster.run_for(1000);
    assert_eq!(
        cluster.running().flat_map(|task| &task.allocation.gpus).collect::<Vec<_>>(),
        ["mixed/1"]
    );
}

#[test]
fn a_made_up_trace_packs_tightly_and_replays_from_its_seed() {
    let node = |at| NodeRow {
        sn: format!("n{at}"),
        cpu_milli: 96_000,
        memory_mib: 400_000,
        gpu: 8,
        model: "G".into(),
    };
    let nodes: Vec<NodeRow> = (0..40).map(node).collect();
    let pod = |(num_gpu, gpu_milli, cpus): (u64, u64, u64)| Pod {
        name: format!("{num_gpu}x{gpu_milli}"),
        cpu_milli: cpus * 1000,
        memory_mib: 4096,
        num_gpu,
        gpu_milli,
        gpu_spec: String::new(),
    };
    let pods =
        [(0, 0, 4), (1, 300, 2), (1, 700, 6), (1, 500, 4), (1, 1000, 8), (4, 1000, 32)].map(pod);
    let [first, second] = [(); 2].map(|()| pack(&nodes, &pods, 2, 7).unwrap());
    assert!(first.at_load(130).gpus_allocated > 97.0, "{:?}", first.at_load(130));
    assert!(
        first
            .placements
            .iter()
            .map(|it| &it.place)
            .eq(second.placements.iter().map(|it| &it.place))
    );
}
