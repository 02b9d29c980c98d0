//! The `#SBATCH` lines of a script.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::quote;

use crate::getopt::{FirstWord, Given};

/// With an environment beside it, this fits a job.
pub const MAX_SCRIPT_BYTES: usize = 128 << 10;
const MARK: &str = "#SBATCH";
pub const HETEROGENEOUS: &str = "Tender does not support heterogeneous jobs: submit a job for each part, or one whose nodes are all alike";

pub fn has_header(script: &[u8]) -> bool {
    script.split(|&byte| byte == b'\n').any(|line| line.starts_with(MARK.as_bytes()))
}

#[derive(Debug, Default, PartialEq)]
pub struct Header {
    pub given: Given,
    /// About lines that look as if they were read, and are not.
    pub remarks: Vec<String>,
    /// It has lines for PBS or LSF, which Slurm would read too.
    pub is_foreign: bool,
}

pub fn read(script: &[u8], known: &[&'static str]) -> Result<Header> {
    check(script)?;
    let (mut header, mut has_begun) = (Header::default(), false);
    for (number, bytes) in (1_u32..).zip(script.split(|&byte| byte == b'\n')) {
        let line = String::from_utf8_lossy(bytes);
        let why_unread = match line.strip_prefix(MARK).or(line.strip_prefix("#SLURM")) {
            Some(_) if has_begun => "it comes after the first command",
            Some(rest) => {
                let given = str::from_utf8(bytes)
                    .context("it is not UTF-8")
                    .and_then(|_| options(rest, known));
                header
                    .given
                    .options
                    .extend(given.with_context(|| format!("in line {number}"))?.options);
                continue;
            }
            None if line.trim_start().starts_with(MARK) => "it does not begin in the first column",
            None => {
                header.is_foreign |=
                    !has_begun && (line.starts_with("#PBS") || line.starts_with("#BSUB"));
                has_begun |= !(line.trim().is_empty() || line.trim_start().starts_with('#'));
                continue;
            }
        };
        // One says it all, and a script may write another script.
        if header.remarks.is_empty() {
            header.remarks.push(format!(
                "the {MARK} in line {number} is not read, as in Slurm: {why_unread}"
            ));
        }
    }
    Ok(header)
}

fn check(script: &[u8]) -> Result<()> {
    ensure!(!script.iter().all(u8::is_ascii_whitespace), "Batch script is empty!");
    ensure!(
        script.len() <= MAX_SCRIPT_BYTES,
        "the script has more than {} KiB: move the rest to a file that it runs",
        MAX_SCRIPT_BYTES >> 10
    );
    ensure!(!script.contains(&0), "the script holds NUL bytes: if it is UTF-16, save it as UTF-8");
    ensure!(
        !script.starts_with("\u{feff}".as_bytes()),
        "the script begins with a byte-order mark, which hides its #! line: save it without one"
    );
    let first_line = script.split(|&byte| byte == b'\n').next().unwrap_or_default();
    ensure!(
        !first_line.contains(&b'\r') && !script.windows(2).any(|pair| pair == b"\r\n"),
        "Batch script contains DOS or Mac line breaks (\\r) instead of expected UNIX line breaks (\\n)"
    );
    ensure!(
        script.starts_with(b"#!"),
        "This does not look like a batch script. The first line must start with #! followed by the \
         path to an interpreter, for instance: #!/bin/sh"
    );
    Ok(())
}

fn options(line: &str, known: &[&'static str]) -> Result<Given> {
    let given = Given::read(known, &words(line)?, FirstWord::IsOneOfMany)?;
    match given.words.first() {
        Some(word) if ["hetjob", "packjob"].contains(&word.as_str()) => bail!(HETEROGENEOUS),
        Some(word) if !word.is_ascii() => {
            bail!("{} is no option: it has a dash or a space from a word processor", quote(word))
        }
        Some(word) => bail!("Invalid directive found in batch script: {}", quote(word)),
        None => Ok(given),
    }
}

/// Quotes and backslashes work as in a shell, but nothing is expanded and any bare `#` begins a comment.
fn words(line: &str) -> Result<Vec<String>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut letters = line.chars();
    while let Some(letter) = letters.next() {
        match (letter, quote) {
            ('\\', _) => word.get_or_insert_default().extend(letters.next()),
            _ if quote == Some(letter) => quote = None,
            ('"' | '\'', None) => {
                word.get_or_insert_default();
                quote = Some(letter);
            }
            ('#', None) => break,
            (_, None) if letter.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    ensure!(quote.is_none(), "a quote is not closed");
    Ok(words.into_iter().chain(word).collect())
}
