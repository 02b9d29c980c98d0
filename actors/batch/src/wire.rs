//! Between the core's inputs and calls and the public subjects.

use bus_schema::codec::{CodecError, Encoding, read_body};
use bus_schema::v1::{Code, Empty, JobOperation, Operation, Problem, Reply, Submit, Verb};
use bus_schema::{FrameworkId, quote, subject};
use serde::de::DeserializeOwned;
use tender_runtime::Request;
use tender_runtime::trace::Span;

use crate::core::{Call, CallId, CallReply, Caller, Control, Input, JobRequest};
use crate::spans::{self, Asker};

pub fn read_request(request: &Request) -> Result<Input<Asker>, Problem> {
    fn body<T: DeserializeOwned>(bytes: &[u8], unknown: &mut Vec<String>) -> Result<T, Problem> {
        let body = read_body(bytes)?;
        *unknown = body.unknown_fields;
        Ok(body.value)
    }
    let (user, rest) = subject::parse_caller(&request.subject)
        .map_err(|cause| Problem::new(Code::BadRequest, cause.to_string()))?;
    let (bytes, mut unknown) = (&request.payload, Vec::new());
    let parsed = match JobOperation::from(rest.strip_prefix("job.").unwrap_or(rest)) {
        JobOperation::Submit => JobRequest::Submit(Box::new(body::<Submit>(bytes, &mut unknown)?)),
        JobOperation::List => JobRequest::List(body(bytes, &mut unknown)?),
        JobOperation::Status => JobRequest::Status(body(bytes, &mut unknown)?),
        JobOperation::Follow => JobRequest::Follow(body(bytes, &mut unknown)?),
        JobOperation::Tasks => JobRequest::Tasks(body(bytes, &mut unknown)?),
        JobOperation::Cancel => JobRequest::Cancel(body(bytes, &mut unknown)?),
        JobOperation::Why => JobRequest::Why(body(bytes, &mut unknown)?),
        JobOperation::Usage => JobRequest::Usage(body(bytes, &mut unknown)?),
        JobOperation::Output => JobRequest::Output(body(bytes, &mut unknown)?),
        JobOperation::Update => JobRequest::Update(body(bytes, &mut unknown)?),
        JobOperation::Hold => JobRequest::Control(Control::Hold, body(bytes, &mut unknown)?),
        JobOperation::Release => JobRequest::Control(Control::Release, body(bytes, &mut unknown)?),
        JobOperation::Requeue => JobRequest::Control(Control::Requeue, body(bytes, &mut unknown)?),
        other => {
            let (other, known) = (quote(other.as_str()), JobOperation::KNOWN.join(", "));
            let message = format!("{other} is not a request about jobs: use one of {known}");
            return Err(Problem::new(Code::UnknownVerb, message));
        }
    };
    // A field that was meant to narrow a cancel, or to give a job its GPU, must not be passed over.
    let is_strict = matches!(
        parsed,
        JobRequest::Submit(_)
            | JobRequest::Cancel(_)
            | JobRequest::Update(_)
            | JobRequest::Control(..)
    );
    if let Some(field) = unknown.first().filter(|_| is_strict) {
        let message = format!("the field {} is unknown, so nothing was done", quote(field));
        return Err(Problem::new(Code::UnknownField, message));
    }
    let warnings = unknown.iter().map(|field| Problem::ignored_field(field)).collect();
    let span = match &parsed {
        JobRequest::Submit(_) => spans::start_submit(request).text("tender.user", &user),
        _ => Span::default(),
    };
    let traceparent = span.traceparent();
    let reply = Asker { reply: request.reply.clone(), span };
    let from = Caller { user, is_in_job: request.is_from_a_job(), reply, warnings, traceparent };
    Ok(Input::Request { from, request: parsed })
}

pub fn read_image_proposal(request: &Request) -> Result<Input<Asker>, Problem> {
    let reply = Asker { reply: request.reply.clone(), span: Span::default() };
    Ok(Input::ImageProposed { reply, proposal: read_body(&request.payload)?.value })
}

/// A call, ready to publish.
pub struct Outgoing {
    pub subject: String,
    pub reply: String,
    pub payload: Vec<u8>,
}

/// The reply subject ends with the call's verb and id, so nothing need be remembered to read its answer.
pub fn write_call(inbox: &str, id: CallId, call: &Call) -> Result<Outgoing, CodecError> {
    let json = Encoding::Json;
    let (verb, payload) = match call {
        Call::Subscribe(body) => (Verb::Subscribe, json.encode(body)?),
        Call::Revive(body) => (Verb::Revive, json.encode(body)?),
        Call::Demand(body) => (Verb::Demand, json.encode(body)?),
        Call::Accept(body) => (Verb::Accept, json.encode(body)?),
        Call::Decline(body) => (Verb::Decline, json.encode(body)?),
        Call::Kill(body) => (Verb::Kill, json.encode(body)?),
        Call::Extend(body) => (Verb::Extend, json.encode(body)?),
        Call::Ack(body) => (Verb::Ack, json.encode(body)?),
        Call::Reconcile(body) => (Verb::Reconcile, json.encode(body)?),
        Call::Explain(body) => (Verb::Explain, json.encode(body)?),
        Call::Heartbeat => (Verb::Heartbeat, Vec::new()),
        Call::Fit(want) => {
            let subject = subject::cluster_request(&FrameworkId::batch().user, &Operation::Fit);
            let reply = format!("{inbox}.{}.{}", Operation::Fit, id.0);
            return Ok(Outgoing { subject, reply, payload: json.encode(want)? });
        }
    };
    let subject = subject::call(&FrameworkId::batch(), &verb);
    Ok(Outgoing { subject, reply: format!("{inbox}.{verb}.{}", id.0), payload })
}

pub fn read_answer(message: &Request) -> Option<Input<Asker>> {
    fn body<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
        let unreadable = |cause| {
            Problem::new(Code::OutcomeUnknown, format!("an answer cannot be read: {cause}"))
        };
        Ok(Reply::read(bytes).map_err(unreadable)??.body)
    }
    let mut tokens = message.subject.rsplit('.');
    let (call, verb) = (CallId(tokens.next()?.parse().ok()?), tokens.next()?);
    let bytes = &message.payload;
    let outcome = match Verb::from(verb) {
        // That is how NATS says that nobody is subscribed.
        _ if bytes.is_empty() => {
            Err(Problem::new(Code::Unavailable, "no framework proxy is running"))
        }
        _ if verb == Operation::Fit.as_str() => body(bytes).map(Box::new).map(CallReply::Fits),
        Verb::Subscribe => body(bytes).map(CallReply::Subscribed),
        Verb::Demand => body(bytes).map(CallReply::Demanded),
        Verb::Accept => body(bytes).map(CallReply::Accepted),
        Verb::Explain => body(bytes).map(CallReply::Explained),
        _ => body(bytes).map(|Empty { .. }| CallReply::Done),
    };
    Some(Input::Answered { call, outcome })
}
