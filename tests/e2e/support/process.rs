//! Running commands.

use std::fs;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use super::{wait_for, wait_until};

/// The binary under test, cut off from any cluster that the person who runs the tests may have.
pub fn tender(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tender"));
    for (name, _) in std::env::vars_os() {
        let is_under = |prefix| name.to_string_lossy().starts_with(prefix);
        if is_under("NATS_") || is_under("OTEL_") || name == "TENDER_USER" {
            command.env_remove(name);
        }
    }
    // The stand-in's GPUs have the same UUIDs in every test, so each test is a machine of its own.
    let test = format!("{}-{:?}", std::process::id(), std::thread::current().id());
    command.env("TENDER_GPU_CLAIMS", format!("{}/gpu-claims/{test}", env!("CARGO_TARGET_TMPDIR")));
    command.env("STATE_DIRECTORY", format!("{}/servers/{test}", env!("CARGO_TARGET_TMPDIR")));
    command.env_remove("TENDER_ENV_FILE").env_remove("TENDER_ADMINS");
    command.env("XDG_STATE_HOME", "/nonexistent").args(args);
    command
}

#[derive(Debug)]
pub struct Output {
    /// 128+N if a signal ended it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Runs a command to its end.
    #[track_caller]
    pub fn of(command: &mut Command) -> Self {
        Process::spawn(command).wait()
    }

    /// The stdout of a command that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, 0, "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self.stdout
    }
}

/// A process that leads its own group. It is stopped when dropped.
pub struct Process {
    child: Child,
    description: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::with_stdin(command, Stdio::null())
    }

    pub fn with_stdin(command: &mut Command, stdin: impl Into<Stdio>) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        command.stdin(stdin).process_group(0);
        command.stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        let description = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
        let child = command.spawn().unwrap_or_else(|error| panic!("{description}: {error}"));
        Self { child, description, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// What it has written so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits until it has written these words, to either stream.
    #[track_caller]
    pub fn await_saying(&mut self, words: &str) {
        wait_until(&format!("`{}` to say {words:?}", self.description), || {
            let was_running = self.is_running();
            let has_said = self.stderr().contains(words) || self.stdout().contains(words);
            assert!(has_said || was_running, "it has ended without saying {words:?}");
            has_said
        });
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Signals its whole group, as a terminal does.
    pub fn press_ctrl_c(&self) {
        killpg(Pid::from_raw(self.pid() as i32), Signal::SIGINT).unwrap();
    }

    #[track_caller]
    pub fn wait(&mut self) -> Output {
        let what = format!("`{}` to end", self.description);
        let status = wait_for(&what, || self.child.try_wait().unwrap());
        let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap());
        Output { code, stdout: self.stdout(), stderr: self.stderr() }
    }

    #[track_caller]
    pub fn stop(&mut self, signal: Signal) -> Output {
        self.signal(signal);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            self.signal(Signal::SIGTERM);
            let deadline = Instant::now() + Duration::from_secs(20);
            while self.is_running() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(5));
            }
            self.child.kill().unwrap();
            self.child.wait().unwrap();
        }
        if std::thread::panicking() {
            eprintln!("--- stderr of `{}`\n{}", self.description, self.stderr());
        }
    }
}
