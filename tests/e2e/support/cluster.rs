//! A `tender dev` cluster for one test.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use tender_client::Connection;
use tender_launcher as launcher;

use super::{Framework, Output, Process, User, nvml_stand_in, scratch, tender, wait_until};

/// How to start a cluster: `Dev::new().option("--agents", 4).start()`.
#[derive(Clone)]
pub struct Dev {
    options: BTreeMap<String, String>,
    env: BTreeMap<String, String>,
}

impl Dev {
    /// Two shards and one agent with 4 CPUs and 8 GiB, on free ports, and with no GPUs even if there are.
    pub fn new() -> Self {
        Self { options: BTreeMap::new(), env: BTreeMap::new() }
            .option("--port", 0)
            .option("--http-port", 0)
            .option("--resources", "cpus=4,mem=8G,gpus=0")
    }

    pub fn option(mut self, name: &str, value: impl ToString) -> Self {
        self.options.insert(name.into(), value.to_string());
        self
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.insert(name.into(), value.to_string());
        self
    }

    /// Gives the machine this many GPUs through the NVML stand-in. Their minors run backwards.
    pub fn gpus(mut self, count: u32) -> Self {
        if let Some(spec) = self.options.get_mut("--resources") {
            *spec = spec.replace(",gpus=0", "");
        }
        self.env("LD_LIBRARY_PATH", nvml_stand_in().display()).env("NVML_STAND_IN_GPUS", count)
    }

    pub fn start(self) -> Cluster {
        let folder = scratch();
        let dev = self.spawn(&folder.path().join("dev"));
        let mut cluster = Cluster { dev, settings: self, env: BTreeMap::new(), folder };
        cluster.await_env();
        cluster
    }

    fn spawn(&self, dir: &Path) -> Process {
        let mut command = tender(&["dev", "--dir"]);
        command.arg(dir).args(self.options.iter().flat_map(|(name, value)| [name, value]));
        Process::spawn(command.envs(&self.env))
    }
}

/// Dropping it stops it, and ends every task that its agents or those from [`Cluster::agent`] left.
pub struct Cluster {
    pub dev: Process,
    settings: Dev,
    /// What `tender dev` wrote to its `env` file.
    pub env: BTreeMap<String, String>,
    folder: TempDir,
}

impl Cluster {
    /// A place for a test's own files. It goes with the cluster.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The folder of `tender dev`.
    pub fn dir(&self) -> PathBuf {
        self.path("dev")
    }

    pub fn user(&self) -> &str {
        &self.env["NATS_USER"]
    }

    pub fn connection(&self) -> Connection {
        Connection::new(&self.env["NATS_URL"])
            .with_password(self.user(), &self.env["NATS_PASSWORD"])
    }

    /// `tender ARGS`, pointed at this cluster.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = tender(args);
        command.envs(&self.env).current_dir(self.folder.path());
        command
    }

    /// A line for bash, pointed at this cluster.
    pub fn shell(&self, line: &str) -> Command {
        let mut shell = Command::new("bash");
        for (name, value) in self.command(&[]).get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        shell.args(["-c", line]).current_dir(self.folder.path());
        shell
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Output {
        Output::of(&mut self.command(args))
    }

    pub fn spawn(&self, args: &[&str]) -> Process {
        Process::spawn(&mut self.command(args))
    }

    /// The rows of a listing, such as `&["tasks", "--all"]`.
    #[track_caller]
    pub fn list(&self, args: &[&str]) -> Vec<Value> {
        serde_json::from_str(&self.run(&[args, &["--json"]].concat()).success()).unwrap()
    }

    /// `tender user add NAME OPTIONS`.
    #[track_caller]
    pub fn add_user(&self, name: &str, options: &[&str]) -> User {
        User::with(&self.run(&[&["user", "add", name], options].concat()).success())
    }

    /// One whose tasks run as the account that runs the test.
    #[track_caller]
    pub fn add_worker(&self, name: &str, options: &[&str]) -> User {
        let own = tender_host::machine::Account::current().unwrap().name;
        self.add_user(name, &[options, &["--account", &own]].concat())
    }

    /// Starts another agent and waits until it has registered. The same name gets the same folder.
    #[track_caller]
    pub fn agent(&self, name: &str, args: &[&str]) -> Process {
        let mut command = self.command(&["agent", "--name", name, "--allow-unisolated"]);
        command.arg("--dir").arg(self.path("agents").join(name)).args(args);
        if !args.contains(&"--run-as") {
            command.args(["--run-as", &tender_host::machine::Account::current().unwrap().name]);
        }
        started(command.envs(&self.settings.env), "registered")
    }

    /// Starts another server, which stands by for the leases.
    #[track_caller]
    pub fn server(&self) -> Process {
        let mut command = self.command(&["server", "--http", "127.0.0.1:0", "--dir"]);
        started(command.arg(self.path("server")), "ready")
    }

    /// A framework that has not subscribed yet.
    pub fn framework(&self, name: &str) -> Framework {
        Framework::connect(&self.connection(), name)
    }

    /// A subscribed framework that gets only the offers that it asks for.
    pub fn declared_framework(&self, name: &str) -> Framework {
        let framework = self.framework(name);
        framework.call("subscribe", json!({}));
        framework.call("demand", json!({"wants": []}));
        framework
    }

    /// Stops `tender dev` with this signal, and starts it again on the same folder.
    #[track_caller]
    pub fn restart(&mut self, signal: Signal) {
        if self.dev.is_running() {
            self.dev.stop(signal);
        }
        if self.dir().join("env").exists() {
            fs::remove_file(self.dir().join("env")).unwrap();
        }
        self.dev = self.settings.spawn(&self.dir());
        self.await_env();
    }

    #[track_caller]
    fn await_env(&mut self) {
        let path = self.dir().join("env");
        wait_until("tender dev to be ready", || {
            assert!(self.dev.is_running(), "tender dev has ended");
            path.exists()
        });
        let text = fs::read_to_string(path).unwrap();
        let pairs = text.lines().map(|line| line.split_once('=').unwrap());
        self.env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    }
}

#[track_caller]
fn started(command: &mut Command, word: &str) -> Process {
    let mut process = Process::spawn(command.env_remove("TENDER_LOG"));
    process.await_saying(word);
    process
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.dev.is_running() {
            self.dev.stop(Signal::SIGTERM);
        }
        let folders = [self.path("agents"), self.dir().join("agents")];
        for agent in folders.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten() {
            if let Some(mut left) = launcher::connect(&agent.unwrap().path()).unwrap() {
                left.sender.shutdown().unwrap();
                while left.receiver.recv().unwrap().is_some() {}
            }
        }
    }
}
