//! Other programs that this binary can be. The launcher must start before any thread, and the test
//! harness owns `main`, so the role is chosen in a constructor.
#![allow(unsafe_code)]

use std::process::{self, ExitCode};

use nix::unistd::{Gid, Uid, setgid, setgroups, setuid};
use tender_host::cgroup::Scope;
use tender_host::machine::Machine;
use tender_launcher::{self as launcher, Config, LauncherCommand};

use crate::support::{NOBODY, shell};

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = play_role;

pub fn command(role: &str) -> LauncherCommand {
    let program = std::env::current_exe().unwrap();
    LauncherCommand { program, args: vec!["--role".into(), role.into()] }
}

/// The role, started by a shell once that has run `setup`.
pub fn after(setup: &str, role: &str) -> LauncherCommand {
    let LauncherCommand { program, args } = command(role);
    let script = format!(r#"{setup} && exec "$0" "$@""#);
    let args = ["-c".into(), script.into(), program.into()].into_iter().chain(args).collect();
    LauncherCommand { program: "/bin/sh".into(), args }
}

pub fn process(role: &str) -> process::Command {
    let LauncherCommand { program, args } = command(role);
    let mut process = process::Command::new(program);
    process.args(args);
    process
}

extern "C" fn play_role() {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let ["--role", role, rest @ ..] = &args.iter().map(String::as_str).collect::<Vec<_>>()[..]
    else {
        return;
    };
    match *role {
        "launcher" => launch(),
        "launcher-on-old-kernel" => {
            block_system_calls([libc::SYS_clone3, libc::SYS_close_range]);
            launch()
        }
        "launcher-without-unshare" => {
            block_system_calls([libc::SYS_unshare; 2]);
            launch()
        }
        "launcher-as-nobody" => {
            setgroups(&[]).unwrap();
            setgid(Gid::from_raw(NOBODY)).unwrap();
            setuid(Uid::from_raw(NOBODY)).unwrap();
            nix::sys::prctl::set_dumpable(true).unwrap();
            launch()
        }
        "discover" => crate::discovery::print(),
        "doctor" => crate::doctor::print(),
        "machine" => println!("{:?}", Machine::detect().unwrap()),
        "dev" => dev(rest),
        _ => panic!("unknown role {role}"),
    }
    process::exit(0)
}

fn launch() -> ! {
    process::exit(i32::from(launcher::main() != ExitCode::SUCCESS))
}

/// Like `tender dev`: a launcher and a task in each folder, until stdin closes.
fn dev(dirs: &[&str]) {
    let scope = Scope::enter().unwrap();
    let mut connections = Vec::new();
    for dir in dirs {
        let config = Config { exit_with_pid: Some(process::id()), ..Config::new(dir) };
        let mut connection = launcher::connect_or_spawn(&config, &command("launcher")).unwrap();
        connection.sender.launch(shell("task", "sleep 600")).unwrap();
        connection.receiver.recv().unwrap();
        connections.push(connection);
    }
    println!("ready");
    std::io::stdin().read_line(&mut String::new()).unwrap();
    for mut connection in connections {
        connection.sender.shutdown().unwrap();
        while connection.receiver.recv().unwrap().is_some() {}
    }
    scope.leave().unwrap();
}

/// Answers ENOSYS, as an old kernel or a container's seccomp profile does.
fn block_system_calls([first, second]: [libc::c_long; 2]) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET};
    let op = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut filter = [
        op(BPF_LD | BPF_ABS, 0, 0),
        op(BPF_JMP | BPF_JEQ, 2, first as u32),
        op(BPF_JMP | BPF_JEQ, 1, second as u32),
        op(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        op(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program and its instructions outlive the call, which copies them.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}
