//! The configuration files of the server and the agent. Their keys are the flags' names, and a flag on the
//! command line replaces its key.

use std::ffi::OsString;
use std::io::{ErrorKind, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bus_schema::quote;
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command};
use toml::de::{DeTable, DeValue};

pub const DAEMONS: [&str; 2] = ["agent", "server"];
const FLAG: &str = "config";
const MAX_BYTES: u64 = 1 << 20;

fn default_path(daemon: &str) -> PathBuf {
    format!("/etc/tender/{daemon}.toml").into()
}

#[derive(clap::Args)]
#[group(id = "config_file")]
pub struct Flag {
    /// A TOML file with more of these options [default: this command's in /etc/tender, if it is there]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

fn options(daemon: &Command) -> impl Iterator<Item = (&str, &Arg)> {
    let named = daemon.get_arguments().filter_map(|it| Some((it.get_long()?, it)));
    named.filter(|(name, it)| ![FLAG, "help"].contains(name) && !it.is_hide_set())
}

/// What a daemon's file adds to this command line. `program` is made only if it is needed.
pub fn arguments(program: impl FnOnce() -> Command, line: &[OsString]) -> Result<Vec<OsString>> {
    let Some(name) = DAEMONS.into_iter().find(|name| line.get(1).is_some_and(|it| it == name))
    else {
        return Ok(Vec::new());
    };
    let daemon = program().find_subcommand(name).cloned().context("there is no such command")?;
    // Help and mistakes are left to the real parser.
    let Ok(given) = daemon.clone().ignore_errors(true).try_get_matches_from(&line[1..]) else {
        return Ok(Vec::new());
    };
    let named = given.get_one::<PathBuf>(FLAG);
    let (path, mut text) = (named.cloned().unwrap_or(default_path(name)), String::new());
    match std::fs::File::open(&path).and_then(|it| it.take(MAX_BYTES + 1).read_to_string(&mut text))
    {
        Err(error) if error.kind() == ErrorKind::NotFound && named.is_none() => {}
        other => drop(other.with_context(|| format!("cannot read {}", path.display()))?),
    }
    let is_given =
        |it: &Arg| given.value_source(it.get_id().as_str()) == Some(ValueSource::CommandLine);
    let words = read(&daemon, &text).with_context(|| path.display().to_string())?;
    Ok(words.into_iter().filter(|(option, _)| !is_given(option)).map(|it| it.1.into()).collect())
}

fn read<'a>(daemon: &'a Command, text: &str) -> Result<Vec<(&'a Arg, String)>> {
    ensure!(text.len() as u64 <= MAX_BYTES, "it has more than {MAX_BYTES} bytes");
    let mut words = Vec::new();
    for (key, value) in DeTable::parse(text)?.get_ref() {
        let line = 1 + text.bytes().take(key.span().start).filter(|&it| it == b'\n').count();
        let found = words_for(daemon, &key.get_ref().replace('_', "-"), value.get_ref());
        words.extend(found.with_context(|| format!("line {line}"))?);
    }
    Ok(words)
}

fn words_for<'a>(
    daemon: &'a Command,
    key: &str,
    value: &DeValue,
) -> Result<Vec<(&'a Arg, String)>> {
    let Some((name, option)) = options(daemon).find(|(name, _)| *name == key) else {
        let nearest = options(daemon).map(|it| it.0).min_by_key(|it| strsim::levenshtein(it, key));
        bail!("{} is no option; the nearest is {}", quote(key), nearest.unwrap_or_default());
    };
    let values = match (option.get_action(), value) {
        (ArgAction::SetTrue, DeValue::Boolean(is_on)) => {
            return Ok(Vec::from_iter(is_on.then(|| (option, format!("--{name}")))));
        }
        (ArgAction::SetTrue, _) => bail!("{name} is true or false, with no quotes"),
        (ArgAction::Append, DeValue::Array(list)) => list.iter().map(|it| it.get_ref()).collect(),
        _ => vec![value],
    };
    let word = |value: &DeValue| {
        let word = match value {
            DeValue::String(text) => format!("--{name}={text}"),
            DeValue::Integer(number) => format!("--{name}={number}"),
            _ => bail!("{name} takes a text in quotes, or a whole number"),
        };
        // The whole parser could not say where a wrong value came from.
        let alone =
            Arg::new("VALUE").long(name.to_owned()).value_parser(option.get_value_parser().clone());
        let checked = Command::new("it").arg(alone).try_get_matches_from(["it", &word]);
        let first_line = |error: clap::Error| {
            anyhow!(
                "{}",
                error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
            )
        };
        checked.map(|_| (option, word)).map_err(first_line)
    };
    values.into_iter().map(word).collect()
}

/// A file in which every key is a comment.
pub fn example(daemon: &Command) -> String {
    let entry = |(name, option): (&str, &Arg)| {
        let usual: Vec<_> =
            option.get_default_values().iter().map(|it| format!("{it:?}")).collect();
        let form = option.get_value_names().into_iter().flatten().map(|it| format!("\"{it}\""));
        let values = if usual.is_empty() { form.collect() } else { usual }.join(", ");
        let value = match option.get_action() {
            ArgAction::SetTrue => "false".into(),
            ArgAction::Append => format!("[{values}]"),
            _ => values,
        };
        format!("\n# {}\n#{name} = {value}\n", option.get_help().cloned().unwrap_or_default())
    };
    format!(
        "# Options for `tender {}`, which reads them when it starts. A flag on its command line replaces\n\
         # its key here. Words in capitals stand for your own values.\n{}",
        daemon.get_name(),
        options(daemon).map(entry).collect::<String>()
    )
}
