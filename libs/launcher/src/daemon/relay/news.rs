//! What a step's tasks have done, held in order until their caller has read it.

use std::collections::VecDeque;

use crate::Outcome;
use crate::relay::{Answer, Deed, MAX_BYTES};

/// What each event counts beside its bytes, which bounds their number.
const EVENT_BYTES: usize = 64;

struct Event {
    task: u32,
    deed: Deed,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub(super) struct News {
    events: VecDeque<Event>,
    held: usize,
    /// How many events, and how much of stdout and of stderr, have been given up.
    cursor: u64,
    offsets: [u64; 2],
}

impl News {
    /// How many bytes the next event may have.
    pub fn room(&self) -> usize {
        MAX_BYTES.saturating_sub(self.held + EVENT_BYTES * (self.events.len() + 1))
    }

    pub fn add_output(&mut self, task: u32, stream: usize, bytes: &[u8]) {
        self.held += bytes.len();
        let deed = Deed::Wrote { stream, bytes: bytes.len() };
        self.events.push_back(Event { task, deed, bytes: bytes.into() });
    }

    pub fn add_end(&mut self, task: u32, outcome: Outcome) {
        self.events.push_back(Event { task, deed: Deed::Ended(outcome), bytes: Vec::new() });
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn give_up_events(&mut self, cursor: u64) -> Result<(), String> {
        let count = cursor.checked_sub(self.cursor).filter(|&it| it <= self.events.len() as u64);
        let count = count.ok_or_else(|| format!("the event at {cursor} is not held"))?;
        self.held -= self.events.drain(..count as usize).map(|it| it.bytes.len()).sum::<usize>();
        self.cursor = cursor;
        Ok(())
    }

    pub fn as_events(&self) -> (Answer, Vec<u8>) {
        let deeds = self.events.iter().map(|event| (event.task, event.deed.clone()));
        (Answer::Events(deeds.collect()), self.bytes_where(|_| true))
    }

    /// For a caller who reads one task as two streams.
    pub fn give_up_output(&mut self, offsets: [u64; 2]) -> Result<(), String> {
        for (own, offset) in offsets.into_iter().enumerate() {
            for event in &mut self.events {
                if let Deed::Wrote { stream, bytes } = &mut event.deed
                    && *stream == own
                {
                    let done = offset.saturating_sub(self.offsets[own]).min(*bytes as u64);
                    event.bytes.drain(..done as usize);
                    *bytes -= done as usize;
                    self.held -= done as usize;
                    self.offsets[own] += done;
                }
            }
            if offset != self.offsets[own] {
                return Err(format!("the output at offset {offset} is not held"));
            }
        }
        self.events.retain(|event| !matches!(event.deed, Deed::Wrote { bytes: 0, .. }));
        Ok(())
    }

    pub fn as_output(&self) -> (Answer, Vec<u8>) {
        let [stdout, stderr] = [0, 1].map(|own| self.bytes_where(|stream| stream == own));
        let outcome = self.events.iter().find_map(|event| match &event.deed {
            Deed::Ended(outcome) => Some(outcome.clone()),
            Deed::Wrote { .. } => None,
        });
        (Answer::Output { stdout_bytes: stdout.len(), outcome }, [stdout, stderr].concat())
    }

    fn bytes_where(&self, is_wanted: impl Fn(usize) -> bool) -> Vec<u8> {
        let wanted =
            |it: &&Event| matches!(it.deed, Deed::Wrote { stream, .. } if is_wanted(stream));
        self.events.iter().filter(wanted).map(|event| &event.bytes[..]).collect::<Vec<_>>().concat()
    }
}
