//! What pumps and tickers put into mailboxes.

use std::sync::Arc;

use async_nats::{HeaderMap, Subject};
use bus_schema::codec::Encoding;
use bus_schema::internal::in_job::IN_JOB_HEADER;
use bus_schema::internal::{Directory, ShardQuery, agent_inbox, sending_agent};
use bus_schema::subject;
use bus_schema::v1::{Code, Problem};
use bytes::Bytes;
use tracing::warn;

use crate::metrics::Receipt;
use crate::trace::TRACEPARENT_HEADER;
use crate::turns::Turn;

/// A message from another actor.
#[derive(Debug)]
pub struct Inbound<T> {
    pub subject: Subject,
    pub message: T,
}

impl<T> actix::Message for Inbound<T> {
    type Result = ();
}

/// The messages that were waiting on one subscription, oldest first.
#[derive(Debug)]
pub struct InboundBatch<T>(pub Vec<Inbound<T>>);

impl<T> actix::Message for InboundBatch<T> {
    type Result = ();
}

/// A question to a shard. Answer it with [`crate::Bus::answer`].
#[derive(Debug)]
pub struct Query {
    pub query: ShardQuery,
    pub reply: QueryReply,
}

impl actix::Message for Query {
    type Result = ();
}

#[derive(Debug)]
pub struct QueryReply {
    pub(crate) subject: Subject,
    pub(crate) encoding: Encoding,
}

/// A message on a public subject, as it came.
#[derive(Debug)]
pub struct Request {
    pub subject: Subject,
    pub payload: Bytes,
    pub reply: ReplyTo,
    headers: Option<HeaderMap>,
}

impl actix::Message for Request {
    type Result = ();
}

impl Request {
    /// Comes before anything else is done with a user's request. The default inbox is shared by servers
    /// and administrators, so nobody else is answered there.
    pub fn screen(&mut self, users: &Directory) -> Result<(), Problem> {
        let caller = subject::parse_caller(&self.subject).ok().map(|(user, _)| user);
        let is_trusted = caller.as_ref().map_or(!users.enforced, |user| users.is_trusted(user));
        if let Some(reply) = self.reply.0.take_if(|it| it.starts_with("_INBOX.") && !is_trusted) {
            let request = self.subject.as_str();
            warn!(request, %reply, "refused: only administrators may use the default inbox");
            // Its sender will think that it was lost, and repeat it.
            return Err(Problem::new(Code::NotPermitted, "the default inbox is not this user's"));
        }
        caller.map_or(Ok(()), |user| users.require_present(&user))
    }

    pub fn is_from_a_job(&self) -> bool {
        self.header(IN_JOB_HEADER).is_some()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.as_ref()?.get(name).map(|value| value.as_str())
    }

    pub fn traceparent(&self) -> Option<&str> {
        // Some clients put header names into HTTP's canonical case.
        self.header(TRACEPARENT_HEADER).or_else(|| self.header("Traceparent"))
    }
}

impl From<async_nats::Message> for Request {
    fn from(message: async_nats::Message) -> Self {
        let inbox = message.reply.filter(|reply| may_answer(&message.subject, reply));
        let reply = ReplyTo(inbox, Receipt::issue(&message.subject), None);
        Self { subject: message.subject, payload: message.payload, reply, headers: message.headers }
    }
}

/// Where a request's answer goes: the caller's inbox, or nowhere if it named none or any other subject.
#[derive(Debug, Clone, Default)]
pub struct ReplyTo(pub(crate) Option<Subject>, pub(crate) Receipt, pub(crate) Option<Arc<Turn>>);

impl ReplyTo {
    pub fn is_awaited(&self) -> bool {
        self.0.is_some()
    }
}

fn may_answer(request: &str, reply: &str) -> bool {
    let allowed = match subject::parse_caller(request) {
        Ok((user, _)) => subject::is_inbox_of(reply, &user),
        Err(_) => match sending_agent(request) {
            Some(agent) => reply.starts_with(&agent_inbox(agent)),
            // A caller whose name is not valid can still be told so, in the default inbox.
            None => reply.starts_with("_INBOX."),
        },
    };
    if !allowed {
        warn!(request, reply, "not answering: the reply subject is not in the caller's inbox");
    }
    allowed
}

/// Time has passed.
#[derive(Debug, Clone, Copy)]
pub struct Tick;

impl actix::Message for Tick {
    type Result = ();
}
