//! The operator's options that `tender agent` and `tender dev` share.

use std::path::{Path, PathBuf, absolute};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bus_schema::parse_mib;
use nix::unistd::{AccessFlags, access};
use tender_agent::{HealthScript, Script, TaskPolicy};
use tender_host::cgroup::{USUAL_DEVICES, check_extra_device};
use tender_host::machine::LockedMemory;

#[derive(clap::Args)]
pub struct TaskOptions {
    /// How much of a task's stdout, and of its stderr, is kept
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = bytes)]
    log_cap: u64,
    /// A character device, or a folder of them, for all tasks, beside /dev/infiniband and /dev/fuse
    #[arg(long = "device", value_name = "PATH")]
    devices: Vec<PathBuf>,
    /// How much memory a task's process may lock [default: the most that the agent can allow]
    #[arg(long, value_name = "SIZE|unlimited", value_parser = locked_memory)]
    memlock: Option<LockedMemory>,
    /// Let setuid programs, such as sudo and setuid Apptainer, work in tasks
    #[arg(long)]
    allow_new_privileges: bool,
    /// How much disk each agent's container images may take
    #[arg(long, value_name = "SIZE", default_value = "100G", value_parser = bytes)]
    image_cache: u64,
    /// A registry that may be used without TLS, beside those on loopback; may be repeated
    #[arg(long = "insecure-registry", value_name = "HOST[:PORT]", value_parser = registry)]
    insecure_registries: Vec<String>,
    /// A pull fails if its registry sends nothing for so long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = period)]
    pull_timeout: Duration,
    /// Where to look for a CDI spec of the GPU driver; may be repeated, and the last wins
    #[arg(long = "cdi-dir", value_name = "DIR", default_values = ["/etc/cdi", "/var/run/cdi"])]
    cdi_dirs: Vec<PathBuf>,
    /// A program to run before each task; if it fails, the agent is drained and the task goes elsewhere
    #[arg(long, value_name = "FILE")]
    prolog: Option<PathBuf>,
    /// A program to run after each task; if it fails, the agent is drained
    #[arg(long, value_name = "FILE")]
    epilog: Option<PathBuf>,
    /// A prolog or an epilog that takes longer is killed, and has failed
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = period)]
    script_timeout: Duration,
    /// A program to run regularly; while it fails, the agent is drained
    #[arg(long, value_name = "FILE")]
    health_script: Option<PathBuf>,
    /// The pause between its runs
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = period)]
    #[arg(requires = "health_script")]
    health_interval: Duration,
    /// A run that takes longer is killed, and has failed
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = period)]
    #[arg(requires = "health_script")]
    health_timeout: Duration,
}

impl TaskOptions {
    pub fn policy(&self) -> Result<TaskPolicy> {
        let mut extra_devices = Vec::from(USUAL_DEVICES.map(PathBuf::from));
        for device in &self.devices {
            check_extra_device(device).context("--device")?;
            extra_devices.push(absolute(device)?);
        }
        self.memlock.map(LockedMemory::check).transpose().context("--memlock")?;
        Ok(TaskPolicy {
            prolog: script("--prolog", self.prolog.as_deref(), self.script_timeout)?,
            epilog: script("--epilog", self.epilog.as_deref(), self.script_timeout)?,
            log_cap_bytes: self.log_cap,
            extra_devices,
            locked_memory: self.memlock.unwrap_or_default(),
            allow_new_privileges: self.allow_new_privileges,
            image_cache_bytes: self.image_cache,
            insecure_registries: self.insecure_registries.clone(),
            pull_timeout: self.pull_timeout,
            cdi_dirs: self.cdi_dirs.clone(),
        })
    }

    pub fn health_script(&self) -> Result<Option<HealthScript>> {
        let script = script("--health-script", self.health_script.as_deref(), self.health_timeout)?;
        Ok(script.map(|script| HealthScript { script, interval: self.health_interval }))
    }
}

fn script(flag: &str, program: Option<&Path>, timeout: Duration) -> Result<Option<Script>> {
    let Some(program) = program else { return Ok(None) };
    ensure!(
        program.is_file() && access(program, AccessFlags::X_OK).is_ok(),
        "{flag}: {} is not an executable file; check its path, and `chmod +x` it",
        program.display()
    );
    Ok(Some(Script { program: absolute(program)?, timeout }))
}

fn bytes(text: &str) -> Result<u64, bus_schema::ParseError> {
    Ok(parse_mib(text)?.saturating_mul(1 << 20))
}

fn registry(text: &str) -> Result<String, &'static str> {
    let is_host = !text.is_empty() && !text.contains('/');
    is_host.then(|| text.into()).ok_or("expected a host and its port, such as registry.lab:5000")
}

fn locked_memory(text: &str) -> Result<LockedMemory, bus_schema::ParseError> {
    if text == "unlimited" {
        Ok(LockedMemory::Unlimited)
    } else {
        bytes(text).map(LockedMemory::Bytes)
    }
}

fn period(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(24 * 3600);
    let period = humantime::parse_duration(text).ok().filter(|period| allowed.contains(period));
    period.ok_or("expected a time from 100ms to 24h, such as 30s or 5m")
}
