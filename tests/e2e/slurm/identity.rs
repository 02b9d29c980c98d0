//! Inside a job every command acts as the job's owner, with no credentials.

use std::fs;

use super::await_line;
use crate::support::{Dev, Lab, assert_contains};

/// Writes one call to the socket of the job that it is in, in the name of a task, and prints the answer.
const CALL: &str = r#"
import json, os, socket, sys
task, operation, body = sys.argv[1:]
agent = socket.socket(socket.AF_UNIX)
agent.connect(os.environ["TENDER_JOB_SOCKET"])
call = {"id": 1, "task": task or os.environ["TENDER_TASK_ID"], "operation": operation, "body": json.loads(body)}
agent.sendall(json.dumps(call).encode() + b"\n")
print(agent.makefile().readline())
"#;

pub fn ask_in_job(
    lab: &Lab,
    user: &str,
    task: Option<&str>,
    operation: &str,
    body: &str,
) -> String {
    let run = ["tender", "run", "--cpus", "0.1", "--", "python3", "-c", CALL];
    let words = [&run[..], &[task.unwrap_or_default(), operation, body]].concat();
    crate::support::Output::of(&mut lab.program(&format!("{user}@head"), &words)).success()
}

#[test]
fn a_job_speaks_as_its_owner_and_for_nobody_else() {
    let Some(lab) = Lab::up("--agents n1") else { return };
    let job = "rm -r .tender; tender run --cpus 0.1 -- id -un >nested; echo $TENDER_TASK_ID $TENDER_JOB_SOCKET >told; sleep 600";
    lab.run("ann@head", &format!("sbatch --wrap '{job}'")).success();
    let told = await_line(&lab, "ann", "told");
    let (task, socket) = told.trim().split_once(' ').unwrap();
    assert_eq!(await_line(&lab, "ann", "nested"), "ann\n");

    assert_contains(&ask_in_job(&lab, "bob", None, "whoami", "{}"), r#""name":"bob""#);
    assert_contains(
        &ask_in_job(&lab, "bob", Some(task), "whoami", "{}"),
        "no part of a running task",
    );
    // Nor does her own login on that machine pass for her job.
    let outside =
        format!("TENDER_JOB_SOCKET={socket} TENDER_JOB_USER=ann TENDER_TASK_ID={task} scancel 1");
    for who in ["ann@n1", "bob@n1"] {
        assert_contains(&lab.run(who, &outside).stderr, "no part of a running task");
    }

    // An administrator's job is an ordinary user's.
    for command in [
        "scancel 1",
        "tender drain n1",
        "tender logs 1",
        "tender exec 1 -- true",
        "tender role set x --weight 2",
    ] {
        let run = lab.run("admin@head", &format!("tender run --cpus 0.1 -- {command}"));
        assert!(run.code != 0 && run.stderr.contains("not permitted"), "{command}: {run:?}");
    }
    assert_eq!(lab.run("bob@head", "squeue -hj 1 -o %T").success(), "RUNNING\n");
}

#[test]
fn under_tender_dev_a_job_starts_steps_and_jobs_with_no_rights_of_an_administrator() {
    let cluster = Dev::new().start();
    let links = cluster.path("links");
    cluster.run(&["slurm", "link", links.to_str().unwrap()]).success();
    fs::write(links.join("sinfo.real"), "").unwrap();
    fs::rename(links.join("sinfo.real"), links.join("sinfo")).unwrap();
    assert_contains(
        &cluster.run(&["slurm", "link", links.to_str().unwrap()]).stderr,
        "another program",
    );

    let script = format!(
        "unset TENDER_ENV_FILE; PATH={}:$PATH; srun --mem 64M echo step; scontrol update nodename=dev-1 state=drain",
        links.display()
    );
    let run = cluster.run(&["run", "--cpus", "0.5", "--mem", "256M", "--", "sh", "-c", &script]);
    assert_eq!((run.code, run.stdout.as_str()), (1, "step\n"), "{run:?}");
    assert_contains(&run.stderr, "not permitted");
}
