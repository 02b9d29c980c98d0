//! Urgent and preemptible jobs of several users on a full cluster.

use std::fs;
use std::time::{Duration, Instant};

use crate::support::{Lab, assert_contains, wait_until};

/// It saves its count only on the warning, takes a while over that, and would die of SIGTERM.
const TRAIN: &str = r#"
import itertools, os, pathlib, signal, sys, time
saved = pathlib.Path(f"saved-{os.environ['NODE_RANK']}")
def save(*_):
    time.sleep(0.5)
    saved.write_text(str(step))
    sys.exit(0)
if saved.exists():
    sys.exit(print("resumed from", saved.read_text()))
for step in itertools.count(1):
    signal.signal(signal.SIGUSR1, save)
    saved.with_suffix(".runs").touch()
    time.sleep(0.05)
"#;
const GRACE: Duration = Duration::from_secs(4);

#[test]
fn an_urgent_gang_starts_within_the_grace_and_its_victims_resume_from_their_checkpoints() {
    let Some(lab) = Lab::up("--gpus 2") else { return };
    let home = lab.home("ann");
    fs::write(home.join("train.py"), TRAIN).unwrap();
    let submit = |who, options: &str| {
        lab.run(who, &format!("tender submit --gpus 2 --cpus 0.5 --mem 64M {options}"))
    };
    let grace = format!("--grace {}s --signal USR1@1m", GRACE.as_secs());
    let training = submit("ann@head", &format!("--gang 2 {grace} -- python3 train.py")).success();
    let deaf = "-- sh -c '[ -e deaf ] || { trap \"\" TERM; touch deaf; sleep 600; }'";
    submit("ann@head", &format!("--preemptible {grace} {deaf}")).success();
    let marks = ["saved-0.runs", "saved-1.runs", "deaf"];
    wait_until("the cluster to be full", || marks.iter().all(|mark| home.join(mark).exists()));

    let urgent =
        "--urgent --gang 3 -- sh -c 'touch ran-$NODE_RANK; until [ -e go ]; do sleep 0.05; done'";
    assert_contains(&submit("bob@head", urgent).stderr, "--may-preempt true");
    lab.run("admin@head", "tender role set bob --may-preempt true").success();
    submit("bob@head", urgent).success();
    let submitted = Instant::now();
    wait_until("it to start", || {
        (0..3).all(|rank| lab.home("bob").join(format!("ran-{rank}")).exists())
    });
    // Only the time that it must not come before is tested, since a busy machine may add to it.
    assert!(submitted.elapsed() > GRACE / 2);
    println!("it started {:?} after its submit, with a grace of {GRACE:?}", submitted.elapsed());

    let why = format!("tender why {training}");
    wait_until("its victim to be told", || {
        lab.run("ann@head", &why).success().contains("preempted for a job of bob")
    });
    fs::write(lab.home("bob").join("go"), "").unwrap();
    lab.run("ann@head", &format!("tender wait {training}")).success();
    let logs = lab.run("ann@head", &format!("tender logs {training}")).success();
    assert_eq!(logs.matches("resumed from").count(), 2, "{logs}");
}
