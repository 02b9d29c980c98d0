//! What a job takes from the process that submits it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bus_schema::v1::{JobSpec, SoftLimits};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{self, Mode};
use nix::unistd::{Uid, User};

use crate::terminal::say;

/// These describe the submitter's machine, login or job, and are untrue or useless where the task runs.
/// A final `*` stands for any ending.
#[rustfmt::skip]
const LOCAL: &[&str] = &[
    // The cluster's credentials
    "NATS_*",
    // The machine
    "HOST", "HOSTNAME", "TEMP", "TEMPDIR", "TMP", "TMPDIR",
    "GPU_DEVICE_ORDINAL", "NVIDIA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
    // The login
    "LOGNAME", "MAIL", "SUDO_*", "USER", "USERNAME",
    "SSH_*", "GPG_AGENT_INFO", "GPG_TTY", "STY", "TMUX", "TMUX_PANE", "VSCODE_IPC_*",
    "DBUS_*", "DISPLAY", "SESSION_MANAGER", "WAYLAND_DISPLAY", "WINDOWID", "XAUTHORITY",
    "XDG_RUNTIME_DIR", "XDG_SEAT*", "XDG_SESSION_*", "XDG_VTNR",
    "INVOCATION_ID", "JOURNAL_STREAM", "LISTEN_FD*", "LISTEN_PID", "NOTIFY_SOCKET", "SYSTEMD_EXEC_PID",
    // The job of another scheduler or launcher
    "LSB_*", "OMPI_COMM_WORLD_*", "PBS_*", "PMI_*", "PMIX_NAMESPACE", "PMIX_RANK", "PMIX_SERVER_*",
    "SLURM_*", "SLURMD_*", "SRUN_*", "TORCHELASTIC_*",
];
/// These describe a job too, but people also set them by hand.
#[rustfmt::skip]
const OF_A_RANK: &[&str] = &[
    "GLOO_SOCKET_IFNAME", "GROUP_RANK", "GROUP_WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE",
    "MASTER_ADDR", "MASTER_PORT",
    "NNODES", "NODE_RANK", "PET_*", "RANK", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE", "WORLD_SIZE",
];
const SIGNS_OF_A_JOB: [&str; 4] =
    ["TENDER_TASK_ID", "TENDER_JOB_ID", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"];

fn is_among(patterns: &[&str], name: &str) -> bool {
    patterns
        .iter()
        .any(|it| it.strip_suffix('*').map_or(*it == name, |start| name.starts_with(start)))
}

/// Our variables, less those that Tender has set for the task that we are in.
pub async fn own_environment() -> BTreeMap<String, String> {
    let mut env = BTreeMap::new();
    for (name, value) in std::env::vars_os() {
        match (name.to_str(), value.to_str()) {
            (Some(name), Some(value)) => drop(env.insert(name.to_owned(), value.to_owned())),
            _ => {
                say(format!("the variable {name:?} is not UTF-8, so the job does not get it")).await
            }
        }
    }
    // Inside a job this is that job's default, which must not hold back a job with more CPUs.
    if env.get("OMP_NUM_THREADS") == env.get("TENDER_THREADS").or(env.get("TENDER_CPUS")) {
        env.remove("OMP_NUM_THREADS");
    }
    if env.get("GLOO_SOCKET_IFNAME") == env.get("TENDER_INTERFACE") {
        env.remove("GLOO_SOCKET_IFNAME");
    }
    // These hold for that job's part of a GPU.
    if env.remove("TENDER_GPU_MEM_MIB").is_some() {
        let limits =
            ["TENDER_GPU_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "CUPY_GPU_MEMORY_LIMIT"];
        env.retain(|name, _| !limits.contains(&name.as_str()));
    }
    let of_gang =
        |name: &str| name.starts_with("TENDER_") && is_among(JobSpec::GANG_VARIABLES, name);
    env.retain(|name, _| !is_among(JobSpec::VARIABLES, name) && !of_gang(name));
    env
}

/// Those of [`own_environment`] that hold on another machine too.
pub async fn portable_environment() -> BTreeMap<String, String> {
    let mut env = own_environment().await;
    env.retain(|name, _| !is_among(LOCAL, name));
    // The agent gives the home of the account that the task runs as, unless another was chosen.
    if let Ok(Some(own)) = User::from_uid(Uid::current())
        && env.get("HOME").is_some_and(|home| own.dir == **home)
    {
        env.remove("HOME");
    }
    // A ticket that is a file here is not one there.
    env.retain(|name, value| {
        name != "KRB5CCNAME" || !(value.contains("/tmp/") || value.contains("/run/"))
    });
    env
}

/// `named` are the variables that the job sets anyway.
pub async fn environment(named: &[(String, String)]) -> BTreeMap<String, String> {
    let mut env = portable_environment().await;
    let ranks = env.extract_if(.., |name, _| is_among(OF_A_RANK, name)).map(|(name, _)| name);
    let left_out: Vec<_> = ranks.filter(|name| named.iter().all(|(own, _)| own != name)).collect();
    if !left_out.is_empty() && SIGNS_OF_A_JOB.iter().all(|name| std::env::var_os(name).is_none()) {
        let names = left_out.join(", ");
        say(format!("a job does not inherit {names}, which may describe another job: use --env"))
            .await;
    }
    env
}

pub fn soft_limits() -> Result<SoftLimits> {
    let soft = |resource| {
        let limits = getrlimit(resource).with_context(|| format!("cannot read {resource:?}"));
        limits.map(|(soft, _)| Some(soft))
    };
    let mut limits = SoftLimits::new();
    limits.open_files = soft(Resource::RLIMIT_NOFILE)?;
    limits.processes = soft(Resource::RLIMIT_NPROC)?;
    limits.stack_bytes = soft(Resource::RLIMIT_STACK)?;
    limits.core_bytes = soft(Resource::RLIMIT_CORE)?;
    Ok(limits)
}

/// If `path` starts with `~`, the home folder and the rest. No shell expands it in a job file, or
/// in `--output=~/log`.
pub fn split_home(path: &str) -> Option<(String, &str)> {
    let rest = path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
    Some((std::env::home_dir()?.into_os_string().into_string().ok()?, rest))
}

/// It can be read only by setting it.
pub fn umask() -> u32 {
    let own = stat::umask(Mode::S_IRWXG | Mode::S_IRWXO);
    stat::umask(own);
    own.bits()
}
