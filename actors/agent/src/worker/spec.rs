//! Turns a launch into what the launcher runs: its account, environment, limits and devices.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bus_schema::Seconds;
use bus_schema::internal::Launch;
use bus_schema::v1::{Reason, Script, SoftLimits, TerminalSize, Warning};
use tender_host::HostError;
use tender_host::cgroup::{Confinement, Limits};
use tender_host::gpu::COMPANION_DEVICES;
use tender_host::machine::Account;
use tender_launcher::{self as launcher, LaunchSpec, ProcessOptions};
use tender_runtime::trace::TRACEPARENT_VARIABLE;

use super::accounts::Accounts;
use super::visible_gpus;
use super::{agent_error, host_id};
use crate::core::Outcome;
use crate::{Config, TaskPolicy, network};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Enough for any real program, and few enough that a fork bomb leaves the machine usable.
const PIDS_PER_CPU: u64 = 1024;
const LEAST_PIDS: u64 = 4096;

pub(super) fn account(
    launch: &Launch,
    config: &Config,
    accounts: &mut Accounts,
) -> Result<Account, Outcome> {
    accounts.for_task(&config.run_as, launch).map_err(|problem| {
        let message = format!("the command never ran: on {}, {problem}", config.name);
        Outcome::NotRun { reason: Reason::AccountUnusable, message }
    })
}

pub(super) fn build(
    launch: Launch,
    config: &Config,
    account: Account,
) -> Result<LaunchSpec, Outcome> {
    let (allocation, agent) = (&launch.allocation, &config.name);
    let id = host_id(allocation.launch).map_err(|error| agent_error(agent, error))?;
    let Confinement { limits, gpu_minors, extra_devices } = confinement(&launch, config);
    Ok(LaunchSpec {
        env: environment(&launch, config, &account, &config.launcher.files(&id).sandbox),
        id,
        user: (!config.run_as.stays(&account)).then_some(account),
        limits,
        gpu_minors,
        options: options(&launch, &config.policy, extra_devices)
            .map_err(|it| agent_error(agent, it))?,
        workdir: launch.workdir.map(Into::into),
        argv: launch.command,
    })
}

pub(super) fn confinement(launch: &Launch, config: &Config) -> Confinement {
    let (allocation, reachable) = (&launch.allocation, visible_gpus::reachable(launch));
    let gpus = config.machine.gpus.iter().filter(|gpu| reachable.contains(&&gpu.uuid));
    let gpu_minors: Vec<_> = gpus.map(|gpu| gpu.minor).collect();
    let mut extra_devices = config.policy.extra_devices.clone();
    if !gpu_minors.is_empty() {
        extra_devices.extend(COMPANION_DEVICES.map(PathBuf::from));
    }
    let cpu_millis = allocation.resources.cpus.0;
    Confinement {
        limits: Limits {
            cpu_millis,
            mem_mib: allocation.resources.mem_mib,
            max_pids: (cpu_millis / 1000).saturating_mul(PIDS_PER_CPU).clamp(LEAST_PIDS, 1 << 20),
        },
        gpu_minors,
        extra_devices,
    }
}

fn options(
    launch: &Launch,
    policy: &TaskPolicy,
    extra_devices: Vec<PathBuf>,
) -> Result<ProcessOptions, HostError> {
    let process = &launch.process;
    let warning = process.warning.as_ref().zip(launch.allocation.time_limit);
    let neighbours = launch.neighbours.as_ref().map(|group| {
        host_id(group.id).map(|id| launcher::Neighbours { id, members: group.members })
    });
    Ok(ProcessOptions {
        umask: process.umask,
        soft_limits: process.soft_limits.map(host_limits).unwrap_or_default(),
        grace: launch.allocation.grace.into(),
        neighbours: neighbours.transpose()?,
        output: process.output.as_ref().map(Into::into),
        script: (process.script.clone()).map(|Script { path, text, mode, .. }| launcher::Script {
            path,
            text,
            mode,
        }),
        log_cap_bytes: Some(policy.log_cap_bytes),
        warning: warning.map(|(warning, limit)| host_warning(warning, limit)),
        stdin: process.stdin,
        live_output: process.live_output,
        pty: process.pty.map(host_size),
        extra_devices,
        locked_memory: policy.locked_memory,
        allow_new_privileges: policy.allow_new_privileges,
        container: None,
        time_limit: None,
        marks: Vec::new(),
        timed: false,
    })
}

fn host_limits(limits: SoftLimits) -> launcher::SoftLimits {
    let SoftLimits { open_files, processes, stack_bytes, core_bytes, .. } = limits;
    launcher::SoftLimits { open_files, processes, stack_bytes, core_bytes }
}

fn host_warning(warning: &Warning, limit: Seconds) -> launcher::Warning {
    let (before, limit) = (Duration::from(warning.before_secs), Duration::from(limit));
    // At the very start it would end a task that has had no time to catch it.
    let after = if before < limit { limit - before } else { limit / 2 };
    launcher::Warning { signal: warning.signal.number(), after }
}

pub(crate) fn host_size(size: TerminalSize) -> launcher::TerminalSize {
    launcher::TerminalSize { rows: size.rows, columns: size.columns }
}

/// A small base, then the task's own variables, then Tender's, each overriding those before.
fn environment(
    launch: &Launch,
    config: &Config,
    account: &Account,
    sandbox: &Path,
) -> BTreeMap<String, String> {
    let allocation = &launch.allocation;
    let base = [
        ("PATH", DEFAULT_PATH.to_owned()),
        ("HOME", account.home.display().to_string()),
        ("USER", account.name.clone()),
        ("LOGNAME", account.name.clone()),
    ];
    // Debian gives the hostname a loopback address, on which PyTorch's gloo would otherwise listen.
    let is_in_gang = launch.env.contains_key("TENDER_HOSTS");
    let interface = is_in_gang.then(|| network::interface_with(&config.machine.address)).flatten();
    let base = base.into_iter().chain(interface.map(|name| ("GLOO_SOCKET_IFNAME", name)));
    let ports: Vec<String> = allocation.ports.iter().map(u16::to_string).collect();
    let ours = [
        ("TENDER_TASK_ID", allocation.task.to_string()),
        ("TENDER_AGENT", config.name.to_string()),
        ("TENDER_PORTS", ports.join(",")),
        ("TENDER_SANDBOX", sandbox.display().to_string()),
    ];
    let trace = launch.traceparent.clone().map(|own| (TRACEPARENT_VARIABLE, own));
    let owned = |(name, value): (&str, String)| (name.to_owned(), value);
    let own = launch.env.clone();
    base.map(owned).chain(own).chain(ours.into_iter().chain(trace).map(owned)).collect()
}
