//! Random launches, repeats, kills and restarts, watched by a checker that shares no code with the core.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;

#[derive(Default)]
struct Checker {
    running: BTreeMap<LaunchId, Allocation>,
    ever_started: BTreeSet<LaunchId>,
    /// Someone has been told that these do not run.
    declared_over: BTreeSet<LaunchId>,
    finals: BTreeMap<LaunchId, Status>,
}

impl Checker {
    fn watch(&mut self, seen: &Seen) {
        for effect in &seen.0 {
            if let Effect::Start(launch) = effect {
                let id = launch.allocation.launch;
                assert!(self.ever_started.insert(id), "{id} started twice");
                assert!(!self.declared_over.contains(&id), "{id} started after it was given up");
                self.running.insert(id, launch.allocation.clone());
            }
        }
        let mut over = seen.released();
        for message in seen.for_proxies() {
            if let ToProxy::NeverStarted { launches, .. } = message {
                over.extend(launches);
            }
        }
        for status in seen.statuses() {
            let id = status.allocation.launch;
            assert!(self.finals.get(&id).is_none_or(|it| *it == status), "{id} changed its end");
            if status.result.state.is_final() {
                self.finals.insert(id, status);
                over.push(id);
            }
        }
        assert!(over.iter().all(|id| !self.running.contains_key(id)), "{over:?} has not ended");
        self.declared_over.extend(over);

        let sum = |of: &dyn Fn(&Allocation) -> u64| self.running.values().map(of).sum::<u64>();
        assert!(sum(&|it| it.resources.cpus.0) <= 4000);
        for uuid in ["a", "b"] {
            assert!(sum(&|it| if it.gpus == [uuid] { it.resources.gpus.0 } else { 0 }) <= 1000);
        }
        for port in [1, 2] {
            assert!(sum(&|it| u64::from(it.ports.contains(&port))) <= 1);
        }
    }
}

fn run(seed: u64) -> usize {
    let (mut rng, mut rig, mut checker) = (Rng::with_seed(seed), Rig::new(), Checker::default());
    let mut launches: Vec<Launch> = Vec::new();
    for _ in 0..400 {
        let next = launches.len() as u64;
        let recent = rng.u64(next.saturating_sub(8)..=next.saturating_sub(1));
        let running = rng.choice(checker.running.keys()).map(|launch| launch.offer.seq);
        let seen = match (rng.u8(..24), launches.get(recent as usize), running) {
            (0..5, ..) => {
                let allocation = match rng.u8(..3) {
                    0 => allocation(next),
                    1 => on_port(next, rng.u16(1..=2)),
                    _ => on_gpu(next, ["a", "b"][rng.usize(..2)], 250 * rng.u64(1..=4)),
                };
                launches.push(rig.permitted(allocation));
                continue;
            }
            (5..12, Some(launch), _) => rig.send(launch),
            (12, Some(_), _) => rig.query(recent),
            (13, Some(_), _) => rig.kill(recent, order(Reason::KillRequested, Some(rng.u64(..3)))),
            (14, ..) if checker.finals.contains_key(&id(recent)) => rig.ack(recent),
            (15, _, Some(seq)) => rig.progress(seq, Progress::Started),
            (16..19, _, Some(seq)) => {
                checker.running.remove(&id(seq));
                rig.end(seq, Outcome::Exited(rng.i32(0..2)))
            }
            (19, ..) if rng.u8(..4) == 0 => rig.restart(),
            (20..22, ..) => rig.welcome(),
            _ => rig.pass(rng.u64(..15)),
        };
        checker.watch(&seen);
    }
    for launch in std::mem::take(&mut checker.running).into_keys() {
        checker.watch(&rig.end(launch.offer.seq, Outcome::Exited(0)));
    }
    checker.watch(&rig.welcome());
    checker.watch(&rig.pass(5));
    assert!(checker.ever_started.iter().all(|id| checker.finals.contains_key(id)));
    checker.finals.keys().for_each(|launch| drop(rig.ack(launch.offer.seq)));
    assert_eq!((rig.agent.allocations().len(), rig.agent.unacknowledged()), (0, 0));
    checker.ever_started.len()
}

#[test]
fn nothing_is_over_committed_started_twice_or_left_unreported() {
    let run =
        |seed| std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("seed {seed}"));
    let started: usize = (0..300).map(run).sum();
    assert!(started > 3000, "only {started} launches started, so little was tested");
}
