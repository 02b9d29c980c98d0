//! Random clusters and demand, from seeds. `TENDER_SIM_SEEDS=FIRST..END` runs others than the usual.

use bus_schema::v1::{Cause, Standing};
use bus_schema::{FrameworkId, Milli, Resources, Seconds};
use fastrand::Rng;
use tender_sim::{Manner, Work};

use crate::support::{Cluster, Options, host, tasks};

const ROLES: [&str; 6] = ["a", "a/x", "a/y", "b", "b/z", "c"];

/// Each of these once found a fault.
const TELLING_SEEDS: [u64; 5] = [355, 676, 1532, 2735, 3877];

fn seeds() -> Vec<u64> {
    let Ok(chosen) = std::env::var("TENDER_SIM_SEEDS") else {
        return (0..150).chain(TELLING_SEEDS).collect();
    };
    let (first, end) = chosen.split_once("..").unwrap();
    (first.parse().unwrap()..end.parse().unwrap()).collect()
}

fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

fn random_work(rng: &mut Rng, id: usize) -> Work {
    let gpus = pick(rng, &["0", "0", "0", "0.3", "0.5", "1", "1", "2", "4"]);
    let spec = format!(
        "cpus={},mem={}G,gpus={gpus},ports={}",
        pick(rng, &[0.5, 1.0, 2.0, 8.0]),
        rng.u32(1..20),
        rng.u32(..3)
    );
    let gang = rng.u8(..5) == 0;
    let mut work = tasks(rng.u32(1..if gang { 5 } else { 12 }), &spec).with(|want| {
        (want.id, want.gang, want.preemptible) =
            (id.to_string().parse().unwrap(), gang, Some(rng.u8(..4) == 0));
        want.constraints.extend((rng.u8(..5) == 0).then(|| "rack==1".parse().unwrap()));
    });
    if rng.bool() {
        let total = work.want.count.unwrap() * 2;
        work = work.lasting(50..=1500).in_all(total);
        work.want.time_limit_secs = rng.bool().then_some(Seconds::new(2));
    }
    work
}

/// A cluster whose demand has come, changed and then stood still for a while.
fn settled(seed: u64) -> (Cluster, Vec<(&'static str, FrameworkId)>) {
    let rng = &mut Rng::with_seed(seed);
    let mut cluster = Cluster::new(rng.u16(1..=4), seed);
    for at in 0..rng.u32(1..9) {
        let spec = format!(
            "cpus={},mem={}G,gpus={}",
            pick(rng, &[4, 16, 32]),
            pick(rng, &[32, 128]),
            pick(rng, &[0, 0, 2, 8])
        );
        let mut machine = host(&format!("node-{at}"), &spec);
        machine.attributes.insert("rack".into(), rng.u8(..2).to_string());
        cluster.add_agent(machine).unwrap();
    }
    if rng.bool() {
        cluster.role(
            pick(rng, &ROLES[..3]),
            "limit",
            pick(rng, &["cpus=10", "gpus=3", "gpus=0,mem=40G"]),
        );
    }
    if rng.bool() {
        cluster.role(pick(rng, &["b", "c"]), "guarantee", pick(rng, &["cpus=8", "gpus=2"]));
    }
    cluster.role(pick(rng, &ROLES), "weight", "2.5");
    cluster.run_for(300);
    let mut frameworks = Vec::new();
    for role in ROLES {
        let work = (0..rng.usize(..4)).map(|id| random_work(rng, id)).collect();
        frameworks.push((role, cluster.join(role, Manner::Declared, work)));
        cluster.run_for(rng.u64(..400));
    }
    for id in 4..8 {
        let work = random_work(rng, id);
        cluster
            .change_work(&frameworks[rng.usize(..ROLES.len())].1, |client| client.work.push(work));
        cluster.run_for(rng.u64(..400));
    }
    // Quiet at last: nothing that will end is left, and nothing has started for a while.
    let quiet = |world: &tender_sim::World| {
        let work = frameworks.iter().flat_map(|(_, id)| &world.client(id).work);
        let last_launch = work.filter_map(|work| work.launches.last()).map(|&(at, _)| at).max();
        last_launch.is_none_or(|at| world.now.since(at) > Seconds::new(5))
    };
    cluster.run_for(2000);
    assert!(cluster.run_until(200_000, quiet), "seed {seed} never settles");
    let before = cluster.messages;
    cluster.run_for(2000);
    assert!(cluster.messages - before < 400, "seed {seed} never stops talking");
    (cluster, frameworks)
}

/// A want that fits what is free waits only for a cause that is named, and that the checker's own
/// sums bear out.
fn check_wait(
    cluster: &Cluster,
    role: &str,
    work: &Work,
    standing: &Standing,
    others_wait: bool,
) -> bool {
    let (shape, members) =
        (&work.want.resources, if work.want.gang { work.want.count.unwrap() } else { 1 });
    let mut roomy = cluster.checker.agents_with_room(shape);
    roomy.retain(|agent| {
        work.want.constraints.is_empty() || cluster.nodes[*agent].machine.attributes["rack"] == "1"
    });
    let (all, firm) = (shape.times(members.into()), work.want.preemptible == Some(false));
    let borne_out = |code: &Cause| match code {
        Cause::Limit => cluster.checker.passes_limit(role, &all, &all),
        Cause::Guarantee => firm && cluster.checker.invades_guarantee(role, &all, &all),
        Cause::Headroom => {
            firm && shape.gpus == Milli::ZERO
                && roomy.iter().any(|agent| !cluster.nodes[*agent].machine.gpus.is_empty())
        }
        Cause::Hold => others_wait,
        _ => false,
    };
    let says = |code: Cause| standing.causes.iter().any(|finding| finding.code == code);
    let quota = standing
        .causes
        .iter()
        .any(|finding| borne_out(&finding.code) && (finding.code != Cause::Headroom));
    let somewhere_free = says(Cause::Fits) && !says(Cause::Gang) && !standing.never_fits;
    roomy.len() < members as usize && !somewhere_free
        || quota
        || (!somewhere_free && standing.causes.iter().any(|finding| borne_out(&finding.code)))
}

#[test]
fn resources_are_conserved_and_nothing_that_fits_waits_without_a_named_cause() {
    let mut waits = 0;
    for seed in seeds() {
        let (mut cluster, frameworks) = settled(seed);
        assert_eq!(cluster.checker.violations.first(), None, "seed {seed}");
        for row in cluster.agent_rows() {
            let mut used = Resources::default();
            cluster.nodes[&row.name]
                .running
                .values()
                .for_each(|task| used += &task.allocation.resources);
            assert_eq!(
                (row.used, row.offered),
                (used, Resources::default()),
                "seed {seed}, agent {}",
                row.name
            );
        }
        let mut waiting = Vec::new();
        for (role, id) in &frameworks {
            let standings = cluster.explain(id).unwrap().wants;
            for work in &cluster.client(id).work {
                let lacks =
                    if work.want.gang { work.live == 0 } else { Some(work.live) < work.want.count };
                if lacks && work.total.is_none_or(|total| work.ended + work.live < total) {
                    let standing = standings
                        .iter()
                        .find(|standing| standing.want.as_ref() == Some(&work.want.id));
                    waiting.push((*role, work.clone(), standing.unwrap().clone()));
                }
            }
        }
        for (role, work, standing) in &waiting {
            assert!(
                check_wait(&cluster, role, work, standing, waiting.len() > 1),
                "seed {seed}, {role}: {:?}\n{standing:#?}",
                work.want
            );
        }
        waits += waiting.len();
        // Holds must not keep an empty cluster from everything that could run on it.
        let could_run = |(role, work, standing): &(&str, Work, Standing)| {
            let all = work.want.resources.times(if work.want.gang {
                work.want.count.unwrap().into()
            } else {
                1
            });
            !standing.never_fits
                && !cluster.checker.passes_limit(role, &all, &all)
                && !cluster.checker.invades_guarantee(role, &all, &all)
        };
        assert!(
            cluster.running().next().is_some() || !waiting.iter().any(could_run),
            "seed {seed} is deadlocked"
        );

        for (_, id) in &frameworks {
            cluster.change_work(id, |client| {
                client.work.iter_mut().for_each(|work| work.total = Some(0))
            });
        }
        cluster.run_for(50);
        let launches: Vec<_> = cluster.running().map(|task| task.allocation.launch).collect();
        launches.into_iter().for_each(|launch| cluster.end_task(launch, 0).unwrap());
        cluster.run_for(500);
        assert!(
            cluster.agent_rows().iter().all(|row| row.used.is_empty() && row.offered.is_empty()),
            "seed {seed}"
        );
    }
    assert!(waits > 0, "no seed made anything wait");
}
