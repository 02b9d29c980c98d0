//! Tasks that follow each other in a slot keep nothing of one another.

use std::fs;
use std::path::Path;
use std::time::Duration;

use nix::sys::signal::Signal;
use tender_host::cgroup::DeviceControl;
use tender_host::machine::Account;
use tender_launcher::{Ending, Event, LaunchSpec, Outcome};

use crate::bursts::signal;
use crate::relays::relays;
use crate::roles;
use crate::support::{
    KILLED, NOBODY, Rig, SUCCESS, command, is_alive, roots_of, shell, sigkill, wait_until, with,
};

fn in_series(spec: LaunchSpec) -> LaunchSpec {
    with(spec, |it| it.allocation.series = Some("job".into()))
}

fn end_of(rig: &mut Rig) -> Ending {
    rig.endings(1).pop_first().unwrap().1
}

/// Runs `first` and then `second` in its slot, and returns how that ended and what it wrote.
///
/// A machine that stalls for a second lets the slot go, and the pair then shows nothing. So it is set up
/// anew until one relay has served both.
fn follow(rig: &mut Rig, first: LaunchSpec, second: LaunchSpec) -> (Ending, String) {
    for round in 0..20 {
        let named = |spec: &LaunchSpec| {
            let name = format!("{}-{round}", spec.allocation.id);
            (with(in_series(spec.clone()), |it| it.allocation.id = crate::support::id(&name)), name)
        };
        let (second, name) = named(&second);
        rig.launch(named(&first).0);
        assert_eq!(end_of(rig).outcome, SUCCESS);
        rig.launch(with(second, |it| it.allocation.timed = true));
        let mut phases = Vec::new();
        let ending = loop {
            match rig.event() {
                Event::Started { timings, .. } => phases = timings,
                Event::Ended { ending, .. } => break ending,
                other => panic!("unexpected {other:?}"),
            }
        };
        if !phases.iter().chain(&ending.timings).any(|it| it.name == "relay.start") {
            return (ending, rig.stdout(&name));
        }
    }
    panic!("no task ever followed another in its slot");
}

fn task_cgroups(rig: &Rig) -> usize {
    let entries = roots_of(&rig.connection).into_iter().flat_map(|it| fs::read_dir(it).unwrap());
    entries.filter(|entry| entry.as_ref().is_ok_and(|it| it.path().is_dir())).count()
}

#[test]
fn a_successor_is_confined_and_is_its_users_and_the_launchers_child() {
    let script = "echo $(id -u) $PPID $(ls /proc/$$/fd); grep -c /task-second /proc/self/cgroup
        (: </dev/loop-control || : </dev/kmsg) 2>&1 | grep -c 'not permitted'";
    for (role, control) in [
        ("launcher", DeviceControl::Auto),
        ("launcher", DeviceControl::V1Rules),
        ("launcher-on-old-kernel", DeviceControl::Auto),
    ] {
        let adjust = |config: &mut tender_launcher::Config| config.device_control = control;
        let Some(mut rig) = Rig::with(roles::command(role), adjust) else { return };
        let launcher = rig.connection.snapshot.launcher_pid;
        for user in [None, Account::by_name("nobody").unwrap()] {
            let (uid, mark) = (if user.is_some() { NOBODY } else { 0 }, u8::from(user.is_some()));
            let as_user = |spec| with(spec, |it| it.allocation.user = user.clone());
            let first = as_user(shell(&format!("first{mark}"), "true"));
            let (_, shown) =
                follow(&mut rig, first, as_user(shell(&format!("second{mark}"), script)));
            let lines: Vec<_> = shown.lines().collect();
            assert!(lines[0].starts_with(&format!("{uid} {launcher} 0 1 2")), "{shown}");
            assert!(lines[1].parse::<u32>().unwrap() >= 3, "{shown}");
            assert!(user.is_some() || lines[2] != "0", "{shown}");
        }
    }
}

#[test]
fn a_successor_finds_no_file_and_no_mount_of_its_predecessor() {
    let Some(mut rig) = Rig::start() else { return };
    let look = "ls -A /dev/shm $TMPDIR . | grep -c left; stat -c %a%u /dev/shm $TMPDIR
        grep -c left /proc/self/mounts || true";
    for (at, litter) in [
        "true",
        "touch left /dev/shm/left",
        "touch $TMPDIR/left",
        "chmod 755 /dev/shm $TMPDIR",
        "chown nobody /dev/shm $TMPDIR",
        "mount -t tmpfs left /mnt",
    ]
    .into_iter()
    .enumerate()
    {
        let (first, second) = (shell(&format!("a{at}"), litter), shell(&format!("b{at}"), look));
        assert_eq!(follow(&mut rig, first, second).1, "0\n17770\n7000\n0\n", "after {litter}");
    }
}

#[test]
fn a_task_that_leaves_a_process_leaves_no_slot() {
    let Some(mut rig) = Rig::start() else { return };
    rig.run(in_series(shell("parent", "setsid sleep 600 & echo $!")));
    assert!(!is_alive(rig.stdout("parent").trim().parse().unwrap()));
    assert_eq!(task_cgroups(&rig), 0);
}

#[test]
fn a_successor_has_its_own_usage_exit_code_and_report_of_memory() {
    let Some(mut rig) = Rig::start() else { return };
    let busy = "dd if=/dev/zero of=/dev/null bs=40M count=20 2>/dev/null";
    rig.launch(in_series(shell("first", "true")));
    end_of(&mut rig);
    rig.launch(in_series(shell("measure", busy)));
    let heavy = end_of(&mut rig).usage;
    let (light, _) = follow(&mut rig, shell("heavy", busy), shell("light", "echo no >&2; exit 7"));
    assert_eq!((light.outcome, &*light.stderr_tail), (Outcome::Exited { code: 7 }, "no\n"));
    assert!(light.usage.peak_memory_bytes.unwrap() < heavy.peak_memory_bytes.unwrap() / 8);
    assert!(light.usage.cpu_time.unwrap() < heavy.cpu_time.unwrap() / 2);

    let hog = shell("hog", "exec dd if=/dev/zero of=/dev/null bs=200M count=1");
    let (hog, _) = follow(&mut rig, shell("before", "true"), hog);
    assert_eq!((hog.outcome, hog.usage.oom_kills, hog.usage.machine_ran_out), (KILLED, 1, false));
}

#[test]
fn a_successor_that_cannot_start_says_why() {
    let Some(mut rig) = Rig::start() else { return };
    let (absent, _) = follow(&mut rig, shell("a", "true"), command("absent", &["no-such-program"]));
    assert!(matches!(absent.outcome, Outcome::ExecFailed { errno: libc::ENOENT, .. }));
    rig.launch(in_series(shell("b", "true")));
    end_of(&mut rig);
    let refused = rig.refused(in_series(command("empty", &[])));
    assert!(format!("{refused:?}").contains("it is empty"), "{refused:?}");
}

#[test]
fn a_successor_that_hangs_before_its_command_is_killed_and_holds_up_no_other() {
    let Some(mut rig) = Rig::start() else { return };
    let fifo = rig.folder.path().join("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    rig.launch(in_series(shell("first", "true")));
    end_of(&mut rig);
    let output = Some(fifo.display().to_string());
    rig.launch(in_series(with(shell("hangs", "true"), |it| it.process.output = output)));
    let members = rig.root_with("pids.max").unwrap().join("task-hangs/cgroup.procs");
    wait_until("it exists", || fs::read_to_string(&members).is_ok_and(|it| !it.is_empty()));
    assert_eq!(rig.run(shell("other", "true")).outcome, SUCCESS);
    rig.kill("hangs", Duration::from_secs(600));
    assert_eq!(rig.ending("hangs").outcome, KILLED);
}

#[test]
fn another_series_user_or_limit_gets_another_slot_and_idle_ones_go() {
    let Some(mut rig) = Rig::start() else { return };
    let changes: [fn(&mut LaunchSpec); 5] = [
        |_| {},
        |it| it.allocation.series = Some("other".into()),
        |it| it.allocation.user = Account::by_name("nobody").unwrap(),
        |it| it.allocation.confinement.limits.mem_mib += 1,
        |it| it.allocation.address = Some([192, 0, 2, 1].into()),
    ];
    for (at, change) in changes.into_iter().enumerate() {
        let spec = with(in_series(shell(&at.to_string(), "echo $TMPDIR")), change);
        rig.launch(with(spec, |it| it.allocation.timed = true));
        let Event::Started { timings, .. } = rig.event() else { panic!("it did not start") };
        assert!(timings.iter().any(|it| it.name == "relay.start"), "{at}");
        end_of(&mut rig);
    }
    let has_tmpdir = |at: usize| Path::new(rig.stdout(&at.to_string()).trim()).exists();
    wait_until("nothing is left", || {
        relays(&rig).is_empty() && task_cgroups(&rig) == 0 && !(0..5).any(has_tmpdir)
    });
}

#[test]
fn a_successor_outlives_its_launcher_and_the_next_removes_all_slots() {
    let Some(mut rig) = Rig::start() else { return };
    for name in ["first", "second"] {
        rig.launch(in_series(shell(name, "true")));
        end_of(&mut rig);
    }
    rig.begin(in_series(shell("third", "until [ -e go ]; do sleep 0.01; done; echo done")));
    rig.launch(with(shell("idle", "true"), |it| it.allocation.series = Some("other".into())));
    end_of(&mut rig);
    sigkill(rig.connection.snapshot.launcher_pid);
    rig.reconnect();
    fs::write(rig.files("third").sandbox.join("go"), "").unwrap();
    while !matches!(rig.event(), Event::Ended { id, .. } if id.as_str() == "third") {}
    assert_eq!(rig.stdout("third"), "done\n");
    wait_until("no cgroup is left", || task_cgroups(&rig) == 0);
}

#[test]
fn every_task_of_a_long_series_runs_once_with_its_own_output() {
    let Some(mut rig) = Rig::start() else { return };
    let spec =
        |at: u32| in_series(shell(&at.to_string(), &format!("echo {at}; exit {}", at % 97 / 96)));
    (0..4).for_each(|at| rig.launch(spec(at)));
    for next in 4..604 {
        let (name, ending) = rig.endings(1).pop_first().unwrap();
        let code = name.parse::<i32>().unwrap() % 97 / 96;
        assert_eq!(
            (ending.outcome, rig.stdout(&name)),
            (Outcome::Exited { code }, format!("{name}\n"))
        );
        if next < 600 {
            rig.launch(spec(next));
        }
    }
}

#[test]
fn output_counts_as_lost_if_the_relay_dies_while_it_is_asked_to_stand_by() {
    let Some(mut rig) = Rig::start() else { return };
    let pid =
        rig.begin(in_series(shell("task", "until [ -e go ]; do sleep 0.01; done; echo last")));
    wait_until("its relay has its name", || relays(&rig).len() == 1);
    let relay = relays(&rig)[0];
    signal(relay, Signal::SIGSTOP);
    fs::write(rig.files("task").sandbox.join("go"), "").unwrap();
    wait_until("it is reaped", || !Path::new(&format!("/proc/{pid}")).exists());
    sigkill(relay);
    assert!(format!("{:?}", rig.event()).contains("its relay ended"));
    assert!(rig.ending("task").lost_output);
}

#[test]
fn a_successors_tmpdir_has_no_default_acl_of_its_predecessor() {
    let Some(mut rig) = Rig::start() else { return };
    let python = |name, code: &str| {
        let code = format!(
            "import os; dir, acl = os.environ['TMPDIR'], 'system.posix_acl_default'; {code}"
        );
        with(command(name, &["python3", "-S", "-c", &code]), |it| {
            it.process.env.insert("PATH".into(), std::env::var("PATH").unwrap());
        })
    };
    // Version 2, and all rights for the owner, the group and everyone else.
    let set = "os.setxattr(dir, acl, bytes.fromhex('02000000' '01000700ffffffff' \
               '04000700ffffffff' '20000700ffffffff'))";
    let look = python("looks", "print(acl in os.listxattr(dir))");
    assert_eq!(follow(&mut rig, python("sets", set), look).1, "False\n");
}
