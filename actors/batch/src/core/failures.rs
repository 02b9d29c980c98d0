//! Which of a job's indexes failed, and how, in bounded memory.

use bus_schema::limits::MAX_ARRAY_RANGES;
use bus_schema::v1::{Attempt, Failure, Reason};

/// Enough for every exit code, signal and reason.
const MAX_KINDS: usize = 384;
/// Later kinds lose their details, so that all fit in one message.
const DETAILED_KINDS: usize = 8;
const BRIEF_MESSAGE_BYTES: usize = 160;

#[derive(Debug, Clone, PartialEq)]
struct Kind {
    lowest: Attempt,
    count: u64,
    indexes: Vec<u32>,
}

/// Sorted by lowest index. When there are too many kinds, those of the highest indexes go.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Failures(Vec<Kind>);

impl Failures {
    pub fn record(&mut self, attempt: &Attempt) {
        let listed: usize = self.0.iter().map(|kind| kind.indexes.len()).sum();
        let index = (listed < MAX_ARRAY_RANGES).then_some(attempt.index);
        let how = |it: &Attempt| (it.reason.clone(), it.exit_code, it.signal);
        match self.0.iter_mut().find(|kind| how(&kind.lowest) == how(attempt)) {
            Some(kind) => {
                kind.count += 1;
                kind.indexes.extend(index);
                if attempt.index < kind.lowest.index {
                    kind.lowest = attempt.clone();
                }
            }
            None => {
                let indexes = index.into_iter().collect();
                self.0.push(Kind { lowest: attempt.clone(), count: 1, indexes });
            }
        }
        self.0.sort_by_key(|kind| kind.lowest.index);
        self.0.truncate(MAX_KINDS);
        for Kind { lowest, .. } in self.0.iter_mut().skip(DETAILED_KINDS) {
            lowest.message.truncate(lowest.message.floor_char_boundary(BRIEF_MESSAGE_BYTES));
            (lowest.stderr_tail, lowest.gpus, lowest.ports) = Default::default();
        }
    }

    pub fn list(&self) -> Vec<Failure> {
        let describe = |kind: &Kind| {
            Failure::new(kind.lowest.clone(), kind.count, kind.indexes.iter().copied().collect())
        };
        self.0.iter().map(describe).collect()
    }

    pub fn lowest(&self) -> Option<&Attempt> {
        self.0.first().map(|kind| &kind.lowest)
    }

    /// That of the lowest failed index, as a shell would give it. Never 0.
    pub fn exit_code(&self) -> Option<u8> {
        const SIGKILL: i32 = 9;
        const SIGTERM: i32 = 15;
        const TENDER_FAILED: u8 = 125;
        let attempt = self.lowest()?;
        let code = match (&attempt.reason, attempt.signal, attempt.exit_code) {
            (Some(Reason::ExecFailed), ..) => 127,
            (Some(Reason::OutOfMemory), None, None | Some(0)) => 128 + SIGKILL,
            (
                Some(Reason::TimeLimit | Reason::Stalled | Reason::GpuMemory | Reason::GpuIdle),
                None,
                None | Some(0),
            ) => 128 + SIGTERM,
            (_, Some(signal), _) => signal.saturating_add(128),
            (_, None, code) => code.unwrap_or(0),
        };
        Some(u8::try_from(code).ok().filter(|&code| code > 0).unwrap_or(TENDER_FAILED))
    }
}
