//! A launcher in a temporary folder, which checks when dropped that nothing is left.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use bus_schema::task::ProcessSpec;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use tender_host::cgroup::{Confinement, DeviceControl, Isolation, Limits};
use tender_launcher::{
    self as launcher, AllocationSpec, Config, Connection, Ending, Event, LaunchId, LaunchSpec,
    LauncherCommand, Outcome, TaskFiles,
};

use crate::roles;

pub const NOBODY: u32 = 65534;
pub const PATIENCE: Duration = Duration::from_secs(120);
pub const SUCCESS: Outcome = Outcome::Exited { code: 0 };
pub const KILLED: Outcome = Outcome::Signaled { signal: libc::SIGKILL };
pub const LIMITS: Limits = Limits { cpu_millis: 1000, mem_mib: 128, max_pids: 64 };

/// Says aloud why a test cannot run, and fails it under CI.
pub fn skip(reason: &str) {
    let test = thread::current().name().unwrap_or("a test").to_owned();
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{test} cannot run: {reason}");
    // The harness hides `eprintln!` from tests that pass.
    std::io::stderr().write_all(format!("SKIPPED {test}: {reason}\n").as_bytes()).unwrap();
}

pub fn is_root() -> bool {
    let root = nix::unistd::geteuid().is_root();
    if !root {
        skip("it needs root");
    }
    root
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

pub fn id(name: &str) -> LaunchId {
    LaunchId::new(name).unwrap()
}

pub fn command(name: &str, argv: &[&str]) -> LaunchSpec {
    let confinement = Confinement::new(LIMITS);
    let mut process = ProcessSpec::new(argv.iter().map(|&word| word.into()).collect());
    process.env.insert("PATH".into(), "/usr/bin:/bin".into());
    LaunchSpec { allocation: AllocationSpec::new(id(name), confinement), process }
}

pub fn with(mut spec: LaunchSpec, change: impl FnOnce(&mut LaunchSpec)) -> LaunchSpec {
    change(&mut spec);
    spec
}

pub fn shell(name: &str, script: &str) -> LaunchSpec {
    command(name, &["sh", "-c", script])
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn sigkill(pid: u32) {
    kill(Pid::from_raw(pid as i32), Signal::SIGKILL).unwrap();
    wait_until("the killed process is gone", || !is_alive(pid));
}

pub fn open_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    folder
}

pub fn roots_of(connection: &Connection) -> Vec<PathBuf> {
    match &connection.snapshot.isolation {
        Isolation::Enforced { roots, .. } => roots.clone(),
        Isolation::Unisolated { .. } => Vec::new(),
    }
}

pub struct Rig {
    pub config: Config,
    pub connection: Connection,
    command: LauncherCommand,
    pub folder: TempDir,
}

impl Rig {
    /// `None` means that this machine cannot run the test, which has been said.
    pub fn start() -> Option<Self> {
        Self::with(roles::command("launcher"), |_| {})
    }

    pub fn with_devices(control: DeviceControl) -> Option<Self> {
        Self::with(roles::command("launcher"), |config| config.device_control = control)
    }

    pub fn with(command: LauncherCommand, adjust: impl FnOnce(&mut Config)) -> Option<Self> {
        let folder = open_folder();
        let mut config = Config::new(folder.path());
        config.exit_with_pid = Some(std::process::id());
        adjust(&mut config);
        let connection = match launcher::connect_or_spawn(&config, &command) {
            Ok(connection) => connection,
            Err(error @ launcher::ConnectError::CannotIsolate { .. }) => {
                skip(&error.to_string());
                return None;
            }
            Err(error) => panic!("{error}"),
        };
        connection.receiver.set_timeout(Some(PATIENCE)).unwrap();
        Some(Self { config, connection, command, folder })
    }

    pub fn reconnect(&mut self) {
        self.connection = launcher::connect_or_spawn(&self.config, &self.command).unwrap();
        self.connection.receiver.set_timeout(Some(PATIENCE)).unwrap();
    }

    pub fn files(&self, name: &str) -> TaskFiles {
        self.config.files(&id(name))
    }

    pub fn stdout(&self, name: &str) -> String {
        fs::read_to_string(self.files(name).stdout).unwrap()
    }

    pub fn first_line(&self, name: &str) -> String {
        wait_until("the task prints a line", || self.stdout(name).contains('\n'));
        self.stdout(name).lines().next().unwrap().into()
    }

    pub fn event(&mut self) -> Event {
        self.connection.receiver.recv().unwrap().expect("the launcher hung up")
    }

    pub fn launch(&mut self, spec: LaunchSpec) {
        self.connection.sender.launch(spec).unwrap();
    }

    pub fn kill(&mut self, name: &str, grace: Duration) {
        self.connection.sender.kill(id(name), grace, false).unwrap();
    }

    /// Launches, and returns the pid from the next event, which must be the start.
    pub fn begin(&mut self, spec: LaunchSpec) -> u32 {
        let name = spec.allocation.id.clone();
        self.launch(spec);
        match self.event() {
            Event::Started { id, pid, .. } if id == name => pid,
            other => panic!("expected {name} to start, not {other:?}"),
        }
    }

    /// The next event, which must be this launch's end.
    pub fn ending(&mut self, name: &str) -> Ending {
        match self.event() {
            Event::Ended { id, ending } if id.as_str() == name => {
                self.assert_no_cgroup(name);
                ending
            }
            other => panic!("expected {name} to end, not {other:?}"),
        }
    }

    /// Takes events until `count` launches have ended, in any order.
    pub fn endings(&mut self, count: usize) -> BTreeMap<String, Ending> {
        let mut endings = BTreeMap::new();
        while endings.len() < count {
            match self.event() {
                Event::Ended { id, ending } => drop(endings.insert(id.into(), ending)),
                Event::Started { .. } => {}
                other => panic!("unexpected {other:?}"),
            }
        }
        endings
    }

    pub fn run(&mut self, spec: LaunchSpec) -> Ending {
        let name = spec.allocation.id.to_string();
        self.begin(spec);
        self.ending(&name)
    }

    /// Launches something that must end without ever starting.
    pub fn refused(&mut self, spec: LaunchSpec) -> Outcome {
        let name = spec.allocation.id.to_string();
        self.launch(spec);
        self.ending(&name).outcome
    }

    /// The launcher's root in the hierarchy that has this control file.
    pub fn root_with(&self, file: &str) -> Option<PathBuf> {
        roots_of(&self.connection).into_iter().find(|root| root.join(file).exists())
    }

    fn assert_no_cgroup(&self, name: &str) {
        for root in roots_of(&self.connection) {
            assert!(
                !root.join(format!("task-{name}")).exists(),
                "{name} left a cgroup in {root:?}"
            );
        }
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let (mut events, mut talking) = (Vec::new(), self.connection.sender.shutdown().is_ok());
        while talking {
            match self.connection.receiver.recv() {
                Ok(Some(event)) => events.push(event),
                _ => talking = false,
            }
        }
        if !thread::panicking() {
            events.retain(|event| !matches!(event, Event::Ended { .. }));
            assert_eq!(events, [], "events were left unexamined");
            for root in roots_of(&self.connection) {
                assert!(!root.exists(), "{root:?} was left behind");
            }
        }
    }
}
