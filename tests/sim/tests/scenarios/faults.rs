//! Seeded faults. `tender-sim faults` runs more seeds.

use tender_sim::faults::{self, Tally};

/// Each of these once found a fault.
const TELLING_SEEDS: [u64; 6] = [570, 1442, 1530, 1910, 2681, 4425];

#[test]
fn every_guarantee_holds_through_faults_and_the_cluster_converges() {
    let mut tally = Tally::new();
    for seed in (0..200).chain(TELLING_SEEDS) {
        if let Err(violation) = faults::run(seed, false, &mut tally) {
            panic!(
                "seed {seed}: {violation:#}\nreplay it with `tender-sim faults --first {seed} --seeds 1 --trace`"
            );
        }
    }
    let faults = [
        "messages lost",
        "messages doubled",
        "messages delayed",
        "one-way partitions from one",
        "one-way partitions from all",
        "pauses",
        "messages taken in together",
        "crashes of a server",
        "crashes of an agent",
        "crashes of a framework",
        "reboots",
        "power cuts",
        "servers that acted past their lease",
        "long outages",
        "agents forgotten",
        "teardowns",
        "accepts with an unknown outcome",
        "gangs finished",
        "other jobs finished",
        "jobs refused",
        "jobs that can never run",
        "jobs ended by a time limit or a reboot",
        "tasks preempted",
        "tasks started ahead",
        "tasks handed back",
    ];
    for fault in faults {
        assert!(tally.get(fault).is_some_and(|&count| count >= 10), "too few {fault}: {tally:#?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let [first, second] = [(); 2].map(|()| {
        let mut tally = Tally::new();
        faults::run(1, false, &mut tally).unwrap();
        tally
    });
    assert_eq!(first, second);
}
