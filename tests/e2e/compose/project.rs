//! One run of deploy/docker-compose.yml, on images that are made here.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::{PoisonError, RwLockWriteGuard};

use serde_json::Value;

use crate::failover::probe::Probe;
use crate::support::{INTERFACES, Output, cannot_run, repository, scratch, tender, wait_for};

/// These two are made by tests/tools/compose.
const BASE_IMAGE: &str = "tender-test/base";
const NATS_IMAGE: &str = "tender-test/nats";
const LOGIN: &str = "/etc/tender/cluster/users/admin/env";

/// Dropping it removes its containers, network, volumes and image.
pub struct Project {
    name: String,
    /// On loopback, and random so that its ports are free.
    address: String,
    /// The administrator's.
    login: BTreeMap<String, String>,
    _interfaces: RwLockWriteGuard<'static, ()>,
}

impl Project {
    /// `None` if this machine cannot run it, which has then been said.
    pub fn up() -> Option<Self> {
        if !succeeds("docker", &["image", "inspect", BASE_IMAGE, NATS_IMAGE]) {
            cannot_run("it needs a Docker engine, and the images from tests/tools/compose");
            return None;
        }
        let mut project = Self {
            name: format!("tendertest{}", fastrand::u32(..)),
            address: format!("127.{}.{}.1", fastrand::u8(1..), fastrand::u8(..)),
            login: BTreeMap::new(),
            _interfaces: INTERFACES.write().unwrap_or_else(PoisonError::into_inner),
        };
        project.build_image();
        project.compose(&["up", "-d"]);
        let login = docker(&["cp", &format!("{}:{LOGIN}", project.container("init")), "-"]);
        // It comes as a tar archive, in which the lines are easy to find.
        let pairs = login.split(['\n', '\0']).filter_map(|line| line.split_once('='));
        let pairs = pairs.filter(|(name, _)| name.starts_with("NATS_") || *name == "TENDER_CA");
        project.login = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        let urls = (4222..=4224).map(|port| format!("nats://{}:{port}", project.address));
        project.login.insert("NATS_URL".into(), urls.collect::<Vec<_>>().join(","));
        Some(project)
    }

    fn build_image(&self) {
        let context = scratch();
        fs::create_dir(context.path().join("deploy")).unwrap();
        for file in ["LICENSE", "deploy/Dockerfile", "deploy/container-agent"] {
            fs::copy(repository().join(file), context.path().join(file)).unwrap();
        }
        fs::copy(env!("CARGO_BIN_EXE_tender"), context.path().join("tender")).unwrap();
        let mut build = Command::new("docker");
        build.args(["build", "--force-rm", "--file", "deploy/Dockerfile", "--target", "prebuilt"]);
        build.args(["--build-arg", &format!("BASE_IMAGE={BASE_IMAGE}"), "--tag", &self.name, "."]);
        patiently(build.current_dir(&context));
    }

    fn compose_command(&self, args: &[&str]) -> Command {
        let plugin = succeeds("docker", &["compose", "version"]);
        let mut command = Command::new(if plugin { "docker" } else { "docker-compose" });
        command.args(plugin.then_some("compose")).args(["--project-name", &self.name]).args(args);
        command.env("TENDER_IMAGE", &self.name).env("NATS_IMAGE", NATS_IMAGE);
        command.env("PUBLISH_ON", &self.address).env("COMPOSE_HTTP_TIMEOUT", "300");
        command.env("COMPOSE_FILE", "docker-compose.yml:../tests/e2e/compose/device.yml");
        command.env_remove("AGENT_RESOURCES").current_dir(repository().join("deploy"));
        command
    }

    #[track_caller]
    pub fn compose(&self, args: &[&str]) -> String {
        patiently(&mut self.compose_command(args))
    }

    /// The whole id of a service's container.
    #[track_caller]
    pub fn container(&self, service: &str) -> String {
        let project = format!("--filter=label=com.docker.compose.project={}", self.name);
        let service = format!("--filter=label=com.docker.compose.service={service}");
        docker(&["ps", "--all", "--quiet", "--no-trunc", &project, &service]).trim().to_owned()
    }

    /// Runs a script as root in a service's container.
    #[track_caller]
    pub fn exec(&self, service: &str, script: &str) -> String {
        docker(&["exec", &self.container(service), "sh", "-c", script])
    }

    /// What a service has logged since it last started.
    pub fn log(&self, service: &str) -> String {
        let container = self.container(service);
        let since = docker(&["inspect", "--format={{.State.StartedAt}}", &container]);
        Output::of(Command::new("docker").args(["logs", "--since", since.trim(), &container]))
            .stderr
    }

    pub fn network(&self) -> String {
        format!("{}_default", self.name)
    }

    /// Runs `tender` on this machine, through the published ports.
    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Output {
        Output::of(tender(args).envs(&self.login).current_dir("/tmp"))
    }

    /// The rows of a listing, once the cluster gives it.
    #[track_caller]
    pub fn list(&self, what: &str) -> Vec<Value> {
        wait_for(what, || serde_json::from_str(&self.run(&[what, "--json"]).stdout).ok())
    }

    pub fn probe(&self) -> Probe {
        Probe::connect(&crate::support::User { env: self.login.clone() }.connection())
    }
}

impl Drop for Project {
    fn drop(&mut self) {
        // Nothing here may panic before the last step has had its turn.
        let said = |command: &mut Command| match command.output() {
            Ok(it) => (it.status.success(), [it.stdout, it.stderr].concat()),
            Err(error) => (false, error.to_string().into_bytes()),
        };
        if std::thread::panicking() {
            let (_, logs) = said(&mut self.compose_command(&["logs", "--no-color", "--tail=60"]));
            eprintln!("{}", String::from_utf8_lossy(&logs));
            // It fails unless a container was left frozen.
            said(&mut self.compose_command(&["unpause"]));
        }
        let down = ["down", "--volumes", "--remove-orphans", "--timeout", "1"];
        let steps = [
            said(&mut self.compose_command(&down)),
            said(Command::new("docker").args(["image", "rm", &self.name])),
        ];
        for (_, words) in steps.iter().filter(|(succeeded, _)| !succeeded) {
            eprintln!("{} is not wholly removed: {}", self.name, String::from_utf8_lossy(words));
        }
        assert!(std::thread::panicking() || steps.iter().all(|(succeeded, _)| *succeeded));
    }
}

#[track_caller]
pub fn docker(args: &[&str]) -> String {
    Output::of(Command::new("docker").args(args)).success()
}

fn succeeds(program: &str, args: &[&str]) -> bool {
    Command::new(program).args(args).output().is_ok_and(|output| output.status.success())
}

/// For commands that may take minutes on a slow disk.
#[track_caller]
fn patiently(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command:?}:\n{stdout}\n{stderr}");
    stdout.into_owned()
}
