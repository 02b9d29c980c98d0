//! A task's umask, output, warning signal and usage.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tender_host::launcher;

use crate::support::*;

fn shell(id: &str, script: &str) -> Value {
    json!({"id": id, "command": ["sh", "-c", script]})
}

#[test]
fn output_is_appended_to_a_file_as_the_user_and_never_capped() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().option("--agents", 0).start();
    let _agent = cluster.agent("a", &["--run-as", "nobody", "--log-cap", "1M"]);
    let (open, mut framework) = (cluster.path("open"), cluster.declared_framework("f"));
    fs::create_dir(&open).unwrap();
    fs::set_permissions(&open, Permissions::from_mode(0o777)).unwrap();
    let mut run = |id: &str, script: &str, output| {
        let mut task = shell(id, script);
        (task["output"], task["umask"]) = (json!(output), json!(0o027));
        framework.run(task)
    };
    run("first", "head -c 2000000 /dev/zero", open.join("log"));
    let failed = run("second", "echo out; echo err >&2; exit 1", open.join("log"));
    assert!(failed["stderr_tail"].as_str().unwrap().ends_with("\0out\nerr\n"), "{failed}");
    let file = fs::metadata(open.join("log")).unwrap();
    assert_eq!((file.len(), file.uid(), file.mode() & 0o777), (2_000_008, 65534, 0o640));
    let captured = cluster.path("agents/a/tasks").join(failed["launch"].as_str().unwrap());
    assert_contains(&fs::read_to_string(captured.join("stderr")).unwrap(), "open/log");

    let secret = cluster.path("secret");
    fs::write(&secret, "root's own").unwrap();
    fs::set_permissions(&secret, Permissions::from_mode(0o600)).unwrap();
    let refused = run("refused", "true", secret.clone());
    assert_eq!(
        (&refused["reason"], &refused["stderr_tail"]),
        (&json!("output_unusable"), &json!(""))
    );
    assert_contains(refused["message"].as_str().unwrap(), "secret): Permission denied");
    let swap = format!("ln -sf {} {}/swapped; exit 1", secret.display(), open.display());
    let swapped = run("swapped", &swap, open.join("swapped"));
    assert_contains(swapped["stderr_tail"].as_str().unwrap(), "Permission denied");
}

#[test]
fn captured_output_is_whole_up_to_the_cap_and_the_cut_is_marked() {
    let cluster = Dev::new().option("--log-cap", "1M").start();
    let script = "echo one; echo two > /dev/stdout; echo e1 >&2; echo e2 > /dev/stderr";
    let reopened = cluster.run(&["run", "--", "sh", "-c", script]);
    assert_eq!((&reopened.stdout[..], &reopened.stderr[..]), ("one\ntwo\n", "e1\ne2\n"));
    let exact = cluster.run(&["run", "--", "head", "-c", "1048576", "/dev/zero"]);
    assert_eq!(exact.success().len(), 1 << 20);

    let numbers: String = (1..=500_000).map(|number| format!("{number}\n")).collect();
    let long = cluster.run(&["run", "--", "seq", "500000"]).success();
    let (kept, mark) = long.split_at(1 << 20);
    assert!(numbers.starts_with(kept));
    assert!(mark.starts_with("\n[tender: stdout is cut here") && mark.len() < 200, "{mark}");

    let noisy = shell("noisy", "seq 500000 >&2 && echo last words >&2; exit 4");
    let ended = cluster.declared_framework("f").run(noisy);
    assert!(ended["stderr_tail"].as_str().unwrap().ends_with("500000\nlast words\n"), "{ended}");
    assert!(ended["stderr_bytes"].as_u64().unwrap() < (1 << 20) + 200);
}

#[test]
fn the_warning_reaches_a_script_and_its_program_once_with_the_agent_and_launcher_gone() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("a", &[]);
    let mut framework = cluster.declared_framework("f");
    let program = "trap 'echo program' USR1; echo ready; while :; do sleep 0.1; done";
    let mut task = shell(
        "t",
        &format!("trap 'echo script' USR1; sh -c \"{program}\" & while :; do wait; done"),
    );
    (task["time_limit_secs"], task["warning"]) =
        (json!(6), json!({"signal": 10, "before_secs": 3}));
    framework.launch(task, &[]);
    let running = framework.update("t", "running");
    let stdout =
        cluster.path("agents/a/tasks").join(running["launch"].as_str().unwrap()).join("stdout");
    let lines = || {
        let mut lines: Vec<_> =
            fs::read_to_string(&stdout).unwrap().lines().map(String::from).collect();
        lines.sort();
        lines
    };
    agent.stop(Signal::SIGKILL);
    let launcher =
        launcher::connect(&cluster.path("agents/a")).unwrap().unwrap().snapshot.launcher_pid;
    kill(Pid::from_raw(launcher as i32), Signal::SIGKILL).unwrap();
    wait_until("the warning to be heard", || lines().len() == 3);

    let _agent = cluster.agent("a", &[]);
    assert_eq!(framework.final_update("t")["reason"], "time_limit");
    assert_eq!(lines(), ["program", "ready", "script"]);
}

#[test]
fn a_final_update_tells_what_the_task_used() {
    let cluster = Dev::new().start();
    let mut framework = cluster.declared_framework("f");
    let ended =
        framework.run(shell("t", "dd if=/dev/zero of=/dev/null bs=30M count=20; sleep 0.5"));
    let figure =
        |name: &str| ended[name].as_f64().unwrap_or_else(|| panic!("no {name} in {ended}"));
    assert!((30.0..=64.0).contains(&figure("peak_mem_mib")), "{ended}");
    assert!(0.0 < figure("cpu_secs") && figure("cpu_secs") + 0.4 < figure("run_secs"), "{ended}");
    let missing = framework.run(json!({"id": "missing", "command": ["no-such-program"]}));
    assert_eq!(missing["run_secs"], Value::Null);
}
