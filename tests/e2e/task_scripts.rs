//! The operator's prolog and epilog.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;

use crate::support::{Cluster, Dev, Process, assert_contains, wait_until};

/// Each script notes its run in `log`, waits while `NAME.hold` exists, and fails while `NAME.fail` does.
fn agent(cluster: &Cluster) -> Process {
    let [prolog, epilog] = ["prolog", "epilog"].map(|name| {
        let path = cluster.path(name);
        let text = format!(
            "#!/bin/sh\ncd {}\necho {name} $TENDER_JOB_ID >>log\n\
             while [ -e {name}.hold ]; do sleep 0.05; done\n\
             [ ! -e {name}.fail ] || {{ echo no scratch; exit 3; }}\n",
            cluster.path("").display()
        );
        if !path.exists() {
            fs::write(&path, text).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        }
        path.to_str().unwrap().to_owned()
    });
    cluster.agent("a", &["--resources", "cpus=1,mem=4G", "--prolog", &prolog, "--epilog", &epilog])
}

fn submit(cluster: &Cluster, options: &[&str]) -> String {
    let line = format!("echo job $TENDER_JOB_ID >>{}", cluster.path("log").display());
    let args = [&["submit", "--mem", "64M"], options, &["--", "sh", "-c", &line]].concat();
    cluster.run(&args).success().trim().to_owned()
}

fn log(cluster: &Cluster) -> String {
    fs::read_to_string(cluster.path("log")).unwrap_or_default().trim().replace('\n', ", ")
}

fn set(cluster: &Cluster, file: &str, is_there: bool) {
    let path = cluster.path(file);
    if is_there { fs::write(path, "") } else { fs::remove_file(path) }.unwrap();
}

#[test]
fn a_failure_drains_the_agent_until_it_is_undrained_and_costs_the_job_nothing() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut running = agent(&cluster);
    let await_drain = |script: &str| {
        wait_until("a drain", || {
            let row = cluster.list(&["agents"]).remove(0);
            let words = format!("its {script} exited with code 3: no scratch");
            row["state"] == "draining" && row.to_string().contains(&words)
        });
    };
    set(&cluster, "prolog.fail", true);
    let job = submit(&cluster, &[]);
    await_drain("prolog");
    wait_until("the job to wait again", || {
        cluster.list(&["jobs"])[0]["state"] == "queued" && cluster.list(&["tasks"]).is_empty()
    });
    set(&cluster, "prolog.fail", false);
    running.stop(Signal::SIGTERM);
    let _again = agent(&cluster);
    await_drain("prolog");

    set(&cluster, "epilog.fail", true);
    cluster.run(&["undrain", "a"]).success();
    cluster.run(&["wait", &job]).success();
    await_drain("epilog");
    assert_eq!(log(&cluster), "prolog 1, epilog 1, prolog 1, job 1, epilog 1");
}

#[test]
fn a_task_keeps_its_resources_and_its_result_until_its_epilog_has_run() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut running = agent(&cluster);
    let await_log = |end: &str| wait_until(end, || log(&cluster).ends_with(end));
    set(&cluster, "prolog.hold", true);
    let cancelled = submit(&cluster, &[]);
    await_log("prolog 1");
    cluster.run(&["cancel", &cancelled]).success();
    wait_until("the kill to arrive", || {
        let journal = fs::read_to_string(cluster.path("agents/a/journal"));
        journal.unwrap().contains("\"kill\"")
    });
    set(&cluster, "prolog.hold", false);
    cluster.run(&["wait", &cancelled]);
    await_log("prolog 1, epilog 1");

    set(&cluster, "epilog.hold", true);
    let jobs = [submit(&cluster, &[]), submit(&cluster, &[])];
    await_log("job 2, epilog 2");
    running.stop(Signal::SIGTERM);
    let _again = agent(&cluster);
    await_log("epilog 2, epilog 2");
    set(&cluster, "epilog.hold", false);
    jobs.iter().for_each(|job| drop(cluster.run(&["wait", job]).success()));
    await_log("prolog 2, job 2, epilog 2, epilog 2, prolog 3, job 3, epilog 3");
}

#[test]
fn a_task_without_an_account_runs_no_script_and_drains_nothing() {
    let cluster =
        Dev::new().option("--prolog", "/bin/false").option("--epilog", "/bin/false").start();
    let failed = cluster.add_user("stranger", &[]).run(&["run", "--", "true"]);
    assert_contains(&failed.stderr, "there is no Unix account stranger");
    assert_eq!(cluster.list(&["agents"])[0]["state"], "active");
}
