//! `scontrol show`.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::quote;
use bus_schema::v1::ListJobs;
use tender_cli::moments::now_ms;
use tender_cli::terminal::{print, printable};
use tender_client::Client;

use crate::getopt::Given;
use crate::ids::{ELEMENTS, Target};
use crate::listings::records::{self, Record};
use crate::listings::sinfo::{self, Node, Partition};
use crate::listings::squeue::{self, MIN_JOB_AGE_SECS};
use crate::site::Site;
use crate::units::{clock, date};
use crate::{batch, hostlist, variable};

pub async fn run(words: &[String], is_one_line: bool) -> Result<()> {
    let (first, rest) =
        words.split_first().context("say what to show, as in `scontrol show job 42`")?;
    let (what, name) = first
        .split_once('=')
        .map_or((&**first, rest.first().map(String::as_str)), |(a, b)| (a, Some(b)));
    let what = what.to_lowercase();
    let is = |entity: &str| what.len() > 2 && entity.starts_with(&what);
    if is("hostnames") || is("hostlistsorted") {
        let list = name
            .map(String::from)
            .or(variable("SLURM_JOB_NODELIST"))
            .or(variable("SLURM_NODELIST"));
        let mut hosts = hostlist::expand(&list.context("host list is empty")?)?;
        if what.ends_with("sorted") {
            hosts.sort_by_key(|host| {
                (
                    host.trim_end_matches(|it: char| it.is_ascii_digit()).to_owned(),
                    host.len(),
                    host.clone(),
                )
            });
        }
        return print(if is("hostnames") { hosts.join("\n") } else { hostlist::pack(&hosts) })
            .await;
    }
    if is("configuration") {
        return print(config(&Site::load()?)).await;
    }
    let client = &Client::from_env().await?;
    let entries: Vec<_> = if is("jobs") || is("jobid") {
        jobs(client, name).await?
    } else if is("nodes") || is("nodename") {
        let ((partitions, nodes), names) =
            (sinfo::partitions(client).await?, name.map(hostlist::expand).transpose()?);
        let is_named = |it: &&_| {
            names.as_ref().is_none_or(|names| names.iter().any(|name| name == Node::name(it)))
        };
        nodes.iter().map(|it| &**it).filter(is_named).map(|it| node(it, &partitions)).collect()
    } else if is("partitions") || is("partitionname") {
        let (partitions, _) = sinfo::partitions(client).await?;
        partitions
            .iter()
            .filter(|it| name.is_none_or(|name| name == it.name))
            .map(partition)
            .collect()
    } else {
        bail!(
            "Tender's scontrol shows jobs, nodes, partitions, config, hostnames and hostlist, but not {}",
            quote(&what)
        );
    };
    ensure!(
        !entries.is_empty() || name.is_none(),
        "Invalid {what} specified: {} is not found",
        quote(name.unwrap_or_default())
    );
    let (within, between) = if is_one_line { (" ", "\n") } else { ("\n   ", "\n\n") };
    let entry = |lines: &Vec<String>| {
        Vec::from_iter(lines.iter().map(|it| printable(it))).join(within) + between
    };
    print(entries.iter().map(entry).collect::<String>()).await
}

fn config(site: &Site) -> String {
    let settings = [
        ("ClusterName", site.cluster().into()),
        ("DefMemPerCPU", tender_cli::values::DEFAULT_MIB_PER_CPU.to_string()),
        ("KillWait", format!("{} sec", crate::request::GRACE.as_millis() / 1000)),
        ("MaxArraySize", bus_schema::limits::MAX_ARRAY_TASKS.min(ELEMENTS).to_string()),
        ("MinJobAge", format!("{MIN_JOB_AGE_SECS} sec")),
        ("MpiDefault", "pmi2".into()),
        ("SLURM_VERSION", crate::VERSION.into()),
    ];
    let lines: String = settings
        .iter()
        .map(|(name, value): &(_, String)| format!("{name:<23} = {value}\n"))
        .collect();
    format!("Configuration data as of {}\n{lines}", date(now_ms()))
}

async fn jobs(client: &Client, id: Option<&str>) -> Result<Vec<Vec<String>>> {
    let (targets, mut filter) = (Target::read_all(client, id.into_iter()).await?, ListJobs::new());
    filter.since_ms = id.is_none().then(|| now_ms().saturating_sub(MIN_JOB_AGE_SECS * 1000));
    filter.all = id.is_some();
    let jobs = records::jobs(client, filter, &targets, &Given::default()).await?;
    let mut rows = records::of(client, jobs, &targets, true).await?;
    records::explain(client, &mut rows).await;
    records::add_specs(client, &mut rows).await?;
    Ok(rows.iter().map(job).collect())
}

fn job(it: &Record) -> Vec<String> {
    let (row, time) = (&it.job, |ms: Option<u64>| ms.map_or("Unknown".into(), date));
    let or_null =
        |text: Option<String>| text.filter(|text| !text.is_empty()).unwrap_or("(null)".into());
    let array = it
        .index()
        .map(|index| format!(" ArrayJobId={} ArrayTaskId={index}", row.id))
        .unwrap_or_default();
    let requeue = it
        .spec
        .as_ref()
        .map(|spec| format!("Requeue={} ", u8::from(!spec.no_requeue)))
        .unwrap_or_default();
    let mut lines = vec![
        format!("JobId={}{array} JobName={}", it.raw_id(), row.name),
        format!(
            "UserId={} Priority={} Nice={} Account={} QOS={}",
            row.user,
            row.priority,
            row.priority.saturating_neg(),
            it.account(),
            it.qos()
        ),
        format!(
            "JobState={} Reason={} Dependency={}",
            it.state.1,
            it.reason(),
            squeue::dependencies(it)
        ),
        format!(
            "{requeue}BatchFlag={} ExitCode={}:{}",
            u8::from(it.label("script").is_some()),
            it.exit.0,
            it.exit.1
        ),
        format!(
            "RunTime={} TimeLimit={}",
            clock(it.elapsed_secs()),
            it.limit_secs().map_or("UNLIMITED".into(), clock)
        ),
        format!(
            "SubmitTime={} StartTime={} EndTime={}",
            date(row.submitted_at_ms),
            time(it.started_ms),
            time(squeue::end_ms(it))
        ),
        format!("Partition={}", it.partition()),
        format!("NodeList={}", or_null(Some(it.node_list()))),
        format!("NumNodes={} NumCPUs={} NumTasks={}", it.node_count(), it.cpus(), it.tasks()),
        format!("TRES={}", it.tres()),
        format!("MinMemoryNode={}", crate::units::size(row.resources.mem_mib)),
    ];
    lines.extend(it.nodes.first().map(|node| format!("BatchHost={node}")));
    lines.extend(it.label("comment").map(|comment| format!("Comment={comment}")));
    if let Some(spec) = &it.spec {
        lines.push(format!("Command={}", or_null(batch::command_of(spec))));
        lines.push(format!("WorkDir={}", or_null(spec.workdir.clone())));
        lines.extend(
            batch::files_of(spec, it)
                .into_iter()
                .flat_map(|[out, err]| [format!("StdErr={err}"), format!("StdOut={out}")]),
        );
    }
    lines
}

fn node(it: &Node, partitions: &[Partition]) -> Vec<String> {
    let (agent, (taken, cpus)) = (&it.agent, it.cpus());
    let own = partitions
        .iter()
        .filter(|partition| partition.nodes.iter().any(|node| node.name() == it.name()));
    let own: Vec<_> = own.map(|partition| partition.name.as_str()).collect();
    let reason = Some(it.reason())
        .filter(|reason| reason != "none")
        .map(|reason| format!("Reason={reason}"));
    let lines = [
        format!("NodeName={}", agent.name),
        format!("CPUAlloc={taken} CPUTot={cpus}"),
        format!("AvailableFeatures={}", it.features),
        format!("Gres={}", it.gres()),
        format!("NodeAddr={} NodeHostName={}", agent.address, agent.hostname),
        format!("RealMemory={} AllocMem={}", agent.total.mem_mib, agent.used.mem_mib),
        format!("State={} TmpDisk={}", it.state().1.to_uppercase(), agent.total.disk_mib),
        format!("Partitions={}", own.join(",")),
    ];
    lines.into_iter().chain(reason).collect()
}

fn partition(it: &Partition) -> Vec<String> {
    let (names, cpus): (Vec<_>, Vec<_>) =
        it.nodes.iter().map(|node| (node.name(), node.cpus().1)).unzip();
    vec![
        format!("PartitionName={}", it.name),
        format!("Default={}", if it.is_default { "YES" } else { "NO" }),
        format!(
            "DefaultTime={} MaxNodes=UNLIMITED MaxTime=UNLIMITED",
            it.time.as_deref().unwrap_or("NONE")
        ),
        format!("Nodes={}", hostlist::pack(&names)),
        format!("State=UP TotalCPUs={} TotalNodes={}", cpus.iter().sum::<u64>(), names.len()),
    ]
}
