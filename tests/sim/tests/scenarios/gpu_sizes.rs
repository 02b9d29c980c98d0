//! GPUs by their memory, and MIG slices.

use std::collections::BTreeMap;

use bus_schema::internal::{Gpu, Machine, Slice};
use bus_schema::v1::{Cause, JobId, JobSpec};
use bus_schema::{Milli, Resources};
use fastrand::Rng;

use crate::support::{Cluster, HOUR, Options, changed, host, job, tasks};

const GIB: u64 = 1024;
/// A whole GPU's model and GiB, or a slice's profile and GiB.
type Device = (&'static str, u64);
const LAYOUTS: [&[Device]; 6] = [
    &[("H100", 80)],
    &[("A100", 40)],
    &[("A10", 24)],
    &[("1g.10gb", 10); 7],
    &[("3g.40gb", 40), ("2g.20gb", 20), ("1g.10gb", 10)],
    &[("7g.80gb", 80)],
];

fn machine(name: &str, devices: &[Device]) -> Machine {
    let mut machine = host(name, &format!("cpus=1000,gpus={}", devices.len()));
    for (gpu, &(kind, gib)) in machine.gpus.iter_mut().zip(devices) {
        let units: Option<u64> = kind.split_once("g.").map(|(units, _)| units.parse().unwrap());
        gpu.slice =
            units.map(|units| Slice { profile: kind.into(), share: Milli(units * 1000 / 7) });
        (gpu.model, gpu.mem_mib) =
            (if units.is_some() { "H100" } else { kind }.into(), Some(gib * GIB));
    }
    machine.total.gpus = Milli(machine.gpus.iter().map(|gpu| gpu.capacity().0).sum());
    machine
}

fn by_memory(gib: u64) -> JobSpec {
    changed(job("cpus=1", HOUR), |job| job.gpu_mem_mib = Some(gib * GIB))
}

fn random_job(rng: &mut Rng) -> JobSpec {
    let mut spec = job("cpus=1", rng.u64(5..60));
    let mib = Some(rng.u64(1..45 * GIB));
    match rng.u8(..8) {
        0 => spec.mig = rng.choice(["1g.10gb", "3G.40GB", "7g.80gb"]).map(String::from),
        1 => spec.resources.gpus = Milli(rng.u64(1..=10) * 100),
        2 => (spec.resources.gpus, spec.gpu_mem_mib) = (Milli::ONE, mib),
        _ => spec.gpu_mem_mib = mib.map(|mib| mib.div_ceil(rng.u64(1..5))),
    }
    spec
}

/// The thousandths that a job would need of a device, worked out apart from the allocator.
fn need(spec: &JobSpec, gpu: &Gpu) -> Option<u64> {
    let (size, asked, gpus) = (gpu.mem_mib?, spec.gpu_mem_mib.unwrap_or(0), spec.resources.gpus.0);
    let is_kind = match (&gpu.slice, &spec.mig) {
        (Some(slice), Some(profile)) => slice.profile == profile.to_lowercase(),
        (Some(_), None) => gpus == 0,
        (None, profile) => profile.is_none(),
    };
    let share = match &gpu.slice {
        Some(slice) => slice.share.0,
        None if gpus > 0 => gpus,
        None => (1..=1000).find(|share| size * share / 1000 >= asked)?,
    };
    (is_kind && size >= asked).then_some(share)
}

fn job_of(allocation: &bus_schema::internal::Allocation) -> JobId {
    allocation.labels["job"].parse().unwrap()
}

#[test]
fn no_device_is_over_committed_by_memory_and_nothing_that_fits_waits() {
    let (mut waits, mut on_slices) = (0, 0);
    for seed in 0..24 {
        let (rng, mut cluster) =
            (&mut Rng::with_seed(seed), Cluster::new(1 + seed as u16 % 3, seed));
        for at in 0..rng.u8(2..6) {
            let layouts: Vec<_> =
                (0..rng.u8(1..4)).map(|_| LAYOUTS[rng.usize(..LAYOUTS.len())]).collect();
            cluster.add_agent(machine(&format!("m{at}"), &layouts.concat())).unwrap();
        }
        cluster.run_for(300);
        let gpus: BTreeMap<String, Gpu> =
            (cluster.nodes.values().flat_map(|node| node.machine.gpus.clone()))
                .map(|gpu| (gpu.uuid.clone(), gpu))
                .collect();
        let mut specs = BTreeMap::new();
        for _ in 0..60 {
            let spec = random_job(rng);
            let can_run = gpus.values().any(|gpu| need(&spec, gpu).is_some());
            let submitted = cluster.submit(["ann", "bob"][rng.usize(..2)], spec.clone());
            specs.extend(submitted.ok().filter(|_| can_run).map(|id| (id, spec)));
            cluster.run_for(rng.u64(..1500));

            let (mut promised, mut held) = (BTreeMap::new(), BTreeMap::new());
            for allocation in cluster.running().map(|task| &task.allocation) {
                let (spec, gpu) = (&specs[&job_of(allocation)], &gpus[&allocation.gpus[0]]);
                assert_eq!(
                    Some(allocation.resources.gpus.0),
                    need(spec, gpu),
                    "seed {seed}: {spec:?}"
                );
                let part = gpu.mem_mib.unwrap() * spec.resources.gpus.0 / 1000;
                *promised.entry(&gpu.uuid).or_insert(0) += part.max(spec.gpu_mem_mib.unwrap_or(1));
                *held.entry(&gpu.uuid).or_insert(0) += allocation.resources.gpus.0;
                on_slices += usize::from(gpu.slice.is_some());
            }
            for (uuid, mib) in promised {
                let gpu = &gpus[uuid];
                assert!(
                    Some(mib) <= gpu.mem_mib && held[uuid] <= gpu.capacity().0,
                    "seed {seed}: {uuid}"
                );
            }
        }
        // What still waits while it has room must be kept from it by a hold for another.
        let has_room = |cluster: &Cluster, spec: &JobSpec| {
            gpus.values().any(|gpu| {
                let on_it = cluster.running().filter(|task| task.allocation.gpus[0] == gpu.uuid);
                let held: u64 = on_it.map(|task| task.allocation.resources.gpus.0).sum();
                need(spec, gpu).is_some_and(|share| held + share <= gpu.capacity().0)
            })
        };
        for (&id, spec) in &specs {
            let fits_and_waits =
                |cluster: &Cluster| !cluster.has_started(id) && has_room(cluster, spec);
            waits += usize::from(!cluster.has_started(id));
            let is_steady = (0..20).all(|_| {
                fits_and_waits(&cluster) && {
                    cluster.run_for(100);
                    true
                }
            });
            if is_steady && fits_and_waits(&cluster) {
                let why = format!("{:?}", cluster.why(id).unwrap());
                assert!(why.contains("code: Hold"), "seed {seed}: {why}");
            }
        }
        cluster.skip(HOUR);
        assert!(specs.keys().all(|&id| cluster.has_started(id)), "seed {seed}");
    }
    assert!(waits > 100 && on_slices > 1000, "{waits} {on_slices}");
}

#[test]
fn memory_comes_from_the_device_that_has_least_to_spare() {
    let mut cluster = Cluster::new(1, 1);
    cluster
        .add_agent(machine("m", &[("H100", 80), ("A100", 40), ("3g.40gb", 39), ("1g.10gb", 10)]))
        .unwrap();
    for (gib, gpu, share) in
        [(8, "m/3", 142), (30, "m/2", 428), (10, "m/1", 250), (20, "m/1", 500), (20, "m/0", 250)]
    {
        let id = cluster.queue("ann", by_memory(gib));
        cluster.run_for(1000);
        let own =
            cluster.running().map(|task| &task.allocation).find(|it| job_of(it) == id).unwrap();
        assert_eq!((own.gpus[0].as_str(), own.resources.gpus.0), (gpu, share), "{gib} GiB");
    }
}

#[test]
fn a_limit_counts_the_real_share_and_a_frameworks_tasks_need_not_name_it() {
    let mut cluster = Cluster::new(2, 1);
    cluster.add_agent(machine("small", &[("A10", 24); 2])).unwrap();
    cluster.add_agent(machine("large", &[("H100", 96)])).unwrap();
    cluster.role("lab", "limit", "gpus=0.3");
    let lab =
        cluster.declare("lab", tasks(5, "cpus=1").with(|want| want.gpu_mem_mib = Some(12 * GIB)));
    cluster.run_for(5000);
    let held: Vec<&Resources> = cluster.running().map(|task| &task.allocation.resources).collect();
    assert_eq!(held.iter().map(|it| it.gpus.0).collect::<Vec<_>>(), [125, 125]);
    assert!(cluster.cause(&lab, Cause::Limit).contains("more than its role's quotas leave"));
    let first = cluster.running().next().unwrap().allocation.launch;
    cluster.end_task(first, 0).unwrap();
    cluster.run_for(100);
    cluster.expect_running(&lab, 2, 2000);
    cluster.role("lab", "limit", "gpus=3");
    cluster.expect_running(&lab, 5, 3000);
}

#[test]
fn a_size_that_no_gpu_has_is_told_the_sizes_that_there_are() {
    let mut cluster = Cluster::new(1, 1);
    cluster.add_agent(machine("m", &[("A10", 24), ("1g.10gb", 10)])).unwrap();
    let big =
        cluster.declare("big", tasks(1, "gpus=1").with(|want| want.gpu_mem_mib = Some(25 * GIB)));
    cluster.run_for(500);
    assert_eq!(
        cluster.cause(&big, Cause::NeverFits),
        "1 agent has no GPU of that size or kind: m has GPUs with 24576 MiB and MIG slices 1g.10gb with 10240 MiB"
    );
}

#[test]
fn slices_count_as_their_parts_of_a_gpu() {
    let mut cluster = Cluster::new(1, 1);
    cluster.add_agent(machine("m", &[("1g.10gb", 10); 7])).unwrap();
    cluster.run_for(300);
    assert_eq!(cluster.agent_rows()[0].total.gpus, Milli(994));
}

/// Machines with two GPUs of 80 GiB.
fn pairs(shards: u16, seed: u64, count: u32) -> Cluster {
    let mut cluster = Cluster::new(shards, seed);
    (0..count)
        .for_each(|at| cluster.add_agent(machine(&format!("m{at}"), &[("H100", 80); 2])).unwrap());
    cluster.run_for(300);
    cluster
}

#[test]
fn what_its_limit_can_never_allow_holds_no_machine() {
    for (seed, gang) in [(1, None), (2, Some(4)), (3, Some(4))] {
        let mut cluster = pairs(seed as u16, seed, 3);
        cluster.role("ann", "limit", if gang.is_some() { "gpus=1" } else { "gpus=0.3" });
        let barred = cluster.queue("ann", changed(by_memory(40), |job| job.gang = gang));
        for _ in 0..3 {
            cluster.skip(HOUR);
            (0..3).for_each(|_| _ = cluster.queue("bob", job("gpus=2", HOUR / 2)));
            cluster.run_for(3000);
            assert_eq!(cluster.running().count(), 3, "seed {seed}");
        }
        let why = cluster.why(barred).unwrap();
        assert!(format!("{why:?}").contains("code: Limit") && why.start.is_none(), "{why:?}");
    }
}

#[test]
fn a_gang_under_a_limit_takes_the_gpus_of_which_it_holds_little_enough() {
    for seed in 0..8 {
        let mut cluster = Cluster::new(3, seed);
        for at in 0..4 {
            let mut machine = machine(&format!("m{at}"), &[("A100", 40), ("H100", 80)]);
            machine.total.cpus = Milli::ONE;
            cluster.add_agent(machine).unwrap();
        }
        cluster.role("ann", "limit", "gpus=1");
        cluster.queue("ann", changed(by_memory(20), |job| job.gang = Some(4)));
        cluster.run_for(2000);
        let held = cluster.running().map(|task| task.allocation.resources.gpus.0);
        assert_eq!(Vec::from_iter(held), [250; 4], "seed {seed}");
    }
}

#[test]
fn a_guarantee_takes_back_no_more_than_the_real_shares_that_it_covers() {
    let mut cluster = pairs(1, 1, 3);
    let lent = |job| changed(job, |job| job.preemptible = true);
    (0..6).for_each(|_| _ = cluster.queue("bob", lent(job("gpus=1", HOUR))));
    cluster.run_for(2000);
    cluster.role("ann", "guarantee", "gpus=1");
    (0..6).for_each(|_| _ = cluster.queue("ann", lent(by_memory(80))));
    cluster.run_for(60_000);
    assert_eq!((cluster.jobs.ended.len(), cluster.running().count()), (1, 6));
}

#[test]
fn it_makes_room_under_its_limit_by_its_real_share() {
    let mut cluster = pairs(1, 1, 1);
    cluster.role("ann", "limit", "gpus=1");
    cluster.queue("ann", changed(job("gpus=0.6", HOUR), |job| job.preemptible = true));
    cluster.run_for(1000);
    let id = cluster.queue("ann", by_memory(40));
    cluster.run_for(60_000);
    assert!(cluster.has_started(id), "{:#?}", cluster.why(id));
}

#[test]
fn a_snug_device_on_any_shard_goes_before_a_large_one() {
    for seed in 0..12 {
        let mut cluster = pairs(4, seed, 6);
        cluster.add_agent(machine("sliced", &[("1g.10gb", 10); 3])).unwrap();
        cluster.run_for(300);
        cluster.queue("ann", by_memory(9));
        cluster.queue("bob", changed(by_memory(9), |job| job.gang = Some(2)));
        cluster.run_for(1000);
        assert_eq!(cluster.nodes[&"sliced".parse().unwrap()].running.len(), 3, "seed {seed}");
        cluster.queue("ann", by_memory(9));
        cluster.run_for(100);
        assert_eq!(cluster.running().count(), 4, "seed {seed}");
    }
}

#[test]
fn a_gang_with_too_few_devices_that_its_limit_allows_says_so_and_holds_none() {
    for shards in 1..4 {
        let mut cluster = Cluster::new(shards, 1);
        for at in 0..4 {
            cluster
                .add_agent(machine(&format!("m{at}"), &[("H100", 80), ("3g.40gb", 40)]))
                .unwrap();
        }
        cluster.role("ann", "limit", "gpus=2.15");
        let gang = cluster.queue("ann", changed(by_memory(39), |job| job.gang = Some(5)));
        cluster.run_for(5000);
        let slice = changed(job("cpus=1", HOUR), |job| job.mig = Some("3g.40gb".into()));
        (0..4).for_each(|_| _ = cluster.queue("bob", slice.clone()));
        cluster.run_for(2000);
        assert_eq!(cluster.running().count(), 4);
        let why = format!("{:?}", cluster.why(gang).unwrap());
        assert!(why.contains("leave 0.43 of a GPU to each of its 5 members"), "{why}");
        cluster.role("ann", "limit", "gpus=3");
        cluster.run_for(2000);
        assert!(cluster.has_started(gang));
    }
}
