//! The public subjects and headers. Every subject is built and taken apart here.

use crate::v1::{AttachOperation, JobOperation, Operation, Verb};
use crate::{AgentName, FrameworkId, ParseError, UserName, quote};

/// On a call: the session that the caller believes is current.
pub const SESSION_HEADER: &str = "Tender-Session";
/// On a refusal: its message, on one line.
pub const ERROR_HEADER: &str = "Nats-Service-Error";
/// On a refusal: [`crate::v1::Code::status`].
pub const ERROR_CODE_HEADER: &str = "Nats-Service-Error-Code";

/// Every framework's calls.
pub const CALLS: &str = "tender.v1.call.>";
/// Those that make a framework known.
pub const SUBSCRIBE_CALLS: &str = "tender.v1.call.*.*.subscribe";
/// Every user's requests about the cluster.
pub const CLUSTER_REQUESTS: &str = "tender.v1.api.*.*";
/// Every user's requests about jobs.
pub const JOB_REQUESTS: &str = "tender.v1.api.*.job.*";
pub const HEALTH_REQUESTS: &str = "tender.v1.api.*.server.health";

pub fn call(framework: &FrameworkId, verb: &Verb) -> String {
    ["tender.v1.call", framework.user.as_str(), framework.name.as_str(), verb.as_str()].join(".")
}

pub fn calls_of(framework: &FrameworkId) -> String {
    format!("tender.v1.call.{framework}.*")
}

pub fn events(framework: &FrameworkId) -> String {
    ["tender.v1.event", framework.user.as_str(), framework.name.as_str()].join(".")
}

/// The events of all of a user's frameworks.
pub fn events_of(user: &UserName) -> String {
    format!("tender.v1.event.{user}.>")
}

/// All of a user's calls and requests.
pub fn sent_by(user: &UserName) -> [String; 2] {
    [format!("tender.v1.call.{user}.>"), format!("tender.v1.api.{user}.>")]
}

/// `operation` is all that follows the user, such as `job.submit`.
pub fn request(user: &UserName, operation: &str) -> String {
    format!("tender.v1.api.{user}.{operation}")
}

pub fn cluster_request(user: &UserName, operation: &Operation) -> String {
    request(user, operation.as_str())
}

/// Every server answers for itself.
pub fn health_request(user: &UserName) -> String {
    format!("tender.v1.api.{user}.server.health")
}

pub fn job_request(user: &UserName, operation: &JobOperation) -> String {
    format!("tender.v1.api.{user}.job.{operation}")
}

/// Logs stay on the agent that ran the task, so that agent answers for them.
pub fn logs_request(user: &UserName, agent: &AgentName) -> String {
    format!("tender.v1.api.{user}.logs.{agent}")
}

/// Every user's requests for the logs on one agent.
pub fn logs_requests(agent: &AgentName) -> String {
    format!("tender.v1.api.*.logs.{agent}")
}

/// A running task's agent answers for its stdin, its terminal and the commands run inside it.
pub fn attach_request(user: &UserName, agent: &AgentName, operation: &AttachOperation) -> String {
    format!("tender.v1.api.{user}.attach.{agent}.{operation}")
}

/// Every user's requests about the tasks that run on one agent.
pub fn attach_requests(agent: &AgentName) -> String {
    format!("tender.v1.api.*.attach.{agent}.*")
}

pub fn is_attach_request(subject: &str) -> bool {
    subject.split('.').nth(4) == Some("attach")
}

pub fn parse_attach(subject: &str) -> Result<(UserName, AttachOperation), ParseError> {
    let (user, rest) = parse_caller(subject)?;
    Ok((user, rest.rsplit('.').next().unwrap_or_default().into()))
}

pub fn inbox_prefix(user: &UserName) -> String {
    format!("_INBOX_{user}")
}

/// Whether an answer to `user` may go to `reply`. The caller picks that subject, so without this
/// check it could have a server publish anywhere.
pub fn is_inbox_of(reply: &str, user: &UserName) -> bool {
    let Some((prefix, _)) = reply.split_once('.') else { return false };
    prefix == "_INBOX" || prefix.strip_prefix("_INBOX_") == Some(user.as_str())
}

/// The user that a call or request speaks for, and the rest of its subject.
pub fn parse_caller(subject: &str) -> Result<(UserName, &str), ParseError> {
    let rest =
        subject.strip_prefix("tender.v1.call.").or_else(|| subject.strip_prefix("tender.v1.api."));
    let rest =
        rest.ok_or_else(|| ParseError(format!("{} is not a call or a request", quote(subject))))?;
    let (user, rest) = rest.split_once('.').unwrap_or((rest, ""));
    Ok((user.parse()?, rest))
}

pub fn parse_call(subject: &str) -> Result<(FrameworkId, Verb), ParseError> {
    let (user, rest) = parse_caller(subject)?;
    let form = "send calls to tender.v1.call.<user>.<framework>.<verb>";
    let (name, verb) = rest
        .split_once('.')
        .ok_or_else(|| ParseError(format!("{} has no verb: {form}", quote(subject))))?;
    Ok((FrameworkId::new(user, name.parse()?), verb.into()))
}
