use std::io::{Write, pipe};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::*;

/// Works the shell that `terminal` is about to show, and leaves it with the code 7.
pub fn drive_a_shell(mut terminal: Terminal) {
    terminal.expect("ready> ");
    terminal.await_raw();
    // Ctrl-A goes to the start of the line, and the two arrows to before its last character.
    terminal.press("cho $((6*9))\x01e\x05\x1b[D\x1b[D\x7f7\r");
    terminal.expect("42\r\n");
    terminal.press("stty size\r");
    terminal.expect("30 100");
    terminal
        .press("sh -c 'trap \"stty size\" WINCH; echo $((1+1))x; while :; do sleep 0.1; done'\r");
    terminal.expect("2x");
    terminal.resize(50, 132);
    terminal.expect("50 132");
    terminal.press("\x03");
    terminal.expect("ready> ");
    terminal.press("echo status $?; exit 7\r");
    terminal.expect("status 130");
    assert_eq!(terminal.exit_code(), Some(7));
    assert!(!terminal.is_raw());
}

#[test]
fn a_shell_edits_a_line_resizes_hears_ctrl_c_and_returns_its_code() {
    let cluster = Dev::new().start();
    let script = "exec $TENDER run --pty --env 'PS1=ready> ' -- bash --norc";
    drive_a_shell(Terminal::run(&cluster, script));
}

#[test]
fn a_signal_or_a_closed_window_ends_the_job_and_restores_the_terminal() {
    let cluster = Dev::new().start();
    let start = || {
        let script = "exec $TENDER run --pty --grace 1h --env 'PS1=ready> ' -- bash --norc";
        let mut terminal = Terminal::run(&cluster, script);
        terminal.expect("ready> ");
        terminal.await_raw();
        terminal
    };
    for signal in [Signal::SIGTERM, Signal::SIGQUIT] {
        let mut terminal = start();
        kill(Pid::from_raw(terminal.pid() as i32), signal).unwrap();
        assert_eq!(terminal.exit_code(), Some(130));
        assert!(!terminal.is_raw());
    }
    let mut terminal = start();
    terminal.close_window();
    // The end of its input may reach the shell before the cancel does.
    assert!([0, 130].contains(&cluster.run(&["wait", "3"]).code));
}

#[test]
fn a_terminal_outlives_its_agent() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("a", &["--resources", "cpus=1,mem=2G,gpus=0"]);
    let mut terminal = Terminal::run(&cluster, "exec $TENDER run --pty -- sh");
    terminal.await_raw();
    agent.stop(Signal::SIGKILL);
    terminal.press("echo $((6*7)); exit 5\r");
    let _agent = cluster.agent("a", &["--resources", "cpus=1,mem=2G,gpus=0"]);
    terminal.expect("42");
    assert_eq!(terminal.exit_code(), Some(5));
}

#[test]
fn the_end_of_a_piped_stdin_reaches_a_terminal() {
    let cluster = Dev::new().start();
    let (reader, mut writer) = pipe().unwrap();
    writer.write_all(b"tty\n").unwrap();
    drop(writer);
    let mut run = cluster.command(&["run", "--pty", "--", "bash", "--norc"]);
    let run = Process::with_stdin(run.env("HISTFILE", ""), reader).wait();
    assert_contains(&run.success(), "/dev/pts/");
}

#[test]
fn a_hang_up_cancels_a_job_unless_it_was_run_with_nohup() {
    let cluster = Dev::new().start();
    let job = "echo up; until [ -e go ]; do sleep 0.05; done";
    let hung_up = |prefix: &str| {
        let mut terminal =
            Terminal::run(&cluster, &format!("{prefix} exec $TENDER run -- sh -c '{job}'"));
        terminal.expect("up");
        kill(Pid::from_raw(terminal.pid() as i32), Signal::SIGHUP).unwrap();
        terminal
    };
    assert_eq!(hung_up("").exit_code(), Some(130));
    let mut spared = hung_up("trap '' HUP;");
    std::fs::write(cluster.path("go"), "").unwrap();
    assert_eq!(spared.exit_code(), Some(0));
}

#[test]
fn a_submitted_terminal_keeps_its_state_when_whoever_attached_is_killed_or_leaves() {
    let cluster = Dev::new().start();
    let submit =
        ["submit", "--pty", "--env", "PS1=ready> ", "--env", "HISTFILE=", "--", "bash", "--norc"];
    let attach = format!("exec $TENDER attach {}", cluster.run(&submit).success());
    let mut first = Terminal::run(&cluster, &attach);
    first.expect("ready> ");
    first.await_raw();
    first.press("answer=$((6*7)); echo set-$((1+1))\r");
    first.expect("set-2");
    drop(first);

    let mut second = Terminal::run(&cluster, &attach);
    second.expect("set-2");
    second.await_raw();
    second.press("echo it is $answer\r");
    second.expect("it is 42");
    second.press("\x1d");
    second.expect("runs on");
    assert_eq!((second.exit_code(), second.is_raw()), (Some(0), false));

    let mut third = Terminal::run(&cluster, &attach);
    third.expect("it is 42");
    drive_a_shell(third);
}
