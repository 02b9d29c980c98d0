//! NATS servers, Tender servers and agents as processes of their own, which a test can kill one by one.

use std::collections::BTreeSet;
use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;
use tender_client::Connection;
use tender_host::launcher;

use super::probe::Probe;
use crate::support::{Output, Process, scratch, tender, wait_for, wait_until};

/// Below the range of outgoing connections, so that a port is still free when its server comes back.
const CLIENT_PORT: u16 = 14222;
const ROUTE_PORT: u16 = 16222;
const USER: &str = "admin";

/// Make it before the processes, so that it is dropped after them and can end their tasks.
pub struct Hosts {
    pub nats: Vec<Process>,
    /// On loopback, and random so that tests can run side by side.
    addresses: Vec<Ipv4Addr>,
    password: String,
    folder: TempDir,
}

impl Hosts {
    pub fn with_nats_servers(count: u8) -> Self {
        let (a, b) = (fastrand::u8(1..), fastrand::u8(..));
        let mut hosts = Self {
            nats: Vec::new(),
            addresses: (1..=count).map(|host| Ipv4Addr::new(127, a, b, host)).collect(),
            password: format!("p{}", fastrand::u128(..)),
            folder: scratch(),
        };
        hosts.nats = (0..count.into()).map(|at| hosts.start_nats(at)).collect();
        hosts
    }

    /// Starts the NATS server named `n<at>`, on the data that it had.
    pub fn start_nats(&self, at: usize) -> Process {
        let (address, password) = (self.addresses[at], &self.password);
        let mut config = format!(
            "server_name: n{at}\nlisten: {address}:{CLIENT_PORT}\njetstream {{ store_dir: nats-{at} }}\n\
             authorization {{ user: {USER}, password: {password} }}\n"
        );
        if self.addresses.len() > 1 {
            let routes = self.addresses.iter().map(|it| format!("nats://{it}:{ROUTE_PORT}"));
            let routes: Vec<_> = routes.collect();
            config += &format!(
                "cluster {{ name: c, listen: {address}:{ROUTE_PORT}, routes: {routes:?} }}"
            );
        }
        let path = self.path(&format!("nats-{at}.conf"));
        fs::write(&path, config).unwrap();
        let in_sbin = Some(PathBuf::from("/usr/sbin/nats-server")).filter(|path| path.exists());
        let program = std::env::var_os("TENDER_NATS_SERVER").map(PathBuf::from).or(in_sbin);
        let mut command = Command::new(program.unwrap_or_else(|| "nats-server".into()));
        let nats = Process::spawn(command.arg("-c").arg(path).current_dir(&self.folder));
        wait_until("nats-server to listen", || TcpStream::connect((address, CLIENT_PORT)).is_ok());
        nats
    }

    pub fn kill_nats(&mut self, at: usize) {
        self.nats[at].stop(Signal::SIGKILL);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn url(&self) -> String {
        let urls = self.addresses.iter().map(|it| format!("nats://{it}:{CLIENT_PORT}"));
        urls.collect::<Vec<_>>().join(",")
    }

    pub fn probe(&self) -> Probe {
        Probe::connect(&Connection::new(self.url()).with_password(USER, &self.password))
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = tender(args);
        command.env("NATS_URL", self.url()).env("NATS_PASSWORD", &self.password);
        command.env("NATS_USER", USER).env("TENDER_ADMINS", USER).env_remove("TENDER_LOG");
        command.current_dir(&self.folder);
        command
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Output {
        Output::of(&mut self.command(args))
    }

    /// The rows of a listing, once the cluster gives it.
    #[track_caller]
    pub fn list(&self, what: &str) -> Vec<Value> {
        wait_for(what, || serde_json::from_str(&self.run(&[what, "--json"]).stdout).ok())
    }

    /// Submits a script that runs in the test's folder, and returns the job's id.
    #[track_caller]
    pub fn submit(&self, options: &str, script: &str) -> String {
        let options: Vec<_> = options.split_whitespace().collect();
        let args = [&["submit", "--mem", "64M"], &options[..], &["--", "sh", "-c", script]];
        self.run(&args.concat()).success().trim().to_owned()
    }

    pub fn spawn_server(&self, args: &[&str]) -> Process {
        Process::spawn(self.command(&["server", "--http", "127.0.0.1:0"]).args(args))
    }

    #[track_caller]
    pub fn server(&self, args: &[&str]) -> Process {
        said(self.spawn_server(args), "the server is ready")
    }

    /// It has the attribute `host=<name>`.
    pub fn spawn_agent(&self, name: &str, cpus: u32) -> Process {
        let account = tender_host::machine::Account::current().unwrap().name;
        let mut command = self.command(&["agent", "--name", name, "--allow-unisolated"]);
        command.args(["--run-as", &account, "--attribute", &format!("host={name}")]);
        command.args(["--resources", &format!("cpus={cpus},mem=4G,gpus=0")]);
        Process::spawn(command.arg("--dir").arg(self.path("agents").join(name)))
    }

    #[track_caller]
    pub fn agent(&self, name: &str, cpus: u32) -> Process {
        said(self.spawn_agent(name, cpus), "has registered")
    }

    /// What tasks have written to a file so far.
    pub fn lines(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(Into::into).collect()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        let end_tasks = |dir: &Path| {
            if let Some(mut left) = launcher::connect(dir).unwrap() {
                left.sender.shutdown().unwrap();
                while left.receiver.recv().unwrap().is_some() {}
            }
        };
        let agents = fs::read_dir(self.path("agents")).into_iter().flatten();
        agents.for_each(|agent| end_tasks(&agent.unwrap().path()));
    }
}

#[track_caller]
fn said(mut process: Process, words: &str) -> Process {
    wait_until(&format!("a process to say {words:?}"), || {
        assert!(process.is_running(), "the process has ended");
        process.stderr().contains(words)
    });
    process
}

/// The leases that a server holds at the end of this log.
pub fn leases(log: &str) -> BTreeSet<String> {
    let mut held = BTreeSet::new();
    for line in log.lines() {
        let Some(name) = line.split("lease=\"").nth(1).and_then(|it| it.split('"').next()) else {
            continue;
        };
        if line.contains("took the lease") {
            held.insert(name.to_owned());
        } else if ["gave way", "handed the lease", "ERROR"].iter().any(|it| line.contains(it)) {
            held.remove(name);
        }
    }
    held
}
