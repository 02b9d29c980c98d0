//! What holds for every step.

use std::fs;

use nix::sys::signal::Signal;

use super::await_line;
use crate::support::{Lab, assert_contains, is_alive, wait_until};

#[test]
fn a_step_starts_confined_to_its_share_of_the_gpus() {
    let Some(lab) = Lab::up("--agents n1,n2 --gpus 3") else { return };
    // The first thing that each does is to try every GPU. The two steps on a node run at the same time.
    let probe = r#"for n in 0 1 2; do (: </dev/nvidia$n) 2>&1 | grep -q "not permitted" || echo $SLURMD_NODENAME $n; done
        grep -q :memory:.*/task- /proc/self/cgroup && grep -q NoNewPrivs:.1 /proc/self/status && [ $(id -un) = ann ] || echo loose
        touch up-$SLURM_STEP_ID; until [ -e up-0 -a -e up-1 ]; do sleep 0.05; done"#;
    fs::write(lab.home("ann").join("probe"), probe).unwrap();
    let job = "for n in 1 2; do srun -n2 --exact --gpus-per-node=1 sh probe & done; wait
        srun -n1 --gres=none sh probe";
    let line = format!("sbatch -QW -N2 -n4 --gres=gpu:2 -o out --wrap '{job}' && sort out");
    let seen = lab.run("ann@head", &line).success();
    let mut opened: Vec<_> = seen.lines().collect();
    opened.dedup();
    assert_eq!(
        Vec::from_iter(opened.iter().map(|it| &it[..2])),
        ["n1", "n1", "n2", "n2"],
        "{seen}"
    );
    assert_eq!(seen.lines().count(), 4, "{seen}");
}

#[test]
fn a_step_ends_with_its_job_and_with_its_srun_and_is_refused_to_others() {
    let Some(lab) = Lab::up("--agents n1,n2") else { return };
    let step = r#"setsid sleep 600 & echo $! >$1-$SLURMD_NODENAME; trap "" TERM HUP; sleep 600"#;
    fs::write(lab.home("ann").join("step"), step).unwrap();
    let pids = |name| {
        ["n1", "n2"]
            .map(|node| await_line(&lab, "ann", &format!("{name}-{node}")).trim().parse().unwrap())
    };
    let job = "srun sh step first & until [ -e kill ]; do sleep 0.05; done; kill -9 $!
        srun sh step second & until [ -e end ]; do sleep 0.05; done";
    lab.run("ann@head", &format!("sbatch -N2 --wrap '{job}'")).success();
    let first: [u32; 2] = pids("first");

    assert_contains(&lab.run("bob@head", "srun --jobid 1 --overlap true").stderr, "belongs to ann");
    // Past the command's own check, and from inside a job too.
    let launch = lab.list("tasks")[0].clone();
    let (agent, launch) = (launch["agent"].as_str().unwrap(), &launch["launch"]);
    let body = format!(
        r#"{{"launch": {launch}, "exec": "x", "command": ["true"], "overlap": true, "tasks": [{{}}]}}"#
    );
    let operation = format!("attach.{agent}.step");
    assert_contains(
        &super::identity::ask_in_job(&lab, "bob", None, &operation, &body),
        "not_permitted",
    );

    fs::write(lab.home("ann").join("kill"), "").unwrap();
    let second = pids("second");
    assert!(!first.into_iter().any(is_alive), "the second step has the first one's share");
    fs::write(lab.home("ann").join("end"), "").unwrap();
    lab.run("ann@head", "tender wait 1").success();
    wait_until("the step's processes to end", || !second.into_iter().any(is_alive));
}

#[test]
fn a_job_and_its_steps_survive_a_restart_of_the_server_and_of_each_agent() {
    let Some(lab) = Lab::up("--bare --agents n1,n2") else { return };
    let mut nats = lab.start("head", "nats", &[]);
    nats.await_saying("Server is ready");
    let start = |(host, what, word)| {
        let mut process = lab.start(host, what, &[]);
        process.await_saying(word);
        process
    };
    let parts = [
        ("head", "server", "the server is ready"),
        ("n1", "agent", "has registered"),
        ("n2", "agent", "has registered"),
    ];
    let mut running = parts.map(start);
    let step =
        "echo >up-$SLURM_PROCID; n=0; until [ -e end ]; do echo $((n += 1)); sleep 0.01; done
        echo $n >count-$SLURM_PROCID; exit $((SLURM_PROCID * 7))";
    fs::write(lab.home("admin").join("step"), step).unwrap();
    let job = "srun -l sh step >lines; echo first $?; srun hostname | sort";
    let line = format!("sbatch -W -N2 -o out -e err --wrap '{job}'");
    let mut sbatch = lab.spawn("admin@head", &line);
    drop(["up-0", "up-1"].map(|file| await_line(&lab, "admin", file)));

    for (process, part) in running.iter_mut().zip(parts) {
        process.stop(Signal::SIGKILL);
        *process = start(part);
    }
    fs::write(lab.home("admin").join("end"), "").unwrap();
    sbatch.wait().success();
    assert_eq!(await_line(&lab, "admin", "out"), "first 7\nn1.lab.test\nn2.lab.test\n");
    let lines = await_line(&lab, "admin", "lines");
    for rank in 0..2 {
        let count: u32 =
            await_line(&lab, "admin", &format!("count-{rank}")).trim().parse().unwrap();
        let own = lines.lines().filter_map(|line| line.strip_prefix(&format!("{rank}: ")));
        assert!(own.eq((1..=count).map(|n| n.to_string())), "task {rank}'s output is not whole");
    }
}

#[test]
fn a_nodes_own_name_stands_for_its_address_only_in_a_job_on_several() {
    let Some(lab) = Lab::up("--agents n1,n2") else { return };
    let seen = lab
        .run("ann@head", "srun -N2 hostname -i | sort; srun hostname -i; srun -N2 ls -A /dev/shm");
    assert_eq!(seen.success(), "10.77.0.2\n10.77.0.3\n127.0.1.1\n");
}

#[test]
fn three_hundred_steps_take_turns_and_one_that_is_killed_while_it_waits_holds_nothing() {
    let Some(lab) = Lab::up("--agents n1") else { return };
    let job = "srun sh -c \"touch up; sleep 600\" & until [ -e up ]; do sleep 0.05; done
        srun true 2>waiting & until [ -s waiting ]; do sleep 0.05; done; kill -9 $(jobs -p)
        for n in $(seq 300); do srun -Q -n1 --exact echo $n & done >numbers; wait";
    fs::write(lab.home("ann").join("job"), format!("#!/bin/bash\n{job}")).unwrap();
    let line = "sbatch -QW -n2 -o '~/logs/out' job && ls logs && sort -u numbers | wc -l";
    assert_eq!(lab.run("ann@head", line).success(), "out\n300\n");
}
