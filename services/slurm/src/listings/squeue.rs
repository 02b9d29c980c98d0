//! `squeue`.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::Milli;
use bus_schema::v1::{JobState, ListJobs};
use tender_cli::moments::now_ms;
use tender_cli::terminal::print;
use tender_client::Client;

use super::format::{Field, Table};
use super::records::{self, Record, State};
use crate::getopt::{FirstWord, Given};
use crate::ids::Target;
use crate::units::{date, short_clock, size};

/// For so long an ended job is listed on request.
pub const MIN_JOB_AGE_SECS: u64 = 600;

#[rustfmt::skip]
const OPTIONS: &[&str] = &[
    "A account accounts=", "a all", "r array", "M clusters cluster=", "o format=", "O Format=", "hide", "j jobs job?", "local",
    "l long", "me", "n name names=", "noconvert", "h noheader", "w nodelist nodes=", "only-job-state", "p partition partitions=",
    "q qos=", "S sort=", "start", "t states state=", "u user users=", "v verbose", "s steps?", "i iterate=", "json?", "yaml?",
];
const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const STARTS: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";

fn or(text: Option<impl Into<String>>, otherwise: &str) -> String {
    text.map_or(otherwise.into(), Into::into)
}

pub fn end_ms(it: &Record) -> Option<u64> {
    it.ended_ms.or(it.started_ms.zip(it.limit).map(|(start, limit)| start + limit.as_millis()))
}

pub fn dependencies(it: &Record) -> String {
    let spec = it.spec.as_ref().filter(|_| it.state == State::PENDING);
    let lists = spec.into_iter().flat_map(|it| {
        [("afterok", &it.after), ("afterany", &it.after_any), ("afternotok", &it.after_failure)]
    });
    let terms: Vec<_> = lists
        .flat_map(|(kind, ids)| ids.iter().map(move |id| format!("{kind}:{id}(unfulfilled)")))
        .collect();
    or(Some(terms.join(",")).filter(|text| !text.is_empty()), "(null)")
}

#[rustfmt::skip]
pub const FIELDS: &[Field<Record>] = &[
    Field::new('a', "Account", "ACCOUNT", |it| it.account().into()),
    Field::new('A', "JobID", "JOBID", Record::raw_id),
    Field::new('b', "tres-per-node gres", "TRES_PER_NODE", |it| match crate::allocation::gpus_of(&it.job) {
        Milli::ZERO => "N/A".into(),
        gpus => format!("gres/gpu:{gpus}"),
    }),
    Field::new('B', "BatchHost", "EXEC_HOST", |it| or(it.nodes.first().map(|node| node.as_str()), "n/a")),
    Field::new('c', "MinCpus", "MIN_CPUS", |it| it.cpus().div_ceil(it.node_count()).to_string()),
    Field::new('C', "NumCPUs", "CPUS", |it| it.cpus().to_string()),
    Field::new('D', "NumNodes", "NODES", |it| it.node_count().to_string()),
    Field::new('e', "EndTime", "END_TIME", |it| or(end_ms(it).map(date), "N/A")),
    Field::new('E', "Dependency", "DEPENDENCY", dependencies),
    Field::new('f', "Feature", "FEATURES", |it| or(it.label("constraint"), "(null)")),
    Field::new('F', "ArrayJobID", "ARRAY_JOB_ID", |it| it.job.id.to_string()),
    Field::new('i', "JobArrayID", "JOBID", Record::id),
    Field::new('j', "Name", "NAME", |it| it.job.name.clone()),
    Field::new('k', "Comment", "COMMENT", |it| or(it.label("comment"), "(null)")),
    Field::new('K', "ArrayTaskID", "ARRAY_TASK_ID", |it| or(it.index(), "N/A")),
    Field::new('l', "TimeLimit", "TIME_LIMIT", |it| or(it.limit_secs().map(short_clock), "UNLIMITED")),
    Field::new('L', "TimeLeft", "TIME_LEFT", |it| {
        or(it.limit_secs().map(|limit| short_clock(limit.saturating_sub(it.elapsed_secs()))), "UNLIMITED")
    }),
    Field::new('m', "MinMemory", "MIN_MEMORY", |it| size(it.job.resources.mem_mib)),
    Field::new('M', "TimeUsed", "TIME", |it| short_clock(it.elapsed_secs())),
    Field::new('N', "NodeList", "NODELIST", Record::node_list),
    Field::new('o', "Command", "COMMAND", |it| or(it.spec.as_ref().and_then(|spec| crate::batch::command_of(spec)), "(null)")),
    Field::new('p', "Priority", "PRIORITY", |it| it.job.priority.to_string()),
    Field::new('P', "Partition", "PARTITION", |it| it.partition().into()),
    Field::new('q', "QOS", "QOS", |it| it.qos().into()),
    Field::new('Q', "PriorityLong", "PRIORITY", |it| it.job.priority.to_string()),
    Field::new('r', "Reason", "REASON", Record::reason),
    Field::new('R', "ReasonList", "NODELIST(REASON)", |it| match it.state {
        State::RUNNING | State::COMPLETED | State::CANCELLED => it.node_list(),
        _ => format!("({})", it.reason()),
    }),
    Field::new('S', "StartTime", "START_TIME", |it| or(it.started_ms.map(date), "N/A")),
    Field::new('t', "StateCompact", "ST", |it| it.state.0.into()),
    Field::new('T', "State", "STATE", |it| it.state.1.into()),
    Field::new('u', "UserName", "USER", |it| it.job.user.to_string()),
    Field::new('v', "Reservation", "RESERVATION", |_| "(null)".into()),
    Field::new('V', "SubmitTime", "SUBMIT_TIME", |it| date(it.job.submitted_at_ms)),
    Field::new('w', "WCKey", "WCKEY", |it| or(it.label("wckey"), "(null)")),
    Field::new('y', "Nice", "NICE", |it| it.job.priority.saturating_neg().to_string()),
    Field::new('Y', "SchedNodes", "SCHEDNODES", |_| "(null)".into()),
    Field::new('Z', "WorkDir", "WORK_DIR", |it| or(it.spec.as_ref().and_then(|spec| spec.workdir.clone()), "(null)")),
    Field::new(' ', "NumTasks", "TASKS", Record::tasks),
    Field::new(' ', "exit_code", "EXIT_CODE", |it| (u32::from(it.exit.0) << 8 | u32::from(it.exit.1)).to_string()),
    Field::new(' ', "tres-alloc tres", "TRES_ALLOC", Record::tres),
];

pub async fn run(words: &[String]) -> Result<()> {
    let mut given = Given::read(OPTIONS, words, FirstWord::IsOneOfMany)?;
    if let Some((name, _)) = given.last_of(&["steps", "iterate", "json", "yaml"]) {
        bail!(
            "Tender does not support --{name}: `tender top`, `watch squeue` and `tender jobs --json` come nearest"
        );
    }
    if given.last_of(&["format", "Format", "long", "start"]).is_none() {
        given.fall_back_on("SQUEUE_", &[("format", "FORMAT"), ("Format", "FORMAT2")]);
    }
    given.fall_back_on(
        "SQUEUE_",
        &[("states", "STATES"), ("user", "USERS"), ("partition", "PARTITION"), ("sort", "SORT")],
    );
    let table = match given.last_of(&["format", "Format"]) {
        Some(("Format", format)) => Table::of_names(FIELDS, format)?,
        Some((_, format)) => Table::of_letters(FIELDS, format)?,
        None if given.has("start") => Table::of_letters(FIELDS, STARTS)?,
        None => Table::of_letters(FIELDS, if given.has("long") { LONG } else { USUAL })?,
    };
    ensure!(
        given.words.len() <= usize::from(given.has("jobs")),
        "Unrecognized option: {}",
        given.words.join(" ")
    );
    let client = &Client::from_env().await?;
    given.options.extend(given.has("me").then(|| ("user", client.user().to_string())));
    let named = given
        .options
        .iter()
        .filter(|(name, _)| *name == "jobs")
        .map(|(_, ids)| ids)
        .chain(&given.words);
    let targets = Target::read_all(client, named.map(String::as_str)).await?;
    let live = if given.has("start") {
        vec![State::PENDING]
    } else {
        vec![State::PENDING, State::RUNNING]
    };
    let states = State::listed(&given, "states")?.unwrap_or(live);
    let with_ended = states.iter().any(|state| state.is_final());

    let mut filter = ListJobs::new();
    if targets.is_empty() {
        filter.since_ms = Some(now_ms().saturating_sub(MIN_JOB_AGE_SECS * 1000));
        filter
            .states
            .extend([JobState::Queued, JobState::Running].into_iter().filter(|_| !with_ended));
    }
    let jobs = records::jobs(client, filter, &targets, &given).await?;
    let is_filtered = given.last_of(&["user", "name"]).is_some();
    ensure!(targets.len() != 1 || !jobs.is_empty() || is_filtered, "Invalid job id specified");
    let mut rows = records::of(client, jobs, &targets, with_ended).await?;
    rows.retain(|row| states.contains(&row.state) && row.meets(&given));
    if table.has("rR") {
        records::explain(client, &mut rows).await;
    }
    if table.has("EoZ") {
        records::add_specs(client, &mut rows).await?;
    }
    if given.has("start") {
        estimate_starts(client, &mut rows).await?;
    }
    if given.has("array") {
        rows = rows.into_iter().flat_map(Record::elements).collect();
    }
    sort(&mut rows, given.get("sort").unwrap_or("P,t"))?;
    if given.has("long") && !given.has("noheader") {
        print(chrono::Local::now().format("%a %b %d %T %Y").to_string()).await?;
    }
    table.print(&rows, &given).await
}

/// For the first few, since each has the whole cluster looked at.
async fn estimate_starts(client: &Client, rows: &mut [Record]) -> Result<()> {
    for row in rows.iter_mut().filter(|row| row.state == State::PENDING).take(24) {
        let start = client.why(row.job.id).await?.start;
        row.started_ms = start.map(|range| now_ms() + range.earliest_secs.as_millis());
    }
    Ok(())
}

fn sort(rows: &mut [Record], keys: &str) -> Result<()> {
    for key in keys.split(',').rev() {
        let letter = key.trim_start_matches(['+', '-']).chars().next().filter(|&it| it != ' ');
        let field =
            FIELDS.iter().find(|field| Some(field.letter) == letter).context("Invalid --sort")?;
        // Numbers and spans of time sort by their length first.
        let value = |row: &Record| {
            let text = if field.letter == 'i' { row.job.id.to_string() } else { (field.cell)(row) };
            (
                if text.starts_with(|it: char| it.is_ascii_digit()) {
                    text.len()
                } else {
                    usize::MAX
                },
                text,
            )
        };
        match key.starts_with('-') {
            true => rows.sort_by_cached_key(|row| std::cmp::Reverse(value(row))),
            false => rows.sort_by_cached_key(value),
        }
    }
    Ok(())
}
