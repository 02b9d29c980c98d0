//! `sacct`.

use anyhow::{Result, ensure};
use bus_schema::v1::ListJobs;
use serde_json::json;
use tender_cli::terminal::{print, printable_json};
use tender_client::Client;

use super::format::{Field, Table};
use super::records::{self, Part, Record, State};
use crate::getopt::{FirstWord, Given};
use crate::ids::Target;
use crate::units::{self, clock, date, size};

#[rustfmt::skip]
const OPTIONS: &[&str] = &[
    "A account accounts=", "L allclusters", "X allocations", "a allusers", "array", "b brief", "M clusters cluster=", "delimiter=",
    "D duplicates", "E endtime=", "o format fields=", "e helpformat", "j jobs job=", "json?", "local", "l long", "name=",
    "noconvert", "n noheader", "N nodelist=", "p parsable", "P parsable2", "r partition=", "q qos=", "S starttime=", "s state=",
    "T truncate", "units=", "u user uid=", "v verbose", "h help",
];
const USUAL: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const LONG: &str = "JobID,JobIDRaw,JobName,Partition,MaxRSS,NTasks,AllocCPUS,Elapsed,State,ExitCode,ReqMem,AllocTRES";

/// Slurm leaves these out of the rows of steps.
fn of_job(it: &Record, text: impl ToString) -> String {
    if it.is_batch_step { String::new() } else { text.to_string() }
}

fn allocated(it: &Record) -> u64 {
    if it.started_ms.is_some() { it.cpus() } else { 0 }
}

fn time(ms: Option<u64>) -> String {
    ms.map_or("Unknown".into(), date)
}

fn cpu_time(it: &Record) -> String {
    match it.cpu_time.as_millis() {
        ms @ 1..3_600_000 => format!("{:02}:{:02}.{:03}", ms / 60_000, ms / 1000 % 60, ms % 1000),
        ms => clock(ms / 1000),
    }
}

fn peak(it: &Record) -> String {
    if it.is_batch_step && it.state.is_final() {
        format!("{}K", it.peak_mem_mib * 1024)
    } else {
        String::new()
    }
}

fn waited(it: &Record) -> String {
    let start = it.started_ms.or(it.ended_ms).unwrap_or_else(tender_cli::moments::now_ms);
    of_job(it, clock(start.saturating_sub(it.job.submitted_at_ms) / 1000))
}

#[rustfmt::skip]
pub const FIELDS: &[Field<Record>] = &[
    Field::accounting("Account", 10, |it| it.account().into()),
    Field::accounting("AllocCPUS", 10, |it| allocated(it).to_string()),
    Field::accounting("AllocNodes", 10, |it| it.node_count().to_string()),
    Field::accounting("AllocTRES", 10, |it| if it.started_ms.is_some() { it.tres() } else { String::new() }),
    Field::accounting("Cluster", 10, |it| it.label("cluster").unwrap_or("tender").into()),
    Field::accounting("Comment", 14, |it| of_job(it, it.label("comment").unwrap_or_default())),
    Field::accounting("Constraints", 19, |it| of_job(it, it.label("constraint").unwrap_or_default())),
    Field::accounting("CPUTime", 10, |it| clock(it.elapsed_secs() * allocated(it))),
    Field::accounting("CPUTimeRAW", 10, |it| (it.elapsed_secs() * allocated(it)).to_string()),
    Field::accounting("Elapsed", 10, |it| clock(it.elapsed_secs())),
    Field::accounting("ElapsedRaw", 10, |it| it.elapsed_secs().to_string()),
    Field::accounting("End", 19, |it| time(it.ended_ms)),
    Field::accounting("ExitCode", 8, |it| format!("{}:{}", it.exit.0, it.exit.1)),
    Field::accounting("JobID", -12, Record::id),
    Field::accounting("JobIDRaw", -12, Record::raw_id),
    Field::accounting("JobName", 10, |it| if it.is_batch_step { "batch".into() } else { it.job.name.clone() }),
    Field::accounting("MaxRSS", 10, peak),
    Field::accounting("NCPUS", 10, |it| it.cpus().to_string()),
    Field::accounting("NNodes", 8, |it| it.node_count().to_string()),
    Field::accounting("NodeList", 15, |it| if it.nodes.is_empty() { "None assigned".into() } else { it.node_list() }),
    Field::accounting("NTasks", 8, |it| if it.is_batch_step { "1".into() } else { String::new() }),
    Field::accounting("Partition", 10, |it| of_job(it, it.partition())),
    Field::accounting("Planned", 10, waited),
    Field::accounting("Priority", 10, |it| of_job(it, it.job.priority)),
    Field::accounting("QOS", 10, |it| of_job(it, it.qos())),
    Field::accounting("Reason", 22, |it| of_job(it, it.reason())),
    Field::accounting("ReqCPUS", 8, |it| it.cpus().to_string()),
    Field::accounting("ReqMem", 10, |it| of_job(it, size(it.job.resources.mem_mib * it.node_count()))),
    Field::accounting("ReqNodes", 8, |it| it.node_count().to_string()),
    Field::accounting("ReqTRES", 10, |it| of_job(it, it.tres())),
    Field::accounting("Start", 19, |it| time(it.started_ms)),
    Field::accounting("State", 10, |it| it.state.1.into()),
    Field::accounting("Submit", 19, |it| date(it.job.submitted_at_ms)),
    Field::accounting("Timelimit", 10, |it| of_job(it, it.limit_secs().map_or("UNLIMITED".into(), clock))),
    Field::accounting("TimelimitRaw", 12, |it| of_job(it, it.limit_secs().map_or("UNLIMITED".into(), |it| it.div_ceil(60).to_string()))),
    Field::accounting("TotalCPU", 10, cpu_time),
    Field::accounting("User", 9, |it| of_job(it, &it.job.user)),
    Field::accounting("WCKey", 10, |it| of_job(it, it.label("wckey").unwrap_or_default())),
    Field::accounting("WorkDir", 20, |it| of_job(it, it.spec.as_ref().and_then(|it| it.workdir.as_deref()).unwrap_or_default())),
];

pub async fn run(words: &[String]) -> Result<()> {
    let mut given = Given::read(OPTIONS, words, FirstWord::IsOneOfMany)?;
    ensure!(given.words.is_empty(), "Unknown arguments: {}", given.words.join(" "));
    if given.has("helpformat") {
        return print(Vec::from_iter(FIELDS.iter().map(|field| field.title)).join("\n")).await;
    }
    for (name, why) in [
        ("units", "sizes carry their own"),
        ("duplicates", "`tender show` lists a job's attempts"),
        ("truncate", "times are never cut"),
    ] {
        if given.has(name) {
            tender_cli::terminal::say(format!("--{name} has no effect: {why}")).await;
        }
    }
    given.fall_back_on("SACCT_", &[("format", "FORMAT")]);
    let format = match given.last_of(&["format", "brief", "long"]) {
        Some(("format", _)) => Vec::from_iter(given.list("format")).join(","),
        Some(("brief", _)) => "JobID,State,ExitCode".into(),
        Some(_) => LONG.into(),
        None => USUAL.into(),
    };
    let table = Table::of_accounting(FIELDS, &format, &given)?;
    let client = &Client::from_env().await?;
    let named = given.options.iter().filter(|(name, _)| *name == "jobs");
    let targets = Target::read_all(client, named.map(|(_, ids)| ids.as_str())).await?;
    if targets.is_empty() && given.last_of(&["user", "allusers"]).is_none() {
        given.options.push(("user", client.user().to_string()));
    }
    let moment = |name| given.parsed(name, |text| units::moment(text, false));
    let (mut filter, until) = (ListJobs::new(), moment("endtime")?);
    let today = targets.is_empty().then(|| units::moment("today", false)).transpose()?;
    (filter.all, filter.since_ms) = (true, moment("starttime")?.or(today));

    let jobs = records::jobs(client, filter, &targets, &given).await?;
    let (states, mut rows) =
        (State::listed(&given, "state")?, records::of(client, jobs, &targets, true).await?);
    rows.retain(|row| {
        row.meets(&given)
            && states.as_ref().is_none_or(|states| states.contains(&row.state))
            && until.is_none_or(|until| row.job.submitted_at_ms <= until)
    });
    if table.columns.iter().any(|column| column.field.title == "WorkDir") {
        records::add_specs(client, &mut rows).await?;
    }
    if given.has("array") {
        rows = rows.into_iter().flat_map(Record::elements).collect();
    }
    if given.has("json") {
        return print(printable_json(
            &json!({"jobs": Vec::from_iter(rows.iter().map(as_json))}).to_string(),
        ))
        .await;
    }
    let with_steps = |row: Record| {
        let wants = |step: Option<&str>| {
            targets.is_empty()
                || targets.iter().any(|it| it.job == row.job.id && it.step.as_deref() == step)
        };
        let has_script =
            row.started_ms.is_some() && row.label("script").is_some() && !given.has("allocations");
        let batch = (has_script && (wants(None) || wants(Some("batch"))))
            .then(|| Record { is_batch_step: true, ..row.clone() });
        Some(row.clone()).filter(|_| wants(None)).into_iter().chain(batch).collect::<Vec<_>>()
    };
    table.print(&Vec::from_iter(rows.into_iter().flat_map(with_steps)), &given).await
}

fn as_json(it: &Record) -> serde_json::Value {
    let (id, seconds) =
        (it.raw_id().parse::<u64>().ok(), |ms: Option<u64>| ms.map_or(0, |ms| ms / 1000));
    let index = if let Part::Element(index) = it.part { Some(index) } else { None };
    json!({
        "job_id": id, "name": it.job.name, "user": it.job.user, "account": it.account(), "partition": it.partition(),
        "qos": it.qos(), "nodes": it.node_list(),
        "array": {"job_id": if it.job.array { it.job.id.0 } else { 0 }, "task_id": index},
        "state": {"current": it.state.1, "reason": it.reason()},
        "exit_code": {"return_code": it.exit.0, "signal": it.exit.1},
        "time": {
            "submission": it.job.submitted_at_ms / 1000, "start": seconds(it.started_ms), "end": seconds(it.ended_ms),
            "elapsed": it.elapsed_secs(),
        },
    })
}
