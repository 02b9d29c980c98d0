//! Keeping a gang together: `within`, `near`, and what it prefers by itself.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::AgentName;
use bus_schema::v1::{Cause, JobId, JobSpec};
use fastrand::Rng;

use crate::support::{Cluster, HOUR, Options, changed, host, job, tasks};

/// Machines of 8 GPUs, named by rack and place.
pub fn racks(shards: u16, seed: u64, racks: u32, each: u32) -> Cluster {
    let mut cluster = Cluster::new(shards, seed);
    for at in 0..racks * each {
        let mut machine = host(&format!("r{}-{}", at / each, at % each), "cpus=64,gpus=8");
        machine.attributes.insert("rack".into(), format!("r{}", at / each));
        cluster.add_agent(machine).unwrap();
    }
    cluster.run_for(300);
    cluster
}

fn rack_of(agent: &AgentName) -> &str {
    agent.as_str().split('-').next().unwrap()
}

pub fn gang(size: u32, spec: &str, secs: u64) -> JobSpec {
    changed(job(spec, secs), |job| job.gang = Some(size))
}

pub fn within(job: JobSpec) -> JobSpec {
    changed(job, |job| job.within = Some("rack".into()))
}

fn racks_of(cluster: &Cluster, job: JobId) -> BTreeSet<&str> {
    cluster.jobs.launches[&job][0].1.iter().map(rack_of).collect()
}

/// How many racks would have held the gang, by what ran at the moment before its launch.
fn fewest_racks(cluster: &Cluster, size: u32, gpus: usize) -> usize {
    let mut slots: BTreeMap<&str, u32> = BTreeMap::new();
    for (name, node) in &cluster.nodes {
        let used: usize = node.running.values().map(|task| task.allocation.gpus.len()).sum();
        *slots.entry(rack_of(name)).or_default() += ((8 - used) / gpus) as u32;
    }
    let mut slots: Vec<_> = slots.into_values().collect();
    slots.sort_unstable_by(|a, b| b.cmp(a));
    (1..=slots.len()).find(|&count| slots[..count].iter().sum::<u32>() >= size).unwrap()
}

#[test]
fn under_churn_within_never_straddles_and_near_takes_the_fewest_racks_that_are_free() {
    let (mut starts, mut best, mut spanning, mut waited) = (0, 0, 0, 0);
    for seed in 0..4 {
        let (rng, mut cluster) = (&mut Rng::with_seed(seed), racks(4, seed, 8, 8));
        cluster.declare("small", tasks(120, "gpus=1").lasting(2000..=20_000));
        cluster.declare("large", tasks(28, "gpus=8").lasting(2000..=20_000));
        for round in 0..60 {
            let (gpus, is_near) = ([4, 8][rng.usize(..2)], round % 3 > 0);
            let size = rng.u32(2..=if is_near { 14 } else { 8 });
            let mut spec = gang(size, &format!("gpus={gpus}"), rng.u64(1..5));
            *(if is_near { &mut spec.near } else { &mut spec.within }) = Some("rack".into());
            let (id, began) = (cluster.queue("ann", spec), cluster.now);
            let has_started =
                cluster.run_until(120_000, |world| world.jobs.launches.contains_key(&id));
            assert!(has_started, "seed {seed}: {:#?}", cluster.why(id));
            let used = racks_of(&cluster, id).len();
            assert!(is_near || used == 1, "seed {seed}");
            if is_near {
                starts += 1;
                best += usize::from(used <= fewest_racks(&cluster, size, gpus));
            }
            spanning += usize::from(used > 1);
            waited += usize::from(cluster.now.since(began).as_millis() > 1000);
            cluster.run_for(rng.u64(..2000));
        }
    }
    println!(
        "{best} of {starts} starts took the fewest racks; {spanning} took several, {waited} gangs waited"
    );
    assert!(best * 100 >= starts * 95 && spanning > starts / 4 && waited > 10);
}

#[test]
fn it_waits_for_the_rack_that_drains_first_and_preempts_only_there() {
    for seed in 0..6 {
        let mut cluster = racks(3, seed, 3, 2);
        let on = |rack: &str, secs| {
            changed(job("gpus=8", secs), |job| {
                job.constraints = vec![format!("rack=={rack}").parse().unwrap()]
            })
        };
        cluster.queue("bob", on("r0", HOUR));
        cluster.queue("bob", on("r2", HOUR));
        let lent = [(); 2]
            .map(|()| cluster.queue("bob", changed(on("r1", HOUR), |it| it.preemptible = true)));
        cluster.run_for(2000);
        let id = cluster.queue("ann", within(gang(2, "gpus=8", 60)));
        cluster.run_for(5000);
        assert_eq!(racks_of(&cluster, id), ["r1"].into(), "seed {seed}");
        assert_eq!(BTreeSet::from_iter(cluster.jobs.ended.iter().map(|it| it.0)), lent.into());
    }
}

#[test]
fn a_gang_that_no_rack_could_hold_is_told_so_and_holds_nothing() {
    let mut cluster = racks(3, 1, 2, 2).agents("loose", 3, "cpus=64,gpus=8");
    let work =
        tasks(3, "gpus=8").with(|want| (want.gang, want.within) = (true, Some("rack".into())));
    let big = cluster.declare("big", work);
    cluster.run_for(3000);
    let said = cluster.cause(&big, Cause::NeverFits);
    assert_eq!(said, "even empty, the cluster has room for 2 of its 3 members in one rack");
    assert!(cluster.cause(&big, Cause::Constraint).starts_with("3 agents have no attribute rack"));
    let others = cluster.declare("others", tasks(7, "gpus=8"));
    cluster.expect_running(&others, 7, 1000);
}

#[test]
fn with_nothing_asked_a_gang_takes_one_model_and_the_fewest_machines() {
    for seed in 0..8 {
        let mut cluster = Cluster::new(4, seed);
        for at in 0..12 {
            let model = ["A100", "H100", "L4"][at % 3];
            let mut machine =
                host(&format!("{model}-{at}"), &format!("cpus=64,gpus={}", [2, 8][at / 6]));
            machine.gpus.iter_mut().for_each(|gpu| gpu.model = model.into());
            cluster.add_agent(machine).unwrap();
        }
        cluster.run_for(300);
        for (size, machines) in [(17, 3), (8, 1), (12, 2)] {
            let id = cluster.queue("ann", gang(size, "gpus=1", HOUR));
            cluster.run_for(1000);
            assert_eq!(racks_of(&cluster, id).len(), 1, "seed {seed}");
            assert_eq!(
                BTreeSet::from_iter(&cluster.jobs.launches[&id][0].1).len(),
                machines,
                "seed {seed}"
            );
        }
        // It is only a preference.
        let mixed = cluster.queue("ann", gang(20, "gpus=1", HOUR));
        cluster.run_for(1000);
        assert!(racks_of(&cluster, mixed).len() > 1, "seed {seed}");
    }
}
