//! `sbatch`.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bus_schema::quote;
use bus_schema::v1::{JobSpec, Reason, Script, Want};
use tender_cli::inherited;
use tender_cli::terminal::{print, say};
use tender_client::Client;

use crate::getopt::{FirstWord, Given};
use crate::request::export::Export;
use crate::request::header::{self, HETEROGENEOUS, MAX_SCRIPT_BYTES};
use crate::request::{self, options};
use crate::{batch, srun};

/// No file can be there, so the job runs the copy that it was sent.
const SCRIPT_PATH: &str = "/dev/null/slurm_script";
#[rustfmt::skip]
const VARIABLES: &[(&str, &str)] = &[
    ("account", "ACCOUNT"), ("array", "ARRAY_INX"), ("constraint", "CONSTRAINT"), ("cpus-per-gpu", "CPUS_PER_GPU"),
    ("distribution", "DISTRIBUTION"), ("error", "ERROR"), ("exclusive", "EXCLUSIVE"), ("export", "EXPORT"),
    ("gpus", "GPUS"), ("gpus-per-node", "GPUS_PER_NODE"), ("gpus-per-task", "GPUS_PER_TASK"), ("gres", "GRES"),
    ("job-name", "JOB_NAME"), ("mem", "MEM_PER_NODE"), ("mem-per-cpu", "MEM_PER_CPU"), ("mem-per-gpu", "MEM_PER_GPU"),
    ("no-requeue", "NO_REQUEUE"), ("open-mode", "OPEN_MODE"), ("output", "OUTPUT"), ("partition", "PARTITION"),
    ("qos", "QOS"), ("requeue", "REQUEUE"), ("reservation", "RESERVATION"), ("signal", "SIGNAL"),
    ("time", "TIMELIMIT"), ("wait", "WAIT"), ("wckey", "WCKEY"),
];

pub async fn run(words: &[String]) -> Result<u8> {
    let known = options::of("sbatch");
    let mut line = Given::read(&known, words, FirstWord::BeginsCommand)?;
    line.fall_back_on("SBATCH_", VARIABLES);
    let (name, text) = script(&line)?;
    let mut given = Given::default();
    if !line.has("wrap") {
        let header = header::read(&text, &known)?;
        for remark in header.remarks {
            say(remark).await;
        }
        given = header.given;
        if header.is_foreign && !line.has("ignore-pbs") && !given.has("ignore-pbs") {
            let unread = "Tender does not read #PBS and #BSUB lines";
            ensure!(
                !given.options.is_empty(),
                "{unread}: write #SBATCH lines, or give --ignore-pbs"
            );
            say(unread).await;
        }
    }
    given.options.extend(line.options);
    given.words = line.words;
    options::screen(&given).await?;

    let client = Client::from_env().await?;
    let mut spec = request::job(&client, &given, &name).await?;
    complete(&mut spec, &given, text).await?;
    if given.has("test-only") {
        return test(&client, &spec).await;
    }
    let id = request::submit(&client, spec).await?;
    if given.has("parsable") {
        print(id.to_string()).await?;
    } else if !given.has("quiet") {
        print(format!("Submitted batch job {id}")).await?;
    }
    if !given.has("wait") {
        return Ok(0);
    }
    let status = client.wait(id).await?;
    let own = status.failures.iter().filter(|it| it.example.reason == Some(Reason::ExitCode));
    let highest = own.filter_map(|it| u8::try_from(it.example.exit_code?).ok()).max();
    Ok(highest.unwrap_or(u8::from(status.job.exit_code != Some(0))))
}

/// With the job's default name.
fn script(given: &Given) -> Result<(String, Vec<u8>)> {
    let (mut text, most) = (Vec::new(), MAX_SCRIPT_BYTES as u64 + 1);
    match (given.get("wrap"), given.words.first()) {
        (_, Some(word)) if word == ":" => bail!(HETEROGENEOUS),
        (Some(_), Some(_)) => bail!("Script arguments not permitted with --wrap option"),
        (Some(line), None) => Ok(("wrap".into(), format!("#!/bin/sh\n{line}\n").into())),
        (None, None) => {
            std::io::stdin().take(most).read_to_end(&mut text).context("cannot read stdin")?;
            Ok(("sbatch".into(), text))
        }
        (None, Some(path)) => {
            let read =
                std::fs::File::open(path).and_then(|file| file.take(most).read_to_end(&mut text));
            read.with_context(|| format!("Unable to open file {}", quote(path)))?;
            Ok((Path::new(path).file_name().unwrap_or_default().to_string_lossy().into(), text))
        }
    }
}

/// Gives the job its command, its script and its environment.
async fn complete(spec: &mut JobSpec, given: &Given, script: Vec<u8>) -> Result<()> {
    let export = Export::read(given.get("export").unwrap_or("ALL")).context("Invalid --export")?;
    let mut inherited = inherited::portable_environment().await;
    inherited.retain(|name, value| !srun::is_mpi_guard(name, value));
    let own = std::mem::replace(&mut spec.env, export.apply(inherited));
    spec.env.extend(own);
    spec.env.extend(spec.workdir.clone().map(|folder| ("PWD".into(), folder)));
    spec.named_env = export.names();
    if !export.is_all {
        spec.env.extend(given.get("export").map(|text| ("SLURM_EXPORT_ENV".into(), text.into())));
    }
    if let Some(appends) = given.parsed("open-mode", srun::appends)? {
        spec.env.insert("SLURM_OPEN_MODE".into(), if appends { "a" } else { "t" }.into());
    }

    spec.command = vec![batch::PROGRAM.into(), batch::COMMAND.into()];
    let is_for_start =
        |name: &str| ["output", "error", "input"].contains(&name) || name.contains("container");
    for (name, value) in given.options.iter().filter(|(name, _)| is_for_start(name)) {
        spec.command.push(format!("--{name}{}{value}", if value.is_empty() { "" } else { "=" }));
        ensure!(!value.is_empty() || name.contains("container"), "--{name} names no file");
    }
    if given.has("get-user-env") || !(export.is_all || export.is_nil) {
        let kept = if spec.env.contains_key("PATH") { "" } else { "=PATH" };
        spec.command.push(format!("--get-user-env{kept}"));
    }
    if let Some(limit) = spec.time_limit_secs {
        spec.command.push(format!("--time=0:{}", limit.as_millis() / 1000));
    }
    spec.labels.insert(request::label("script"), "sent".into());
    if let Some(path) = given.words.first() {
        spec.command.push(format!("--comment={}", request::absolute(path)?));
    }
    spec.command.push(SCRIPT_PATH.into());
    spec.command.extend(given.words.iter().skip(1).cloned());
    spec.script = Some(Script::new(SCRIPT_PATH.into(), script, 0o700));
    srun::image::check(given)
}

async fn test(client: &Client, spec: &JobSpec) -> Result<u8> {
    let mut want = Want::new("test".parse()?, spec.resources.clone());
    want.set_placement(spec.placement());
    (want.count, want.gang) = (Some(spec.gang.unwrap_or(1)), spec.gang.is_some());
    let standing = client.fit(&want).await?;
    let causes: String = standing.causes.iter().map(|it| format!("\n  {}", it.message)).collect();
    ensure!(!standing.never_fits, "this cluster can never fit {}{causes}", standing.summary);
    say(format!("the job was not submitted, and would ask for {}{causes}", standing.summary)).await;
    Ok(0)
}
