//! Gangs of 1,024, and what agents are told of a gang, on emulated agents.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::Receiver;

use bus_schema::internal::Launch;
use serde_json::json;
use tender_bench::{Fleet, FleetOptions};

use super::*;
use crate::support::{Dev, PATIENCE};

fn emulated(agents: u32) -> (Cluster, Fleet, Receiver<Launch>) {
    let cluster = Dev::new().option("--agents", 0).start();
    let gpu_model = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition".into();
    let options = FleetOptions { gpu_model, connections: 1, ..FleetOptions::new(agents) };
    let mut fleet = Fleet::start(&cluster.connection(), &options).unwrap();
    fleet.registered().unwrap();
    let launches = fleet.launches();
    (cluster, fleet, launches)
}

fn next(launches: &Receiver<Launch>, count: usize) -> Vec<Launch> {
    (0..count).map(|_| launches.recv_timeout(PATIENCE).unwrap()).collect()
}

/// Runs a gang of 1,024 from a shell with 16 KiB more in its environment, and checks its launches.
fn run_large_gang(cluster: &Cluster, launches: &Receiver<Launch>, options: &str) -> Vec<Launch> {
    let variable = |at| (format!("MODULE_{at:03}"), format!("{at:0118}"));
    let env: BTreeMap<String, String> = (0..128).map(variable).collect();
    let line = format!("run --gang 1024 {options} -- sleep 1");
    let mut command = cluster.command(&line.split(' ').collect::<Vec<_>>());
    Output::of(command.envs(&env)).success();
    cluster.run(&["wait", "1"]).success();
    assert_eq!(row(cluster, "1")["tasks"]["finished"], 1024);

    let mut members = next(launches, 1024);
    members.sort_by_key(|launch| launch.process.env["PET_NODE_RANK"].parse::<u32>().unwrap());
    for (rank, Launch { allocation, process, .. }) in members.iter().enumerate() {
        let (own, command) = (&process.env, &process.command);
        assert_eq!(allocation.task.as_str(), format!("1.{rank}.1"));
        assert_eq!(command, &["sleep", "1"]);
        assert!(env.iter().all(|(name, value)| own[name] == *value));
        for name in ["NODE_RANK", "PET_NODE_RANK", "TENDER_TASK_INDEX"] {
            assert_eq!(own[name], rank.to_string());
        }
        assert_eq!(own["PET_NNODES"], "1024");
        assert_eq!(own["PET_MASTER_PORT"], members[0].allocation.ports[0].to_string());
        assert_eq!(own["TENDER_HOSTS"], ["127.0.0.1"; 1024].join(","));
    }
    members
}

/// Its offers do not fit one event.
#[test]
fn a_gang_of_1024_starts_on_as_many_machines() {
    let (cluster, _fleet, launches) = emulated(1024);
    for member in run_large_gang(&cluster, &launches, "--gpus 8 --cpus 64") {
        assert_eq!((member.allocation.gpus.len(), member.neighbours), (8, None));
        assert_eq!(member.process.env["OMP_NUM_THREADS"], "8");
    }
}

#[test]
fn a_gang_of_1024_starts_on_two_machines() {
    let (cluster, _fleet, launches) = emulated(2);
    let members = run_large_gang(&cluster, &launches, "--gpus 0.015 --cpus 0.1 --output %a.log");
    for (rank, member) in members.iter().enumerate() {
        let neighbours = member.neighbours.as_ref().unwrap();
        let here = members.iter().filter(|it| it.allocation.launch.offer == neighbours.id.offer);
        let gpus: BTreeSet<_> = here.clone().flat_map(|it| &it.allocation.gpus).collect();
        assert_eq!(here.count(), neighbours.members as usize);
        assert!(gpus.into_iter().eq(&neighbours.gpus));
        let output = cluster.path("").canonicalize().unwrap().join(format!("{rank}.log"));
        assert_eq!(member.process.output.as_deref(), output.to_str());
    }
}

#[test]
fn a_framework_s_neighbours_can_open_the_gpus_that_they_hold_and_none_that_went_unused() {
    let (cluster, _fleet, launches) = emulated(1);
    let mut framework = cluster.declared_framework("trainer");
    let with = |gpus: u32| json!({"cpus": 1, "mem_mib": 64, "gpus": gpus});
    let want = json!({"id": "w", "count": 3, "gang": true, "resources": with(2)});
    framework.call("demand", json!({"wants": [want]}));
    let (_, offer) = framework.next(|kind, it| kind == "offers" && it["want"] == "w");
    let accept = json!({
        "offers": [offer["id"]],
        "tasks": [
            {"id": "a", "command": ["true"], "resources": with(1), "env": {"A": "1", "B": "1"}},
            {"id": "chief", "command": ["true"], "resources": with(0)},
        ],
        "copies": [{"id": "b", "env": {"B": "2"}}],
    });
    assert_eq!(framework.call("accept", accept)["accepted"], json!(["a", "chief", "b"]));

    let members = next(&launches, 3);
    let held: BTreeSet<_> = members.iter().flat_map(|it| it.allocation.gpus.clone()).collect();
    assert_eq!(held.len(), 2);
    for member in &members {
        let neighbours = member.neighbours.as_ref().unwrap();
        assert!(neighbours.members == 3 && held.iter().eq(&neighbours.gpus), "{neighbours:?}");
    }
    let copy = members.iter().find(|it| it.allocation.task.as_str() == "b").unwrap();
    assert_eq!(json!(copy.process.env), json!({"A": "1", "B": "2"}));

    run(&cluster, "--array 1-2 --gpus 1", "true").success();
    assert!(next(&launches, 2).iter().all(|launch| launch.neighbours.is_none()));
}
