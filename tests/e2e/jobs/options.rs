//! Time limits, output files, ports, usage and what a job inherits.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::sys::signal::Signal;

use super::*;
use crate::support::{Dev, assert_contains, tender};

#[test]
fn a_warned_job_saves_a_checkpoint_and_resumes_from_it_after_its_time_limit() {
    let cluster = Dev::new().start();
    let script = "[ -e checkpoint ] && exec cat checkpoint
        trap 'echo step 41 > checkpoint' USR1
        while true; do sleep 0.05; done";
    let output = run(&cluster, "--time 4s --signal USR1@2s --retries 1", script);
    assert_contains(&output.stderr, "is tried again");
    assert_contains(&output.stderr, "(time_limit, on dev-1)");
    assert_eq!(output.success(), "step 41\n");
}

#[test]
fn a_role_gives_its_default_time_and_refuses_more_than_its_maximum() {
    let cluster = Dev::new().start();
    let set =
        |options: &[&str]| cluster.run(&[&["role", "set", "lab"], options].concat()).success();
    assert_contains(
        &set(&["--default-time", "1s", "--max-time", "2h"]),
        "default time 1s, max time 2h",
    );
    assert_contains(&cluster.run(&["roles"]).success(), "2h");
    let refused = run(&cluster, "--role lab --time 3h", "true");
    assert_eq!(refused.code, 125);
    assert_contains(&refused.stderr, "2h");
    assert_contains(&run(&cluster, "--role lab", "sleep 600").stderr, "time_limit");
    assert_contains(&set(&["--max-time", "none"]), "default time 1s, max time none");
    run(&cluster, "--role lab --time 3h", "true").success();
}

#[test]
fn each_index_writes_its_own_file_with_the_umask_of_the_submitter() {
    let cluster = Dev::new().start();
    let line = r#"umask 027; "$0" run --array 1-2 --cpus 2 --output out-%j-%a.log -- \
        sh -c 'umask; echo $OMP_NUM_THREADS >&2'"#;
    let mut command = Command::new("sh");
    command.args(["-c", line, env!("CARGO_BIN_EXE_tender")]).env_remove("OMP_NUM_THREADS");
    Output::of(command.envs(&cluster.env).current_dir(cluster.path(""))).success();
    for path in ["out-1-1.log", "out-1-2.log"].map(|name| cluster.path(name)) {
        assert_eq!(fs::read_to_string(&path).unwrap(), "0027\n2\n");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }
    assert_contains(&run(&cluster, "--array 1-2 --output out.log", "true").stderr, "put %a");

    let homeless = run(&cluster, "--workdir /no/such/folder", "true");
    assert_eq!(homeless.code, 125);
    for part in ["/no/such/folder", "dev-1", "--workdir"] {
        assert_contains(&homeless.stderr, part);
    }
}

#[test]
fn run_and_why_tell_where_to_reach_a_port() {
    let cluster = Dev::new().start();
    let script = format!("echo $TENDER_PORTS; {UNTIL_GO}");
    let mut runner = cluster.spawn(&shell("run", "--ports 1", &script));
    let port = wait_for("the port", || runner.stdout().strip_suffix('\n').map(str::to_owned));
    let line = format!("reach job 1 at 127.0.0.1:{port}\n");
    assert_contains(&runner.stderr(), &line);
    await_why(&cluster, "1", &line);
    go(&cluster);
    runner.wait().success();
}

#[test]
fn what_jobs_used_is_shown_and_summed_also_after_a_restart() {
    let mut cluster = Dev::new().gpus(2).start();
    let work = "head -c 20000000 /dev/zero | tail | cksum";
    run(&cluster, "--gpus 2 --role lab", work).success();
    run(&cluster, "--array 1-2 --role lab", work).success();
    run(&cluster, "", "true").success();
    let figure = |row: &Value, name: &str| row["usage"][name].as_f64().unwrap();
    let (first, second) = (row(&cluster, "1"), row(&cluster, "2"));
    assert!(figure(&first, "peak_mem_mib") >= 19.0 && figure(&first, "cpu_secs") > 0.0, "{first}");
    assert_eq!(figure(&first, "gpu_secs"), 2.0 * figure(&first, "run_secs"));
    assert_contains(&cluster.run(&["why", "1"]).success(), "peak memory");

    cluster.restart(Signal::SIGKILL);
    let totals = cluster.list(&["usage"]);
    let lab = totals.iter().find(|row| row["role"] == "lab").unwrap();
    assert_eq!((totals.len(), &lab["jobs"]), (2, &2.into()));
    for name in ["cpu_secs", "gpu_secs", "run_secs"] {
        assert!((figure(lab, name) - figure(&first, name) - figure(&second, name)).abs() < 1e-6);
    }
    assert_contains(&cluster.run(&["usage"]).success(), "GPU HOURS");
}

#[test]
fn completions_need_no_cluster() {
    for shell in ["bash", "zsh", "fish"] {
        assert_contains(&Output::of(&mut tender(&["completions", shell])).success(), "gpu-model");
    }
}

#[test]
fn a_run_whose_output_cannot_be_written_cancels_its_job() {
    let cluster = Dev::new().start();
    let line = r#""$0" run -- sh -c 'echo lost; sleep 600' > /dev/full"#;
    let mut command = Command::new("sh");
    let output =
        Output::of(command.args(["-c", line, env!("CARGO_BIN_EXE_tender")]).envs(&cluster.env));
    assert_eq!(output.code, 125);
    assert_contains(&output.stderr, "job 1 is cancelled: cannot write the output: No space");
    await_state(&cluster, "1", "cancelled");
}

#[test]
fn a_job_submitted_from_a_job_gets_threads_for_its_own_cpus() {
    let cluster = Dev::new().option("--resources", "cpus=4,mem=64G,gpus=0").start();
    let inside_a_job_with = |threads: &str| {
        let script = "echo $OMP_NUM_THREADS $TENDER_CPUS";
        let mut command = cluster.command(&shell("run", "--cpus 3.5", script));
        Output::of(command.env("TENDER_CPUS", "1").env("OMP_NUM_THREADS", threads)).success()
    };
    assert_eq!(inside_a_job_with("1"), "3 3\n");
    assert_eq!(inside_a_job_with("2"), "2 3\n");
}

#[test]
fn a_run_with_an_output_file_quotes_the_last_words_of_a_failure() {
    let cluster = Dev::new().start();
    let script = "echo bad seed >&2; exit 3";
    assert_contains(&run(&cluster, "--output log", script).stderr, "| bad seed");
    assert_eq!(run(&cluster, "", script).stderr.matches("bad seed").count(), 1);
}
