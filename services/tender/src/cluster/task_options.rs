//! The operator's options that `tender agent` and `tender dev` share.

use std::path::{PathBuf, absolute};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bus_schema::parse_mib;
use nix::unistd::{AccessFlags, access};
use tender_agent::{HealthScript, TaskPolicy};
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
            log_cap_bytes: self.log_cap,
            extra_devices,
            locked_memory: self.memlock.unwrap_or_default(),
            allow_new_privileges: self.allow_new_privileges,
        })
    }

    pub fn health_script(&self) -> Result<Option<HealthScript>> {
        let Some(program) = &self.health_script else { return Ok(None) };
        ensure!(
            program.is_file() && access(program, AccessFlags::X_OK).is_ok(),
            "--health-script: {} is not an executable file; check its path, and `chmod +x` it",
            program.display()
        );
        let (interval, timeout) = (self.health_interval, self.health_timeout);
        Ok(Some(HealthScript { program: absolute(program)?, interval, timeout }))
    }
}

fn bytes(text: &str) -> Result<u64, bus_schema::ParseError> {
    Ok(parse_mib(text)?.saturating_mul(1 << 20))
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
