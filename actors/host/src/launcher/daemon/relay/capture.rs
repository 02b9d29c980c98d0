//! Copies one of a task's outputs to its file, up to the cap, and reads on past it.

use std::fs::File;
use std::io::Write;

use super::log;
use super::source::Source;
use crate::StepError;
use crate::launcher::files::TAIL_BYTES;

/// More than a pipe can hold, so that a writer outside the task cannot keep the relay for ever.
const MAX_DRAINED_BYTES: usize = 4 << 20;

pub(super) struct Capture {
    pub source: Source,
    name: &'static str,
    file: File,
    cap: u64,
    room: u64,
    is_cut: bool,
    /// The mark of a cut, for as long as it could not be written.
    owed_mark: Option<String>,
    /// The true end, whatever was cut.
    pub tail: Vec<u8>,
}

impl Capture {
    pub fn new(name: &'static str, end: Option<File>, file: File, cap: Option<u64>) -> Self {
        let (source, cap) = (Source::new(end), cap.unwrap_or(u64::MAX));
        Self {
            source,
            name,
            file,
            cap,
            room: cap,
            is_cut: false,
            owed_mark: None,
            tail: Vec::new(),
        }
    }

    pub fn is_cut(&self) -> bool {
        self.is_cut
    }

    /// Returns how much there was to read.
    pub fn pump(&mut self, buffer: &mut [u8]) -> usize {
        let bytes = self.source.read(buffer);
        self.tail.extend(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        if !self.is_cut {
            self.keep(bytes);
        }
        bytes.len()
    }

    pub fn drain(&mut self, buffer: &mut [u8]) {
        let mut drained = 0;
        while drained < MAX_DRAINED_BYTES
            && let count @ 1.. = self.pump(buffer)
        {
            drained += count;
        }
        self.write_mark();
    }

    fn keep(&mut self, bytes: &[u8]) {
        let kept = &bytes[..self.room.min(bytes.len() as u64) as usize];
        self.room -= kept.len() as u64;
        let cause = match self.file.write_all(kept) {
            Ok(()) if kept.len() == bytes.len() => return,
            Ok(()) => format!("at the agent's cap of {} bytes; --output keeps all of it", self.cap),
            Err(error) => format!("because the agent could not store more: {error}"),
        };
        self.is_cut = true;
        self.owed_mark = Some(format!("\n[tender: {} is cut here, {cause}]\n", self.name));
        self.write_mark();
    }

    fn write_mark(&mut self) {
        match self.owed_mark.as_ref().map(|mark| self.file.write_all(mark.as_bytes())) {
            Some(Err(error)) => log(StepError::os("mark a cut in the task's output", error)),
            _ => self.owed_mark = None,
        }
    }
}
