//! Turns a launch into what the launcher runs: its account, environment, limits and devices.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use bus_schema::internal::{Launch, in_job};
use bus_schema::v1::Reason;
use tender_host::cgroup::{Confinement, Limits};
use tender_host::gpu::{COMPANION_DEVICES, Slice};
use tender_host::machine::Account;
use tender_launcher::{self as launcher, AllocationSpec, LaunchSpec};
use tender_runtime::trace::TRACEPARENT_VARIABLE;

use super::accounts::Accounts;
use super::visible_gpus;
use super::{agent_error, host_id};
use crate::core::{Outcome, part_of_gpu};
use crate::{Config, job_socket, network};

pub(super) const DEFAULT_PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Enough for any real program, and few enough that a fork bomb leaves the machine usable.
const PIDS_PER_CPU: u64 = 1024;
const LEAST_PIDS: u64 = 4096;
/// What CUDA takes for each process, which frameworks leave out of their limits.
const CUDA_CONTEXT_MIB: u64 = 640;
const INTERFACE: &str = "TENDER_INTERFACE";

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

/// The time limit and what depends on the present launcher are added when it is handed over.
pub(super) fn build(
    mut launch: Launch,
    config: &Config,
    account: Account,
) -> Result<LaunchSpec, Outcome> {
    let host_id = |launch| host_id(launch).map_err(|error| agent_error(&config.name, error));
    let id = host_id(launch.allocation.launch)?;
    let mut neighbours = None;
    if let Some(group) = &launch.neighbours {
        neighbours = Some(launcher::Neighbours { id: host_id(group.id)?, members: group.members });
    }
    complete_environment(&mut launch, config, &account, &config.launcher.files(&id).sandbox);
    // The image has been pulled by now, so the launcher need not hold its password.
    launch.process.registry_auth = None;
    let allocation = AllocationSpec {
        user: (!config.run_as.stays(&account)).then_some(account),
        grace: launch.allocation.grace.into(),
        neighbours,
        series: series(&launch),
        // It has that variable if it is in a gang, and the address is this machine's own.
        address: (config.machine.address.parse().ok()).filter(|it: &Ipv4Addr| {
            !it.is_loopback() && launch.process.env.contains_key(INTERFACE)
        }),
        log_cap_bytes: Some(config.policy.log_cap_bytes),
        locked_memory: config.policy.locked_memory,
        allow_new_privileges: config.policy.allow_new_privileges,
        ..AllocationSpec::new(id, confinement(&launch, config))
    };
    Ok(LaunchSpec { allocation, process: launch.process })
}

/// A job's tasks are one series, and so are a framework's. Nothing is gained for one that waits for a
/// person or starts CUDA.
fn series(Launch { allocation, process, .. }: &Launch) -> Option<String> {
    let is_plain = allocation.gpus.is_empty() && !process.stdin && process.pty.is_none();
    let job = allocation.labels.get("job").filter(|_| allocation.framework.is_batch());
    is_plain.then(|| format!("{} {}", allocation.framework, job.map_or("", String::as_str)))
}

fn confinement(launch: &Launch, config: &Config) -> Confinement {
    let allocation = &launch.allocation;
    let reachable = visible_gpus::reachable(launch, &config.machine);
    let gpu_minors: Vec<_> = reachable.iter().map(|gpu| gpu.minor).collect();
    let own = || allocation.gpus.iter().filter_map(|uuid| config.gpus.find(uuid));
    let mut extra_devices = config.policy.extra_devices.clone();
    if !gpu_minors.is_empty() {
        extra_devices.extend(COMPANION_DEVICES.map(PathBuf::from));
    }
    extra_devices.extend(own().flat_map(|gpu| &gpu.slice).flat_map(Slice::nodes));
    let cpu_millis = allocation.resources.cpus.0;
    Confinement {
        limits: Limits {
            cpu_millis,
            mem_mib: allocation.resources.mem_mib,
            max_pids: (cpu_millis / 1000).saturating_mul(PIDS_PER_CPU).clamp(LEAST_PIDS, 1 << 20),
        },
        gpu_minors,
        extra_devices,
        pinned_near: config
            .pins_tasks
            .then(|| own().flat_map(|it| it.numa_nodes.clone()).collect()),
    }
}

/// A small base, then the task's own variables, then Tender's, each overriding those before.
fn complete_environment(launch: &mut Launch, config: &Config, account: &Account, sandbox: &Path) {
    let allocation = &launch.allocation;
    let base = [
        ("PATH", DEFAULT_PATH.to_owned()),
        ("HOME", account.home.display().to_string()),
        ("USER", account.name.clone()),
        ("LOGNAME", account.name.clone()),
    ];
    // Debian gives the hostname a loopback address, on which PyTorch's gloo would otherwise listen.
    let is_in_gang = launch.process.env.contains_key("TENDER_HOSTS");
    let interface = is_in_gang.then(|| network::interface_with(&config.machine.address)).flatten();
    let base = base.into_iter().chain(interface.clone().map(|name| ("GLOO_SOCKET_IFNAME", name)));
    let part = part_of_gpu(&config.machine, allocation);
    let base =
        base.chain(part.into_iter().flat_map(|(_, size, part)| gpu_memory_limits(size, part)));
    let ports: Vec<String> = allocation.ports.iter().map(u16::to_string).collect();
    let ours = [
        ("TENDER_TASK_ID", allocation.task.to_string()),
        ("TENDER_AGENT", config.name.to_string()),
        ("TENDER_PORTS", ports.join(",")),
        ("TENDER_SANDBOX", sandbox.display().to_string()),
    ];
    let of_a_job = [
        (in_job::SOCKET_VARIABLE, job_socket::path(&config.launcher).display().to_string()),
        (in_job::USER_VARIABLE, allocation.owner.to_string()),
    ];
    let ours = (ours.into_iter().chain(interface.map(|name| (INTERFACE, name))))
        .chain(of_a_job.into_iter().filter(|_| allocation.framework.is_batch()));
    let trace = launch.traceparent.clone().map(|own| (TRACEPARENT_VARIABLE, own));
    for (name, value) in base {
        launch.process.env.entry(name.into()).or_insert(value);
    }
    launch.process.env.extend(ours.chain(trace).map(|(name, value)| (name.into(), value)));
}

/// Left alone, JAX takes three quarters of a GPU as it starts, and TensorFlow all of it.
fn gpu_memory_limits(size_mib: u64, part_mib: u64) -> [(&'static str, String); 5] {
    let usable = part_mib.saturating_sub(CUDA_CONTEXT_MIB).max(part_mib / 2).max(1);
    let fraction = format!("{:.4}", usable as f64 / size_mib as f64);
    [
        ("TENDER_GPU_MEM_MIB", part_mib.to_string()),
        ("TENDER_GPU_MEM_FRACTION", fraction.clone()),
        ("XLA_PYTHON_CLIENT_MEM_FRACTION", fraction),
        ("TF_FORCE_GPU_ALLOW_GROWTH", "true".into()),
        ("CUPY_GPU_MEMORY_LIMIT", (usable << 20).to_string()),
    ]
}
