//! TOML job files. Each key goes through the parser of its option, so the two cannot differ.

mod keys;
#[cfg(test)]
mod tests;

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bus_schema::limits::MAX_JOB_BYTES;
use bus_schema::quote;
use clap::{Args, FromArgMatches};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::JobOptions;
use keys::Key;

type Value<'a> = Spanned<DeValue<'a>>;

const NOT_A_FILE: &str = "to run a program, put `--` before it";

pub fn read(path: &Path) -> Result<JobOptions> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = File::open(path)
        .and_then(|file| file.take(MAX_JOB_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.map_err(|cause| anyhow!("cannot read the job file {name}: {cause}; {NOT_A_FILE}"))?;
    parse(&bytes).with_context(|| name.to_string())
}

pub fn parse(bytes: &[u8]) -> Result<JobOptions> {
    let text = decode(bytes)?;
    let line = |at: usize| 1 + text.bytes().take(at).filter(|&byte| byte == b'\n').count();
    let table = DeTable::parse(&text).map_err(|cause| {
        let line = line(cause.span().map_or(0, |span| span.start));
        let content = text.lines().nth(line - 1).unwrap_or_default();
        anyhow!("line {line}: {}", syntax_error(content, cause.message()))
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(name, _)| name.span().start);
    let (mut options, mut seen) = (JobOptions::default(), Vec::new());
    for (name, value) in entries {
        let at = || format!("line {}", line(name.span().start));
        let key = Key::named(name.get_ref()).with_context(at)?;
        ensure!(!seen.contains(&key), "{}: {key} is given twice: keep one", at());
        let own = option(&key, value, &text).with_context(|| format!("{}: {key}", at()))?;
        let is_both = (own.gang.is_some() && options.array.is_some())
            || (own.array.is_some() && options.gang.is_some());
        ensure!(!is_both, "{}: a job is an array or a gang, not both", at());
        options = own.over(options);
        seen.push(key);
    }
    Ok(options)
}

/// The text as any editor may have saved it. PowerShell writes UTF-16.
fn decode(bytes: &[u8]) -> Result<String> {
    ensure!(
        bytes.len() <= MAX_JOB_BYTES,
        "a job file has at most {MAX_JOB_BYTES} bytes; {NOT_A_FILE}"
    );
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks::<2>();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| rest.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    };
    let text =
        text.with_context(|| format!("it is not UTF-8 text: save it as that; {NOT_A_FILE}"))?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    ensure!(
        !tender_slurm::has_header(text.as_bytes()),
        "it is a script with #SBATCH lines, which are not read here: submit it with `sbatch`"
    );
    ensure!(
        !text.starts_with("#!/") || DeTable::parse(&text).is_ok(),
        "it is a script, not a TOML job file; {NOT_A_FILE}"
    );
    Ok(text)
}

fn syntax_error(line: &str, cause: &str) -> String {
    let line = line.trim();
    let pair = line
        .split_once('=')
        .map(|(key, value)| (key.trim(), value.split(" #").next().unwrap_or(value).trim()));
    let is_bare = |value: &str| !value.is_empty() && !value.contains(['"', '\'', '[', '{']);
    let fix = match pair {
        _ if line.starts_with("```") => "; remove the lines of backticks".to_owned(),
        _ if line.contains(['“', '”', '‘', '’']) => "; use straight quotes".to_owned(),
        _ if line.contains('\u{a0}') => {
            "; replace its no-break spaces with ordinary ones".to_owned()
        }
        Some((key, value)) if is_bare(value) && DeValue::parse(value).is_err() => {
            format!("; text needs quotes: write {key:.80} = {}", quote(value))
        }
        _ => String::new(),
    };
    format!("{} is not valid TOML: {cause}{fix}", quote(line))
}

/// The options that one key sets.
fn option(key: &Key, value: &Value, text: &str) -> Result<JobOptions> {
    let words = match (key.name(), value.get_ref()) {
        ("command", DeValue::String(script)) => {
            vec!["/bin/sh".into(), "-c".into(), script.to_string()]
        }
        ("env", DeValue::Table(table)) => variables(table, text)?,
        (_, DeValue::Array(items)) if key.takes_list() => {
            items.iter().map(|item| word(item, text)).collect::<Result<_>>()?
        }
        ("command", _) => {
            bail!(r#"write a list such as ["python", "train.py"], or a line of shell in quotes"#)
        }
        ("array", DeValue::Array(_)) => {
            bail!(r#"write the indexes as text, such as "1-100" or "1,5,9""#)
        }
        _ => vec![word(value, text)?],
    };
    if key.name() == "command" {
        return Ok(JobOptions { command: words, ..JobOptions::default() });
    }
    let parser = JobOptions::augment_args(clap::Command::new("")).no_binary_name(true);
    let parser = parser
        .mut_arg("command", |it| it.required_unless_present(clap::builder::Resettable::Reset));
    let matches = parser.try_get_matches_from(words.iter().map(|word| format!("--{key}={word}")));
    matches.and_then(|it| JobOptions::from_arg_matches(&it)).map_err(|error| {
        let written = source(text, value.span());
        match error.source() {
            Some(cause) => anyhow!("{cause}"),
            None if key.is_flag() => anyhow!("{written:.80} is neither true nor false"),
            None => anyhow!("{written:.80} is not a value that --{key} takes"),
        }
    })
}

fn variables(table: &DeTable, text: &str) -> Result<Vec<String>> {
    let variable = |(name, value): (&Spanned<toml::de::DeString>, &Value)| {
        let name: &str = name.get_ref();
        ensure!(!name.contains('='), "the name {} holds a `=`", quote(name));
        // In TOML, every line below `[env]` belongs to it.
        ensure!(
            name.contains(char::is_uppercase) || Key::named(name).is_err(),
            r#"{name} is an option, and would become a variable: move it above [env], or write env = ["{name}=…"]"#
        );
        Ok(format!("{name}={}", word(value, text).with_context(|| quote(name))?))
    };
    table.iter().map(variable).collect()
}

/// What is not in quotes is taken as it was written, so `3.10` and `1e-4` reach the job unchanged.
fn word(value: &Value, text: &str) -> Result<String> {
    match value.get_ref() {
        DeValue::String(word) => Ok(word.to_string()),
        DeValue::Array(_) | DeValue::Table(_) => bail!("it takes one value, not a list or a table"),
        _ => Ok(source(text, value.span()).replace('_', "")),
    }
}

fn source(text: &str, span: Range<usize>) -> &str {
    text.get(span).unwrap_or_default()
}
