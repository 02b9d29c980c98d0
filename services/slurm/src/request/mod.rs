//! Turns the options of `sbatch`, `srun` or `salloc` into a job.

pub mod export;
pub mod header;
pub mod options;
mod order;
pub mod place;
pub mod shape;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bus_schema::v1::{JobId, JobSpec};
use bus_schema::{Array, Milli, Resources, Seconds, quote};
use tender_cli::inherited;
use tender_cli::terminal::say;
use tender_cli::whole_machine::{self, Whole};
use tender_client::Client;

use self::export::Variables;
use self::place::Placer;
use self::shape::Asked;
use crate::getopt::Given;
use crate::hostlist::pack_counts;
use crate::site::Site;
use crate::{ids, units};

pub const PARTITION_LABEL: &str = "slurm.partition";
/// Slurm's default for the time between SIGTERM and SIGKILL.
pub const GRACE: Seconds = Seconds::new(30);

pub fn label(name: &str) -> String {
    format!("slurm.{name}")
}

/// The job lacks its command, and its `env` has only the `SLURM_*` that are known before it starts.
pub async fn job(client: &Client, given: &Given, default_name: &str) -> Result<JobSpec> {
    let (site, asked) = (Site::load()?, Asked::read(given)?);
    let mut spec = JobSpec::new(Vec::new(), Resources::default());
    let name = given.get("job-name").unwrap_or(default_name);
    spec.name = Some(name.chars().take(128).collect());
    spec.workdir = Some(absolute(given.get("chdir").unwrap_or("."))?);
    (spec.umask, spec.soft_limits) = (Some(inherited::umask()), Some(inherited::soft_limits()?));
    spec.grace_secs = Some(GRACE);
    spec.time_limit_secs = given.parsed("time", units::limit)?.flatten();
    spec.begin_at_ms = given.parsed("begin", |text| units::moment(text, true))?;
    spec.held = given.has("hold");
    spec.no_requeue =
        given.last_of(&["requeue", "no-requeue"]).is_some_and(|it| it.0 == "no-requeue");
    spec.array = given.parsed("array", array)?;
    let nice = |text: &str| Ok(if text.is_empty() { 100 } else { text.parse::<i32>()? });
    spec.priority = given.parsed("nice", nice)?.unwrap_or(0).saturating_neg();
    if let Some(text) = given.get("dependency") {
        let added = order::add_dependencies(client, text, &mut spec).await;
        added.with_context(|| format!("Job dependency problem in {}", quote(text)))?;
    }
    if let Some(cluster) = given.list("clusters").find(|it| !["all", site.cluster()].contains(it)) {
        anyhow::bail!(
            "--clusters names {}, and this cluster is {}",
            quote(cluster),
            site.cluster()
        );
    }
    spec.labels.insert(label("cluster"), site.cluster().into());
    for name in ["comment", "constraint", "wckey"] {
        spec.labels.extend(given.get(name).map(|value| (label(name), value.into())));
    }

    let mut placer = Placer::new(client, &site);
    let named_nodes = placer.place(given, &asked, &mut spec).await?;
    let layout = placer.size(&asked, named_nodes, &mut spec).await?;
    if layout.len() > 1 {
        ensure!(
            spec.array.is_none(),
            "Tender does not support an --array of jobs on several nodes: submit a job for each index"
        );
        (spec.gang, spec.spread, spec.once) = (Some(layout.len() as u32), true, true);
    }
    if given.has("exclusive") || spec.resources.mem_mib == 0 {
        let whole = if given.has("exclusive") { Whole::Machine } else { Whole::Memory };
        spec.resources.mem_mib = asked.memory.map_or(1, |_| spec.resources.mem_mib.max(1));
        whole_machine::take(client, whole, &mut spec).await?;
    }
    spec.warning = given.parsed("signal", order::warning)?;
    if let Some((warning, limit)) = spec.warning.as_mut().zip(spec.time_limit_secs)
        && warning.before_secs >= limit
    {
        // It goes once a process handles it, so almost as early as Slurm would send it.
        warning.before_secs = Seconds::from_millis(limit.as_millis() - 1);
    }
    spec.labels.insert(label("tasks"), layout.iter().sum::<u32>().to_string());
    spec.env = variables(given, &asked, &spec, &layout, &site)?;
    let account = match (spec.labels.get(&label("account")), &spec.role) {
        (Some(name), _) => name.clone(),
        (_, Some(role)) => role.to_string(),
        _ => client.whoami().await?.default_role.to_string(),
    };
    spec.env.insert("SLURM_JOB_ACCOUNT".into(), account);
    Ok(spec)
}

pub async fn submit(client: &Client, spec: JobSpec) -> Result<JobId> {
    let reply = client.submit_with_warnings(spec).await.context("Batch job submission failed")?;
    for warning in reply.warnings {
        say(warning.message).await;
    }
    Ok(reply.body.id)
}

/// No shell expands a `~` in a header, and it would become a folder's name.
pub fn within(folder: &str, path: &str) -> PathBuf {
    let at_home = inherited::split_home(path).map(|(home, rest)| home + rest);
    Path::new(folder).join(at_home.as_deref().unwrap_or(path))
}

pub fn absolute(path: &str) -> Result<String> {
    let whole = std::path::absolute(within("", path))
        .with_context(|| format!("cannot tell where {} is", quote(path)))?;
    whole.into_os_string().into_string().map_err(|path| anyhow::anyhow!("{path:?} is not UTF-8"))
}

fn array(text: &str) -> Result<Array> {
    let array: Array = text.replace(['[', ']'], "").parse()?;
    let highest = array.indexes().skipping(array.indexes().len() - 1).next().unwrap_or(0);
    ensure!(u64::from(highest) < ids::ELEMENTS, "an index is below {}", ids::ELEMENTS);
    Ok(array)
}

fn variables(
    given: &Given,
    asked: &Asked,
    spec: &JobSpec,
    layout: &[u32],
    site: &Site,
) -> Result<Variables> {
    let whole = |amount: Milli| (amount.0 / Milli::ONE.0) as u32;
    let (nodes, cpus, gpus) =
        (layout.len(), whole(spec.resources.cpus), whole(spec.resources.gpus));
    let has_tasks = asked.tasks.or(asked.tasks_per_node).is_some();
    // With no tasks named, `mpirun` may start one on each CPU.
    let slots = vec![(cpus / asked.cpus_per_task.unwrap_or(1)).max(1); nodes];
    let host = nix::unistd::gethostname().context("cannot read the hostname")?;
    let mut env = Vec::from([
        ("CLUSTER_NAME", site.cluster().into()),
        ("SUBMIT_DIR", absolute(".")?),
        ("SUBMIT_HOST", host.to_string_lossy().into()),
        ("JOB_NAME", spec.name.clone().unwrap_or_default()),
        ("NNODES", nodes.to_string()),
        ("JOB_NUM_NODES", nodes.to_string()),
        ("TASKS_PER_NODE", pack_counts(if has_tasks { layout } else { &slots })),
        ("JOB_CPUS_PER_NODE", pack_counts(&vec![cpus; nodes])),
        ("CPUS_ON_NODE", cpus.to_string()),
    ]);
    let tasks = layout.iter().sum::<u32>().to_string();
    env.extend(
        ["NTASKS", "NPROCS"].into_iter().filter(|_| has_tasks).map(|name| (name, tasks.clone())),
    );
    env.extend((gpus > 0).then(|| ("GPUS_ON_NODE", gpus.to_string())));
    for (name, kind) in [("JOB_PARTITION", "partition"), ("JOB_QOS", "qos")] {
        env.extend(spec.labels.get(&label(kind)).map(|value| (name, value.clone())));
    }
    for (name, option) in [
        ("NTASKS_PER_NODE", "ntasks-per-node"),
        ("NTASKS_PER_GPU", "ntasks-per-gpu"),
        ("CPUS_PER_TASK", "cpus-per-task"),
        ("CPUS_PER_GPU", "cpus-per-gpu"),
        ("GPUS", "gpus"),
        ("GPUS_PER_NODE", "gpus-per-node"),
        ("GPUS_PER_TASK", "gpus-per-task"),
        ("GPU_BIND", "gpu-bind"),
        ("JOB_DEPENDENCY", "dependency"),
        ("DISTRIBUTION", "distribution"),
    ] {
        env.extend(given.get(option).map(|value| (name, value.into())));
    }
    env.extend(asked.overcommits.then(|| ("OVERCOMMIT", "1".into())));
    let (memory, mib) = match asked.memory {
        Some(("mem-per-cpu", mib)) => ("MEM_PER_CPU", mib),
        Some(("mem-per-gpu", mib)) => ("MEM_PER_GPU", mib),
        None if !given.has("exclusive") => ("MEM_PER_CPU", tender_cli::values::DEFAULT_MIB_PER_CPU),
        _ => ("MEM_PER_NODE", spec.resources.mem_mib),
    };
    env.push((memory, mib.to_string()));
    if let Some(indexes) = spec.array.as_ref().map(Array::indexes) {
        let nth = |place| indexes.skipping(place).next().unwrap_or(0);
        let (first, last, count) = (nth(0), nth(indexes.len() - 1), indexes.len());
        let step = if indexes.parts() == 1 && count > 1 { nth(1) - first } else { 1 };
        env.extend([
            ("ARRAY_TASK_COUNT", count.to_string()),
            ("ARRAY_TASK_MIN", first.to_string()),
            ("ARRAY_TASK_MAX", last.to_string()),
            ("ARRAY_TASK_STEP", step.to_string()),
        ]);
    }
    Ok(env.into_iter().map(|(name, value)| (format!("SLURM_{name}"), value)).collect())
}
