//! The command of a job from `sbatch`. It runs on the job's first node, sets what was not known before the
//! job started, opens the job's files, and becomes the script.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bus_schema::quote;
use bus_schema::v1::{JobId, JobSpec};
use nix::unistd::{self, Uid, User};
use tender_cli::moments::now_ms;
use tender_cli::terminal::say;
use tender_host::open_for_output;

use crate::getopt::{FirstWord, Given};
use crate::listings::records::{Part, Record};
use crate::pattern::Names;
use crate::request::export::Variables;
use crate::request::options;
use crate::{hostlist, ids, srun, units, variable};

/// The agent's own program, wherever that is installed.
pub const PROGRAM: &str = "/proc/self/exe";
pub const COMMAND: &str = "slurm-batch";
const LOGIN_PATIENCE: Duration = Duration::from_secs(120);

/// What every process of a job that has started is told.
pub fn job_variables(id: u128, nodes: &[impl AsRef<str>]) -> Variables {
    let named = [
        ("SLURM_JOB_ID", id.to_string()),
        ("SLURM_JOBID", id.to_string()),
        ("SLURM_JOB_NODELIST", hostlist::pack(nodes)),
        ("SLURM_NODELIST", hostlist::pack(nodes)),
        ("SLURM_JOB_UID", unistd::getuid().to_string()),
        ("SLURM_JOB_GID", unistd::getgid().to_string()),
    ];
    let user = variable("USER").map(|user| ("SLURM_JOB_USER", user));
    named.into_iter().chain(user).map(|(name, value)| (name.into(), value)).collect()
}

fn told<T: std::str::FromStr>(name: &str) -> Result<T> {
    let value = variable(name).and_then(|value| value.parse().ok());
    value.with_context(|| format!("{name} is not set, so this is no job from sbatch"))
}

pub async fn run(words: &[String]) -> Result<u8> {
    let given = Given::read(&options::of("sbatch"), words, FirstWord::BeginsCommand)?;
    let (script, arguments) = given.words.split_first().context("there is no script")?;
    let (job, node): (JobId, String) = (told("TENDER_JOB_ID")?, told("TENDER_AGENT")?);
    let index =
        variable("SLURM_ARRAY_TASK_COUNT").map(|_| told("TENDER_TASK_INDEX")).transpose()?;
    let id = index.map_or(job.0.into(), |index| ids::element_id(job, index));
    let restarts = told::<u32>("TENDER_ATTEMPT")?.saturating_sub(1);

    let nodes = variable("TENDER_AGENTS").unwrap_or(node.clone());
    let mut env = job_variables(id, &nodes.split(',').collect::<Vec<_>>());
    let mut set =
        |name: &str, value: &dyn ToString| drop(env.insert(name.into(), value.to_string()));
    for name in ["SLURM_NODEID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS"] {
        set(name, &0);
    }
    set("SLURMD_NODENAME", &node);
    set("SLURM_TASK_PID", &std::process::id());
    set("SLURM_JOB_START_TIME", &(now_ms() / 1000));
    if let Some(limit) = given.parsed("time", units::limit)?.flatten() {
        set("SLURM_JOB_END_TIME", &((now_ms() + limit.as_millis()) / 1000));
    }
    if let Some(index) = index {
        set("SLURM_ARRAY_JOB_ID", &job);
        set("SLURM_ARRAY_TASK_ID", &index);
    }
    if restarts > 0 {
        set("SLURM_RESTART_COUNT", &restarts);
    }
    variable("CUDA_VISIBLE_DEVICES").inspect(|gpus| set("SLURM_JOB_GPUS", gpus));
    // The default is for one process that has all of the node's CPUs, and the script may start many.
    if variable("SLURM_NTASKS").is_some()
        && variable("OMP_NUM_THREADS") == variable("TENDER_THREADS")
    {
        let threads = variable("SLURM_CPUS_PER_TASK").unwrap_or("1".into());
        set("OMP_NUM_THREADS", &threads);
        set("TENDER_THREADS", &threads);
    }

    let (name, user) =
        (variable("SLURM_JOB_NAME").unwrap_or_default(), variable("USER").unwrap_or_default());
    let names = Names {
        job: id,
        array: job.0,
        index,
        name: &name,
        user: &user,
        node: &node,
        node_number: 0,
        step: None,
        task: 0,
    };
    let mut command = Command::new(script);
    if given.has("container-image") {
        command = Command::new(PROGRAM);
        command.arg0("srun").args(srun::image::options_for_script(&given)).arg(script);
    }
    if let Some(replaced) = given.get("get-user-env") {
        let is_wanted = |name: &OsString| name == replaced || std::env::var_os(name).is_none();
        command.envs(login_environment().await?.into_iter().filter(|(name, _)| is_wanted(name)));
    }
    // What an earlier attempt wrote is kept.
    let truncates = variable("SLURM_OPEN_MODE").map_or(restarts == 0, |mode| mode == "t");
    let [stdin, stdout, stderr] = open_files(&given, &names, truncates).await?;
    let error = command.args(arguments).envs(env).stdin(stdin).stdout(stdout).stderr(stderr).exec();
    Err(error).context("cannot run the script: check the interpreter in its #! line")
}

/// What `sbatch` has told this command. `--comment` is where the script was.
fn options_of(spec: &JobSpec) -> Option<Given> {
    let words = spec.command.strip_prefix(&[PROGRAM, COMMAND].map(String::from))?;
    Given::read(&options::of("sbatch"), words, FirstWord::BeginsCommand).ok()
}

pub fn command_of(spec: &JobSpec) -> Option<String> {
    options_of(spec)?.get("comment").map(String::from)
}

/// Those of stdout and stderr.
pub fn files_of(spec: &JobSpec, record: &Record) -> Option<[String; 2]> {
    let (given, job) = (options_of(spec)?, &record.job);
    let index = if let Part::Element(index) = record.part { Some(index) } else { None };
    let names = Names {
        job: index.map_or(job.id.0.into(), |index| ids::element_id(job.id, index)),
        array: job.id.0,
        index,
        name: &job.name,
        user: job.user.as_str(),
        node: record.nodes.first().map_or("%N", |node| node.as_str()),
        node_number: 0,
        step: None,
        task: 0,
    };
    let folder = spec.workdir.as_ref()?;
    Some(output_patterns(&given, job.array).map(|it| {
        match index.is_none() && job.array {
            true => crate::request::within(folder, it),
            false => crate::request::within(folder, &names.fill(it)),
        }
        .display()
        .to_string()
    }))
}

fn output_patterns(given: &Given, is_array: bool) -> [&str; 2] {
    let default = if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    let output = given.get("output").unwrap_or(default);
    [output, given.get("error").unwrap_or(output)]
}

async fn open_files(given: &Given, names: &Names<'_>, truncates: bool) -> Result<[File; 3]> {
    let path_of = |pattern: &str| match pattern {
        "none" => Ok("/dev/null".into()),
        _ => crate::request::absolute(&names.fill(pattern)),
    };
    let cannot = |path: &str| format!("cannot open {}", quote(path));
    let input = path_of(given.get("input").unwrap_or("none"))?;
    let [output, error] = output_patterns(given, names.index.is_some()).map(path_of);
    let (output, error) = (output?, error?);
    let open =
        |path: &String| open_for_output(Path::new(path), truncates).with_context(|| cannot(path));
    let files =
        [File::open(&input).with_context(|| cannot(&input))?, open(&output)?, open(&error)?];
    // This is all that `tender logs` and `tender why` can show.
    let also = if error == output { String::new() } else { format!(" and {}", quote(&error)) };
    say(format!("the output is in {}{also}", quote(&output))).await;
    Ok(files)
}

/// What the user's shell has after a login on this machine.
async fn login_environment() -> Result<Vec<(OsString, OsString)>> {
    let user = User::from_uid(Uid::current())?.context("this account has no entry in passwd")?;
    let has_shell = !["nologin", "false"].iter().any(|name| user.shell.ends_with(name));
    let mut shell =
        tokio::process::Command::new(if has_shell { &user.shell } else { Path::new("/bin/sh") });
    // A leading dash makes it a login shell.
    let name = format!("-{}", user.shell.file_name().unwrap_or_default().display());
    shell
        .arg0(name)
        .args(["-c", "printf '\\0'; exec env -0"])
        .stdin(Stdio::null())
        .kill_on_drop(true);
    shell.env_clear().envs(
        ["HOME", "USER", "LOGNAME", "PATH"].into_iter().filter_map(|it| Some((it, variable(it)?))),
    );
    let output =
        tokio::time::timeout(LOGIN_PATIENCE, shell.env("SHELL", &user.shell).output()).await;
    let output = output.context("a login takes too long").and_then(|output| Ok(output?));
    let output = output.context("cannot get the variables of a login")?;
    ensure!(output.status.success(), "a login failed: {}", String::from_utf8_lossy(&output.stderr));
    let pair = |entry: &[u8]| {
        let (name, value) = entry.split_at(entry.iter().position(|&byte| byte == b'=')?);
        Some((OsString::from_vec(name.into()), OsString::from_vec(value[1..].into())))
    };
    // Before the first NUL comes whatever the login printed.
    Ok(output.stdout.split(|&byte| byte == 0).skip(1).filter_map(pair).collect())
}
