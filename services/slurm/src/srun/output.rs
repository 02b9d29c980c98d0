//! Where the output of a step's tasks goes, in whole lines and with their labels.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use bus_schema::quote;
use bus_schema::v1::{StepTask, Stream};
use tender_cli::terminal;
use tender_host::open_for_output;

use super::plan::Plan;
use crate::getopt::Given;
use crate::pattern::Names;

/// A longer one is split.
const MAX_LINE_BYTES: usize = 64 << 10;

#[derive(Default)]
struct Outlet {
    /// `None` is our own stream.
    file: Option<String>,
    unfinished: Vec<u8>,
}

pub struct Outputs {
    /// For stdout and stderr.
    patterns: [Option<String>; 2],
    folder: String,
    truncates: bool,
    /// The width of a rank, if lines begin with it.
    label: Option<usize>,
    keeps_lines: bool,
    /// By rank.
    outlets: BTreeMap<u32, [Outlet; 2]>,
    files: BTreeMap<String, File>,
}

impl Outputs {
    pub fn new(given: &Given, plan: &Plan) -> Result<Self> {
        let tasks: u32 = plan.layout().iter().sum();
        let patterns = [given.get("output"), given.get("error").or(given.get("output"))];
        let label = given.has("label").then(|| (tasks - 1).to_string().len());
        Ok(Self {
            patterns: patterns
                .map(|it| it.filter(|it| !["-", "all"].contains(it)).map(String::from)),
            folder: crate::request::absolute(given.get("chdir").unwrap_or("."))?,
            truncates: !given.parsed("open-mode", super::appends)?.unwrap_or(false),
            label,
            keeps_lines: label.is_some()
                || (tasks > 1 && !given.has("unbuffered") && !given.has("pty")),
            outlets: BTreeMap::new(),
            files: BTreeMap::new(),
        })
    }

    /// A file that only one task writes is that task's to open, on its own node.
    pub fn direct(&mut self, names: &Names, task: &mut StepTask) -> Result<()> {
        let outlets = self.outlets.entry(names.task).or_default();
        task.truncate = self.truncates;
        for ((pattern, outlet), own) in
            self.patterns.iter().zip(outlets).zip([&mut task.stdout, &mut task.stderr])
        {
            let Some(pattern) = pattern else { continue };
            let path_of = |names: &Names| {
                crate::request::within(&self.folder, &names.fill(pattern)).display().to_string()
            };
            let (path, is_own) = (
                path_of(names),
                path_of(names) != path_of(&Names { task: names.task + 1, ..*names }),
            );
            match pattern.parse::<u32>() {
                Ok(shown) if shown == names.task => {}
                Ok(_) => *own = Some("/dev/null".into()),
                Err(_) if pattern == "none" => *own = Some("/dev/null".into()),
                Err(_) if is_own && self.label.is_none() => *own = Some(path),
                Err(_) => {
                    if let Entry::Vacant(place) = self.files.entry(path.clone()) {
                        let file = open_for_output(Path::new(&path), self.truncates);
                        place
                            .insert(file.with_context(|| format!("cannot open {}", quote(&path)))?);
                    }
                    outlet.file = Some(path);
                }
            }
        }
        Ok(())
    }

    /// `None` is the end of that output.
    pub async fn write(&mut self, rank: u32, stream: Stream, data: Option<&[u8]>) -> Result<()> {
        let outlet =
            &mut self.outlets.entry(rank).or_default()[usize::from(stream == Stream::Stderr)];
        outlet.unfinished.extend(data.unwrap_or_default());
        let may_hold =
            self.keeps_lines && data.is_some() && outlet.unfinished.len() < MAX_LINE_BYTES;
        let last_break = outlet.unfinished.iter().rposition(|byte| b"\n\r".contains(byte));
        let due = match last_break.filter(|_| self.keeps_lines && data.is_some()) {
            Some(at) => at + 1,
            None if may_hold => 0,
            None => outlet.unfinished.len(),
        };
        let mut bytes: Vec<_> = outlet.unfinished.drain(..due).collect();
        if let Some(width) = self.label {
            let (label, lines) =
                (format!("{rank:width$}: "), bytes.split_inclusive(|&byte| byte == b'\n'));
            let ending = |line: &[u8]| if line.ends_with(b"\n") { &b""[..] } else { b"\n" };
            bytes =
                lines.flat_map(|line| [label.as_bytes(), line, ending(line)].concat()).collect();
        }
        match outlet.file.as_ref().and_then(|path| Some((path, self.files.get_mut(path)?))) {
            _ if bytes.is_empty() => Ok(()),
            Some((path, file)) => {
                file.write_all(&bytes).with_context(|| format!("cannot write {}", quote(path)))
            }
            None => terminal::write(stream, &bytes).await,
        }
    }
}
