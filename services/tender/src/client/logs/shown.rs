//! How a job's output is put on ours.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anyhow::Result;
use bus_schema::v1::{JobSpec, Stream};

use crate::client::terminal::write;

/// How the launcher begins the stderr of a task that writes to a file.
const NOTE_OF_A_FILE: &[u8] = b"tender: the output is in ";
/// Of the last lines, while they are held back.
const MAX_HELD_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Shown {
    prefix: bool,
    /// How many of each stream's last lines to show. Until the past has been read, they are held back.
    tail: Option<usize>,
    held: BTreeMap<(u32, Stream), VecDeque<Vec<u8>>>,
    held_bytes: usize,
    /// The streams whose last line is unfinished.
    open_lines: BTreeSet<(u32, Stream)>,
    /// Each task of an array would name one.
    has_named_a_file: bool,
    /// The job is known to have nothing else in its logs.
    are_all_notes: bool,
}

impl Shown {
    pub fn new(prefix: bool, tail: Option<usize>) -> Self {
        Self { prefix, tail, ..Self::default() }
    }

    pub fn of_run(spec: &JobSpec) -> Self {
        Self { are_all_notes: spec.output.is_some() && spec.array.is_some(), ..Self::default() }
    }

    /// Whether it would drop all that is still to come.
    pub fn is_complete(&self) -> bool {
        self.are_all_notes && self.has_named_a_file
    }

    pub async fn take(
        &mut self,
        index: u32,
        stream: Stream,
        bytes: &[u8],
        tasks: u64,
    ) -> Result<()> {
        let is_one_line = || bytes.iter().filter(|&&byte| byte == b'\n').count() == 1;
        let names_a_file =
            stream == Stream::Stderr && bytes.starts_with(NOTE_OF_A_FILE) && is_one_line();
        if names_a_file && std::mem::replace(&mut self.has_named_a_file, true) {
            return Ok(());
        }
        let whose = || format!(" (for index {index}, of {tasks} tasks)\n");
        let note = (names_a_file && tasks > 1)
            .then(|| [bytes.trim_ascii_end(), whose().as_bytes()].concat());
        let bytes = note.as_deref().unwrap_or(bytes);
        let prefixed = self.prefix.then(|| self.prefixed(index, stream, bytes));
        let bytes = prefixed.as_deref().unwrap_or(bytes);
        match self.tail {
            Some(most) => {
                self.hold((index, stream), bytes, most);
                Ok(())
            }
            None => write(stream, bytes).await,
        }
    }

    fn prefixed(&mut self, index: u32, stream: Stream, bytes: &[u8]) -> Vec<u8> {
        let mut text = Vec::with_capacity(bytes.len());
        for line in bytes.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
            // The second half of a terminal's line end is no line.
            let is_rest_of_an_end = line == b"\n" && text.ends_with(b"\r");
            if !self.open_lines.remove(&(index, stream)) && !is_rest_of_an_end {
                text.extend(format!("{index}: ").bytes());
            }
            text.extend(line);
            if !line.ends_with(b"\n") && !line.ends_with(b"\r") {
                self.open_lines.insert((index, stream));
            }
        }
        text
    }

    fn hold(&mut self, of: (u32, Stream), bytes: &[u8], most: usize) {
        let held = self.held.entry(of).or_default();
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.held_bytes += line.len();
            match held.back_mut().filter(|last| !last.ends_with(b"\n")) {
                Some(unfinished) => unfinished.extend(line),
                None => held.push_back(line.into()),
            }
            while (held.len() > most || self.held_bytes > MAX_HELD_BYTES)
                && let Some(oldest) = held.pop_front()
            {
                self.held_bytes -= oldest.len();
            }
        }
    }

    /// Shows the lines that were held back, and holds no more.
    pub async fn release(&mut self) -> Result<()> {
        self.tail = None;
        for ((_, stream), lines) in std::mem::take(&mut self.held) {
            write(stream, &Vec::from(lines).concat()).await?;
        }
        Ok(())
    }
}
