//! Who gets the warning signal, and what a task gets when it is stopped or its launcher is.

use std::fs;
use std::time::Duration;

use bus_schema::Seconds;
use bus_schema::v1::Warning;
use nix::sys::signal::Signal;
use tender_launcher::{Intervention, LaunchSpec, Outcome};

use crate::bursts::signal;
use crate::relays::relays;
use crate::support::{PATIENCE, Rig, SUCCESS, command, shell, wait_until};

const WARNED: Option<Intervention> = Some(Intervention::Warned { signal: libc::SIGUSR1 });
const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.01; done";

fn warned_after(seconds: u64, mut spec: LaunchSpec) -> LaunchSpec {
    spec.allocation.time_limit = Some(Duration::from_millis((seconds + 3600) * 1000 + 1));
    spec.process.warning = Some(Warning::new("USR1".parse().unwrap(), Seconds::new(3600)));
    spec
}

fn go(rig: &Rig, name: &str) {
    fs::write(rig.files(name).sandbox.join("go"), "").unwrap();
}

/// As torchrun: it has no handler, and one of its threads blocks every signal.
const TORCHRUN: &str = r#"
import signal, subprocess, sys, threading, time
def helper():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    time.sleep(600)
threading.Thread(target=helper, daemon=True).start()
start = lambda way: subprocess.Popen([sys.executable, "-c", sys.argv[1], way], start_new_session=True)
sys.exit(any([worker.wait() for worker in list(map(start, sys.argv[2:]))]))
"#;

const WORKER: &str = r#"
import ctypes, os, signal, subprocess, sys, time
way, usr1, got = sys.argv[1], {signal.SIGUSR1}, []
loader = subprocess.Popen(["sleep", "600"])
if way in ("handler", "stopped"):
    signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
else:
    signal.pthread_sigmask(signal.SIG_BLOCK, usr1)
open(way, "w").write(str(os.getpid()))
if way == "stopped":
    os.kill(os.getpid(), signal.SIGSTOP)
if way == "sigwait":
    got.append(signal.sigwait(usr1))
if way == "signalfd":
    got.append(os.read(ctypes.CDLL(None).signalfd(-1, (ctypes.c_ulong * 16)(1 << 9), 0), 128))
while not got and not signal.sigpending():
    time.sleep(0.01)
time.sleep(0.1)
os.write(1, f"{way} saved, loader {loader.poll()}\n".encode())
"#;

fn only_the_workers_are_warned(mut rig: Rig) {
    let ways = ["handler", "signalfd", "sigpending", "sigwait", "stopped"];
    // With an EXIT trap, bash catches every signal, only to die of it.
    let wrapper = r#"trap 'echo cleanup' EXIT; python3 -c "$@"; echo wrapper $?"#;
    let outer = r#"bash -c "$@"; echo outer $?"#;
    let argv = [&["sh", "-c", outer, "-", wrapper, "-", TORCHRUN, WORKER][..], &ways].concat();
    let mut spec = warned_after(3, command("task", &argv));
    spec.allocation.confinement.limits.mem_mib = 512;
    rig.begin(spec);
    // The relay sends the warning, and waits here however long Python takes to start.
    wait_until("there is a relay", || relays(&rig).len() == 1);
    let relay = relays(&rig)[0];
    signal(relay, Signal::SIGSTOP);
    let sandbox = rig.files("task").sandbox;
    wait_until("the workers are ready", || {
        let pid = fs::read_to_string(sandbox.join("stopped")).unwrap_or_default();
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
        stat.contains(") T ") && ways.iter().all(|way| sandbox.join(way).exists())
    });
    signal(relay, Signal::SIGCONT);

    let ending = rig.ending("task");
    assert_eq!((ending.outcome, ending.intervention), (SUCCESS, WARNED), "{}", ending.stderr_tail);
    let stdout = rig.stdout("task");
    assert!(stdout.ends_with("wrapper 0\ncleanup\nouter 0\n"), "{stdout}");
    for way in ways {
        assert!(stdout.contains(&format!("{way} saved, loader None")), "{stdout}");
    }
}

#[test]
fn the_warning_reaches_those_who_ask_for_it_in_any_way_and_spares_the_rest() {
    Rig::start().into_iter().for_each(only_the_workers_are_warned);
}

#[test]
fn without_isolation_the_warning_reaches_workers_in_sessions_of_their_own() {
    only_the_workers_are_warned(crate::unisolated::start());
}

#[test]
fn a_warning_that_nobody_handles_waits_for_a_handler() {
    let Some(mut rig) = Rig::start() else { return };
    let late = format!("{AWAIT_GO}; trap 'exit 5' USR1; while :; do sleep 0.01; done");
    let withheld = Some(Intervention::WarningWithheld { signal: libc::SIGUSR1 });
    for (name, script, expected) in [
        ("never", AWAIT_GO, (SUCCESS, withheld)),
        ("late", &late, (Outcome::Exited { code: 5 }, WARNED)),
    ] {
        rig.begin(warned_after(0, shell(name, script)));
        wait_until("it was due", || rig.files(name).folder.join("intervention").exists());
        go(&rig, name);
        let ending = rig.ending(name);
        assert_eq!((ending.outcome, ending.intervention), expected);
    }
}

#[test]
fn a_task_that_stopped_itself_runs_its_handler_when_it_is_killed() {
    for mut rig in [Rig::start(), Some(crate::unisolated::start())].into_iter().flatten() {
        let pid = rig.begin(shell("task", "trap 'exit 6' TERM; kill -STOP $$; sleep 600"));
        let stat = || fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        wait_until("it has stopped", || stat().contains(") T "));
        rig.kill("task", PATIENCE * 2);
        assert_eq!(rig.ending("task").outcome, Outcome::Exited { code: 6 });
    }
}

#[test]
fn a_launcher_that_gets_sigterm_gives_the_grace_and_leaves_every_ending_on_disk() {
    let Some(mut rig) = Rig::start() else { return };
    let early = rig.run(shell("early", "true"));
    let script = "trap 'sleep 0.1; exit 0' TERM; echo ready; while :; do sleep 0.01; done";
    let mut spec = shell("task", script);
    spec.allocation.grace = PATIENCE;
    rig.begin(spec);
    rig.first_line("task");
    signal(rig.connection.snapshot.launcher_pid, Signal::SIGTERM);
    let ending = rig.ending("task");
    assert_eq!((&ending.outcome, ending.intervention), (&SUCCESS, Some(Intervention::Shutdown)));
    assert_eq!(rig.connection.receiver.recv(), Ok(None));
    assert_eq!(rig.files("task").recorded_ending(), Ok(Some(ending)));
    assert_eq!(rig.files("early").recorded_ending(), Ok(Some(early)));
}
