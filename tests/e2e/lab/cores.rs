//! Which CPUs tasks run on, on hybrid cgroups.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::{Lab, cannot_run, wait_for, wait_until};

#[test]
fn whole_cpus_are_a_tasks_own_and_fractions_share_the_rest() {
    let Some(lab) = Lab::up("--agents n1,n2 --bare") else { return };
    let all = std::thread::available_parallelism().unwrap().get();
    if all < 2 {
        return cannot_run("it needs two CPUs");
    }
    let overstated = format!("cpus={}", all + 1);
    let _running = [
        lab.start("head", "nats", &[]),
        lab.start("head", "server", &[]),
        lab.start("n1", "agent", &[]),
        lab.start("n2", "agent", &["--resources", &overstated]),
    ];
    wait_until("both agents", || lab.list("agents").len() == 2);
    let run = |line: &str| lab.run("admin@head", line).success();
    // Each asks for every CPU first, as MPI and OpenMP may.
    let start = |name: &str, host: &str, cpus: &str| {
        let task = format!("taskset -pc 0-1023 $$; echo $$ >{name}; exec sleep 600");
        let job = run(&format!(
            "tender submit --constraint hostname=={host} --cpus {cpus} --mem 16M -- sh -c '{task}'"
        ));
        let read = || fs::read_to_string(lab.home("admin").join(name)).ok()?.trim().parse().ok();
        (job.trim().to_owned(), Pid::from_raw(wait_for("a task to start", read)))
    };
    let cpus_of = |pid| {
        let allowed = nix::sched::sched_getaffinity(pid).unwrap();
        (0..1024).filter(|&cpu| allowed.is_set(cpu).unwrap()).collect::<Vec<_>>()
    };
    let end = |job: &str| run(&format!("tender cancel {job}; tender wait {job}; true"));

    let (fraction, sharer) = start("fraction", "n1", "0.5");
    assert_eq!(cpus_of(sharer).len(), all);
    let (whole, owner) = start("whole", "n1", "1");
    let (own, shared) = (cpus_of(owner), cpus_of(sharer));
    assert!(
        own.len() == 1 && shared.len() == all - 1 && !shared.contains(&own[0]),
        "{own:?} {shared:?}"
    );
    end(&fraction);
    let (second, rest) = start("rest", "n1", &(all - 1).to_string());
    assert_eq!(cpus_of(rest), shared);
    end(&whole);
    // A launcher that takes a dead one's place gives out only what the survivors leave.
    let dir = lab.disk("n1").join("var/lib/tender/agents/n1");
    let launcher_pid = || Some(tender_launcher::connect(&dir).ok()??.snapshot.launcher_pid as i32);
    let first = launcher_pid().unwrap();
    end(&second);
    let (_, survivor) = start("survivor", "n1", &(all - 1).to_string());
    kill(Pid::from_raw(first), Signal::SIGKILL).unwrap();
    wait_until("another launcher", || launcher_pid().is_some_and(|pid| pid != first));
    let (last, beside) = start("beside", "n1", "1");
    assert!(!cpus_of(survivor).contains(&cpus_of(beside)[0]));
    end(&last);
    assert_eq!(
        run("tender run --constraint hostname==n1 --mem 16M -- env -u OMP_NUM_THREADS nproc"),
        "1\n"
    );
    assert_eq!(cpus_of(start("unpinned", "n2", "1").1).len(), all);
}
