//! A task's umask, limits, output, scratch space, warning signal and usage.

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::thread;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tender_launcher as launcher;

use crate::images::{Image, can_run_images};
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
    assert_eq!(failed["stderr_tail"], "out\nerr\n");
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
    assert_eq!(swapped["stderr_tail"], "");
}

#[test]
fn captured_output_is_whole_up_to_the_cap_and_its_true_end_is_told() {
    let cluster = Dev::new().option("--log-cap", "1M").start();
    let script = "echo one; echo two > /dev/stdout; echo e1 >&2; echo e2 > /dev/stderr";
    let reopened = cluster.run(&["run", "--", "sh", "-c", script]);
    assert_eq!((&reopened.stdout[..], &reopened.stderr[..]), ("one\ntwo\n", "e1\ne2\n"));
    let exact = cluster.run(&["run", "--", "head", "-c", "1048576", "/dev/zero"]);
    assert_eq!(exact.success().len(), 1 << 20);

    let noisy = shell("noisy", "seq 500000 >&2 && echo last words >&2; exit 4");
    let ended = cluster.declared_framework("f").run(noisy);
    assert!(ended["stderr_tail"].as_str().unwrap().ends_with("500000\nlast words\n"), "{ended}");
    assert_eq!(ended["stderr_bytes"], 3_388_906);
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
fn a_raised_soft_limit_is_kept() {
    let cluster = Dev::new().start();
    let mut task = shell("t", "ulimit -Sn >&2; exit 1");
    task["soft_limits"] = json!({"open_files": 3000});
    assert_eq!(cluster.declared_framework("f").run(task)["stderr_tail"], "3000\n");
}

/// Rank 1 waits for what rank 0 leaves in /dev/shm. Each prints its TMPDIR and what was there before.
fn a_gang_shares_only_its_dev_shm(cluster: &Cluster, options: &[&str]) {
    let script = "touch /dev/shm/$NODE_RANK $TMPDIR/$NODE_RANK
        until [ -e /dev/shm/0 -a -e /dev/shm/1 ]; do sleep 0.05; done
        echo $TMPDIR $(ls /dev/shm $TMPDIR | grep -c '^[01]$')";
    let run = |more: &[&str], script| {
        let args = [&["run", "--mem", "256M"], options, more, &["--", "sh", "-c", script]];
        cluster.run(&args.concat()).success()
    };
    let stdout = run(&["--gang", "2"], script);
    assert_eq!(stdout.lines().count(), 2, "{stdout}");
    for line in stdout.lines() {
        let [.., tmpdir, "3"] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{stdout}") };
        assert!(tmpdir.starts_with("/tmp/") && !Path::new(tmpdir).exists(), "{stdout}");
    }
    assert_eq!(run(&[], "ls -A /dev/shm"), "");
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    assert!(!mounts.contains(cluster.dir().to_str().unwrap()), "{mounts}");
}

#[test]
fn a_gangs_members_on_one_machine_share_a_dev_shm_and_each_has_a_tmpdir() {
    if can_isolate() {
        a_gang_shares_only_its_dev_shm(&Dev::new().start(), &[]);
    }
}

#[test]
fn in_an_image_too_a_gang_shares_a_dev_shm_and_each_member_has_a_tmpdir() {
    if !can_run_images() {
        return;
    }
    let cluster = Dev::new().start();
    let image = Image::busybox().archive(&cluster.path("a.tar"), json!({}));
    a_gang_shares_only_its_dev_shm(&cluster, &["--image", &image]);
    fs::create_dir(cluster.path("mine")).unwrap();
    let over_tmp = format!("{}:/tmp", cluster.path("mine").display());
    let made = cluster.run(&["run", "--image", &image, "--volume", &over_tmp, "--", "mktemp"]);
    assert_contains(&made.success(), "/tender-tmp/");
}

#[test]
fn a_launcher_of_an_earlier_release_gets_no_task_and_is_replaced_once_its_own_have_ended() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("a", &[]);
    let mut framework = cluster.declared_framework("f");
    let go = cluster.path("go");
    framework
        .launch(shell("old", &format!("until [ -e {go:?} ]; do sleep 0.05; done; exit 7")), &[]);
    framework.update("old", "running");
    agent.stop(Signal::SIGTERM);
    let dir = cluster.path("agents/a");
    let launcher = || launcher::connect(&dir).unwrap().unwrap().snapshot.launcher_pid;
    let old = launcher();
    greet_as_the_first_release(&dir);

    let _agent = cluster.agent("a", &[]);
    let mut waiting = cluster.spawn(&["run", "--mem", "64M", "--", "echo", "new"]);
    wait_until("it to say why it waits", || {
        cluster.list(&["agents"])[0].to_string().contains("launcher is of an earlier release")
    });
    assert!(waiting.is_running());
    fs::write(go, "").unwrap();
    assert_eq!(framework.final_update("old")["exit_code"], 7);
    assert_eq!(waiting.wait().success(), "new\n");
    assert!(launcher() != old && !is_alive(old));
}

/// Puts itself between the launcher and its next client, and hides the greeting's `revision`.
fn greet_as_the_first_release(dir: &Path) {
    let (socket, moved) = (dir.join("launcher.sock"), dir.join("moved.sock"));
    fs::rename(&socket, &moved).unwrap();
    let listener = UnixListener::bind(socket).unwrap();
    thread::spawn(move || {
        let (client, launcher) =
            (listener.accept().unwrap().0, UnixStream::connect(moved).unwrap());
        let mut length = [0; 4];
        (&launcher).read_exact(&mut length).unwrap();
        let mut greeting = vec![0; u32::from_be_bytes(length) as usize];
        (&launcher).read_exact(&mut greeting).unwrap();
        let greeting = String::from_utf8(greeting).unwrap().replace("revision", "whatever");
        (&client).write_all(&[&length, greeting.as_bytes()].concat()).unwrap();
        drop(listener);
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &client, &mut &launcher));
            io::copy(&mut &launcher, &mut &client).and_then(|_| client.shutdown(Shutdown::Both))
        })
    });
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
