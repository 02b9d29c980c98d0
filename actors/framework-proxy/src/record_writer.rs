//! Store, then reply: when a framework's record is written, and which replies wait for that.
//!
//! It has no clock and does no I/O, so the product and the simulator both run it. `To` stands for a caller.

use bus_schema::internal::Time;
use bus_schema::v1::{Code, Problem, Reply, Verb};
use bus_schema::{FrameworkId, Seconds};

use crate::{Answer, Effect, Record};

const MAX_WAITING_REPLIES: usize = 1024;
/// Nothing waits for batch's demand to be stored, and the write would compete with a job's start.
const BATCH_DEMAND_LINGER: Seconds = Seconds::from_millis(50);

type Replies<To> = Vec<(To, Reply<Answer>)>;

pub struct RecordWriter<To> {
    is_batch: bool,
    /// The newest record that is not yet on its way to the store; older ones need never be written.
    /// An inner `None` deletes it.
    unsaved: Option<Option<Record>>,
    /// Until then `unsaved` is kept back.
    lingers_until: Option<Time>,
    /// These go out once `unsaved` is stored, so that what they confirm survives a failover.
    waiting: Replies<To>,
    writing: Option<(Option<Record>, Replies<To>)>,
}

fn not_stored(cause: &str) -> Problem {
    let message =
        format!("this is in force but not yet stored, so a server failover could undo it: {cause}");
    Problem::new(Code::Unavailable, message)
}

impl<To> RecordWriter<To> {
    pub fn new(framework: &FrameworkId) -> Self {
        Self {
            is_batch: framework.is_batch(),
            unsaved: None,
            lingers_until: None,
            waiting: Vec::new(),
            writing: None,
        }
    }

    /// Takes the reply to a call that had these effects, and gives it back if it need not wait.
    pub fn hold(
        &mut self,
        now: Time,
        verb: &Verb,
        effects: &[Effect],
        to: To,
        mut reply: Reply<Answer>,
    ) -> Option<(To, Reply<Answer>)> {
        if !effects.iter().any(|effect| matches!(effect, Effect::Store(_))) {
            return Some((to, reply));
        }
        if !self.is_batch || *verb != Verb::Demand {
            self.lingers_until = None;
        } else if self.unsaved.is_none() {
            self.lingers_until = Some(now + BATCH_DEMAND_LINGER);
        }
        // Batch declares its demand again after any gap, so it need not wait for the store. But a
        // session's number that was not stored could be given to its successor too.
        if self.is_batch && *verb != Verb::Subscribe {
            return Some((to, reply));
        }
        if self.waiting.len() >= MAX_WAITING_REPLIES {
            reply.warnings.push(not_stored("too many calls are waiting for the store"));
            return Some((to, reply));
        }
        self.waiting.push((to, reply));
        None
    }

    /// For each [`Effect::Store`].
    pub fn store(&mut self, record: Option<Record>) {
        self.unsaved = Some(record);
    }

    /// When a record that is kept back is to be written.
    pub fn next_due(&self) -> Option<Time> {
        self.lingers_until
    }

    pub fn is_idle(&self) -> bool {
        self.unsaved.is_none() && self.writing.is_none()
    }

    /// The record to write now, if there is one. [`Self::end_write`] must follow.
    pub fn begin_write(&mut self, now: Time) -> Option<Option<Record>> {
        self.lingers_until.take_if(|until| *until <= now);
        if self.writing.is_some() || self.lingers_until.is_some() {
            return None;
        }
        let record = self.unsaved.take()?;
        self.writing = Some((record.clone(), std::mem::take(&mut self.waiting)));
        Some(record)
    }

    /// Returns the replies that have waited for the write. After a failure it is due again.
    pub fn end_write(&mut self, failure: Option<&str>) -> Replies<To> {
        let Some((record, mut replies)) = self.writing.take() else { return Vec::new() };
        if let Some(cause) = failure {
            self.unsaved.get_or_insert(record);
            replies.iter_mut().for_each(|(_, reply)| reply.warnings.push(not_stored(cause)));
        }
        replies
    }
}

#[cfg(test)]
mod tests {
    use bus_schema::v1::Empty;

    use super::*;

    /// A call that changes the record. Returns the warnings of its reply, if that does not wait.
    fn call(writer: &mut RecordWriter<usize>, caller: usize) -> Option<usize> {
        let reply = Reply::new(Answer::Done(Empty::new()), Vec::new());
        let at_once = writer.hold(Time(0), &Verb::Teardown, &[Effect::Store(None)], caller, reply);
        writer.store(None);
        at_once.map(|(_, reply)| reply.warnings.len())
    }

    fn answered(replies: Replies<usize>) -> Vec<(usize, usize)> {
        replies.into_iter().map(|(caller, reply)| (caller, reply.warnings.len())).collect()
    }

    #[test]
    fn a_reply_waits_for_a_write_that_began_after_its_call_or_says_that_it_has_not() {
        let mut writer = RecordWriter::new(&"ann.sweep".parse().unwrap());
        assert_eq!(call(&mut writer, 1), None);
        assert!(writer.begin_write(Time(0)).is_some());
        assert_eq!(call(&mut writer, 2), None);
        assert!(writer.begin_write(Time(0)).is_none());
        assert_eq!(answered(writer.end_write(None)), [(1, 0)]);
        assert!(writer.begin_write(Time(0)).is_some());
        assert_eq!(answered(writer.end_write(Some("no leader"))), [(2, 1)]);
        assert!(!writer.is_idle());

        assert!((0..MAX_WAITING_REPLIES).all(|caller| call(&mut writer, caller).is_none()));
        assert_eq!(call(&mut writer, 0), Some(1));
    }
}
