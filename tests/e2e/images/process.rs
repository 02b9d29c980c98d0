//! A task in a container is a task like any other.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::*;

#[test]
fn the_images_entrypoint_environment_and_folder_apply() {
    if !can_run_images() {
        return;
    }
    let cluster = Dev::new().start();
    let settings = json!({
        "Entrypoint": ["sh", "-c", "echo $PWD $PATH $A $B ${LD_LIBRARY_PATH-none} $TENDER_AGENT $@", "-"],
        "Cmd": ["default"],
        "Env": ["PATH=/opt/bin:/bin", "A=image", "B=image", "TENDER_AGENT=image"],
        "WorkingDir": "/app",
    });
    let image = Image::busybox().archive(&cluster.path("a.tar"), settings);
    let run = |args: &[&str]| {
        let mut command = cluster.command(&["run", "--image", &image, "--env", "B=job"]);
        Output::of(command.args(args).env("A", "shell").env("LD_LIBRARY_PATH", "/shell")).success()
    };
    let (here, env) = (
        cluster.path("").components().as_path().display().to_string(),
        "/opt/bin:/bin image job none dev-1",
    );
    assert_eq!(run(&[]), format!("/app {env} default\n"));
    assert_eq!(run(&["--", "given"]), format!("{here} {env} given\n"));
    assert_eq!(run(&["--entrypoint", "echo", "--", "mine"]), "mine\n");
    let fill = "dd if=/dev/zero of=/dev/shm/a bs=1M count=80; wc -c </dev/shm/a";
    assert_eq!(run(&["--entrypoint", "", "--", "sh", "-c", fill]), "83886080\n");
    fs::write(cluster.path("job.toml"), format!("image = '{image}'\nvolumes = ['.:/in:ro']"))
        .unwrap();
    assert_contains(&cluster.run(&["run", "job.toml"]).success(), "default");
}

#[test]
fn it_ends_and_is_signalled_as_on_the_host() {
    if !can_run_images() {
        return;
    }
    let cluster = Dev::new().start();
    let image = Image::busybox().archive(&cluster.path("a.tar"), json!({}));
    let run = |options: &[&str], script| run_in(&cluster, &image, options, script);
    assert_eq!(run(&[], "exit 7").code, 7);
    assert_contains(&run(&[], "kill -SEGV $$").stderr, "signal 11");
    assert_contains(
        &run(&[], "dd if=/dev/zero of=/dev/null bs=400M count=1").stderr,
        "out_of_memory",
    );
    let absent = cluster.run(&["run", "--image", &image, "--", "python3"]);
    assert_eq!(absent.code, 127, "{absent:?}");
    run(&["--output", "out.%j"], "echo one; echo two >&2").success();
    assert_eq!(shell(&cluster.path(""), "cat out.*"), "one\ntwo\n");
    fs::write(cluster.path("in"), "typed").unwrap();
    let mut cat = cluster.command(&["run", "--image", &image, "--", "cat"]);
    let stdin = fs::File::open(cluster.path("in")).unwrap();
    assert_eq!(Process::with_stdin(&mut cat, stdin).wait().success(), "typed");

    let warned = "trap 'exit 0' USR1; while :; do sleep 0.1; done";
    let warned = run(&["--time", "10m", "--signal", "USR1@9m58s"], warned);
    // On a slow machine the signal comes before the trap is set.
    assert!([0, 128 + 10].contains(&warned.code), "{warned:?}");

    let script = "trap 'echo bye; exit' TERM; echo ready; while :; do sleep 0.1; done";
    let mut polite =
        cluster.spawn(&["run", "--grace", "10m", "--image", &image, "--", "sh", "-c", script]);
    wait_until("the task to be ready", || polite.stdout().contains("ready"));
    polite.press_ctrl_c();
    assert_eq!(polite.wait().stdout, "ready\nbye\n");

    let mut terminal = Terminal::run(
        &cluster,
        &format!("exec $TENDER run --pty --env 'PS1=ready> ' --image {image} -- sh"),
    );
    terminal.expect("ready> ");
    terminal.await_raw();
    terminal.press("tty; sh -c 'stty size; exec sleep 600'\r");
    terminal.expect("/dev/console");
    terminal.expect("30 100");
    terminal.press("\x03");
    terminal.expect("ready> ");
    terminal.press("exit 7\r");
    assert_eq!(terminal.exit_code(), Some(7));
}

#[test]
fn it_outlives_its_agent_keeps_its_image_and_leaves_no_mount() {
    if !can_run_images() {
        return;
    }
    // Room for one image only.
    let mut cluster = Dev::new().option("--image-cache", "5M").start();
    let archive = |name: &str| {
        Image::busybox()
            .layer(&format!("touch {name}"), "gzip")
            .archive(&cluster.path(name), json!({}))
    };
    let (first, second) = (archive("first"), archive("second"));
    let script = "echo inside >/note; touch began; until [ -e /stop ]; do sleep 0.1; done; ls /first && exit 5";
    cluster.run(&["submit", "--image", &first, "--", "sh", "-c", script]).success();
    wait_until("the task to begin", || cluster.path("began").exists());
    let mounts = fs::read_to_string("/proc/self/mountinfo").unwrap();
    assert!(!mounts.contains(cluster.dir().to_str().unwrap()), "{mounts}");

    cluster.restart(Signal::SIGKILL);
    assert_fails(
        &run_in(&cluster, &second, &[], "true"),
        "image_too_large",
        "beside the images in use",
    );
    assert_eq!(cluster.run(&["exec", "1", "--", "cat", "/note"]).success(), "inside\n");
    cluster.run(&["exec", "1", "--", "touch", "/stop"]);
    assert_eq!(cluster.run(&["wait", "1"]).code, 5);
    run_in(&cluster, &second, &[], "test ! -e /note").success();
    assert_eq!(shell(&cluster.dir(), "ls agents/dev-1/images/ready | wc -l"), "1\n");
}

#[test]
fn tasks_that_follow_each_other_in_one_container_find_nothing_of_one_another() {
    if !can_run_images() {
        return;
    }
    let cluster = Dev::new().option("--resources", "cpus=1,mem=1G,gpus=0").start();
    let image = Image::busybox().archive(&cluster.path("a.tar"), json!({}));
    let script = r#"echo $(ls -A /dev /dev/shm /tmp /etc $TMPDIR | grep -c left) \
            $(grep -c left /etc/passwd) $(ls /tmp | grep -v e2e | grep -c tender-) $(stat -c %a /tmp) $(ls /bin/cat)
        case $TENDER_TASK_INDEX in
            3) touch /dev/shm/left $TMPDIR/left;; 5) touch /tmp/left;; 7) echo left >>/etc/passwd;;
            9) touch /dev/left;; 11) chmod 700 /tmp;; 13) rm /bin/cat;;
        esac"#;
    let job =
        ["submit", "--mem", "256M", "--array", "1-15", "--image", &image, "--", "sh", "-c", script];
    let job = cluster.run(&job).success();
    cluster.run(&["wait", job.trim()]).success();
    let seen =
        |index: u32| cluster.run(&["logs", job.trim(), "--index", &index.to_string()]).success();
    let first = seen(1);
    assert!(first.starts_with("0 0 1 ") && first.ends_with(" /bin/cat\n"), "{first}");
    (2..=15).for_each(|index| assert_eq!(seen(index), first, "index {index}"));
    // A task that has handed its container on has given up the folder of its layer.
    let kept = shell(&cluster.path(""), "find . -path '*/tasks/*' -name container -prune | wc -l");
    assert!((6..15).contains(&kept.trim().parse::<u32>().unwrap()), "{kept}");
}
