//! What every part of a proxy may read, and where each leaves what it wants done.

use std::sync::Arc;

use bus_schema::FrameworkId;
use bus_schema::codec::read_body;
use bus_schema::internal::{Directory, Epoch, Post, RoleTable, Time};
use bus_schema::v1::{Code, Envelope, Event, Problem};
use serde::de::DeserializeOwned;

use super::Effect;

/// A reply must fit one message however many items the call got wrong.
const MAX_WARNINGS: usize = 32;

pub struct Context {
    pub id: FrameworkId,
    pub now: Time,
    /// Of the proxies' lease.
    pub epoch: Epoch,
    pub roles: Arc<RoleTable>,
    pub users: Arc<Directory>,
}

#[derive(Default)]
pub struct Outbox {
    pub effects: Vec<Effect>,
    /// For the reply to the call in hand.
    pub warnings: Vec<Problem>,
    /// The session that events go to, and the `seq` of the last one.
    stream: Option<(u64, u64)>,
    last_event: Time,
}

impl Outbox {
    pub fn new(now: Time) -> Self {
        Self { last_event: now, ..Self::default() }
    }

    pub fn open_stream(&mut self, session: u64, last_seq: u64) {
        self.stream = Some((session, last_seq));
    }

    pub fn close_stream(&mut self) {
        self.stream = None;
    }

    pub fn last_event(&self) -> Time {
        self.last_event
    }

    pub fn emit(&mut self, now: Time, event: Event) {
        let Some((session, seq)) = &mut self.stream else { return };
        *seq += 1;
        self.last_event = now;
        self.effects.push(Effect::Event(Envelope::new(*session, *seq, event)));
    }

    pub fn post(&mut self, post: Post) {
        self.effects.push(Effect::Post(post));
    }

    pub fn warn(&mut self, code: Code, message: String) {
        if self.warnings.len() < MAX_WARNINGS {
            self.warnings.push(Problem::new(code, message));
        }
    }

    /// Reads the body of a call, and warns of the fields in it that mean nothing.
    pub fn read<T: DeserializeOwned>(&mut self, body: &[u8]) -> Result<T, Problem> {
        let body = read_body(body)?;
        self.warnings.extend(body.unknown_fields.iter().map(|path| Problem::ignored_field(path)));
        Ok(body.value)
    }
}
