//! `scontrol`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bus_schema::v1::{ChangeJob, GetJob, UpdateJob};
use bus_schema::{Milli, Seconds, quote};
use tender_cli::terminal::{print, say};
use tender_client::Client;

use super::show;
use crate::getopt::{FirstWord, Given};
use crate::ids::Target;
use crate::{hostlist, units};

const OPTIONS: &[&str] =
    &["a all", "M clusters cluster=", "d details", "local", "o oneliner", "Q quiet", "v verbose"];

pub async fn run(words: &[String]) -> Result<()> {
    let given = Given::read(OPTIONS, words, FirstWord::IsOneOfMany)?;
    let (verb, rest) =
        given.words.split_first().context("give a command, as in `scontrol show job 42`")?;
    match verb.to_lowercase().as_str() {
        "show" => show::run(rest, given.has("oneliner")).await,
        "version" => print(format!("slurm {}", crate::VERSION)).await,
        "ping" => {
            Client::from_env().await?.whoami().await?;
            print("Slurmctld(primary) at tender is UP").await
        }
        "update" => update(&Client::from_env().await?, rest).await,
        verb @ ("hold" | "uhold" | "release" | "requeue" | "requeuehold") => {
            change(verb, rest).await
        }
        _ => bail!(
            "Tender's scontrol has show, update, hold, release, requeue and ping, but not {}",
            quote(verb)
        ),
    }
}

async fn change(verb: &str, ids: &[String]) -> Result<()> {
    let client = &Client::from_env().await?;
    let ids = ids.iter().map(|word| {
        word.split_once('=')
            .filter(|it| it.0.eq_ignore_ascii_case("jobid"))
            .map_or(&**word, |it| it.1)
    });
    let targets = Target::read_all(client, ids).await?;
    ensure!(!targets.is_empty(), "{verb} needs a job");
    super::outlive_own_job()?;
    for Target { job, indexes, .. } in targets {
        ensure!(
            indexes.is_none() || verb == "requeue",
            "Tender holds and releases an array only as a whole: name job {job}"
        );
        let has_ended = client.job_tasks(job).await?.job.state.is_final();
        ensure!(!has_ended, "job {job} has ended: submit it again");
        let mut change = ChangeJob::new(job);
        change.indexes = indexes;
        if verb.ends_with("hold") {
            client.hold(change.clone()).await?;
        }
        match verb {
            "release" => drop(client.release(change).await?),
            "requeue" | "requeuehold" => drop(client.requeue(change).await?),
            _ => {}
        }
    }
    Ok(())
}

async fn update(client: &Client, words: &[String]) -> Result<()> {
    let (mut settings, mut words) = (BTreeMap::new(), words.iter());
    while let Some(word) = words.next() {
        let (key, value) = word
            .split_once('=')
            .or_else(|| Some((word, words.next()?)))
            .context("write Key=Value")?;
        settings.insert(key.to_lowercase(), value);
    }
    if let Some(nodes) = settings.remove("nodename").or(settings.remove("node")) {
        let (state, reason) =
            (settings.remove("state").map(str::to_lowercase), settings.remove("reason"));
        ensure!(settings.is_empty(), "Tender can change only the State and Reason of a node");
        for node in hostlist::expand(nodes)? {
            match state.as_deref() {
                Some("drain") => client.drain(&node.parse()?, reason.unwrap_or_default()).await?,
                Some("resume" | "undrain" | "idle") => client.undrain(&node.parse()?).await?,
                _ => bail!(
                    "give State=DRAIN or State=RESUME; `tender forget` gives a silent node up"
                ),
            };
        }
        return Ok(());
    }
    let ids = settings
        .remove("jobid")
        .or(settings.remove("job"))
        .context("name a JobId or a NodeName")?;
    for Target { job, indexes, .. } in Target::read_all(client, [ids].into_iter()).await? {
        ensure!(indexes.is_none(), "Tender changes an array only as a whole: name job {job}");
        let mut update = UpdateJob::new(job);
        for (key, value) in &settings {
            let set = set(client, &mut update, key, value).await;
            set.with_context(|| format!("cannot set {}", quote(&format!("{key}={value}"))))?;
        }
        let limit = update.time_limit_secs;
        client.update(update).await?;
        let placed = client.job_tasks(job).await?.placed;
        if limit.is_some()
            && placed.iter().any(|it| it.time_limit_secs.is_none_or(|own| Some(own) > limit))
        {
            say("a running job can only gain time, so this limit is for later attempts").await;
        }
    }
    Ok(())
}

async fn set(client: &Client, update: &mut UpdateJob, key: &str, value: &str) -> Result<()> {
    match key {
        "timelimit" | "timelimit+" | "time" => {
            let asked = units::limit(value.trim_start_matches('+'))?
                .context("a job cannot lose its limit")?;
            let mut base = None;
            if key.ends_with('+') || value.starts_with('+') {
                base = Some(
                    client
                        .status(&GetJob::new(update.id))
                        .await?
                        .job
                        .time_limit_secs
                        .context("it has no limit")?,
                );
            }
            update.time_limit_secs = Some(Seconds::from_millis(
                base.unwrap_or_default().as_millis() + asked.as_millis(),
            ));
        }
        "jobname" | "name" => update.name = Some(value.into()),
        "nice" => update.priority = Some(value.parse::<i32>()?.saturating_neg()),
        "priority" => update.priority = Some(value.parse()?),
        "minmemorynode" => update.mem_mib = Some(units::mib(value)?),
        "mincpusnode" => update.cpus = Some(Milli::whole(units::count(value)?.into())),
        _ => bail!(
            "Tender can change TimeLimit, JobName, Nice, Priority, MinMemoryNode and MinCPUsNode"
        ),
    }
    Ok(())
}
