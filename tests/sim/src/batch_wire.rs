//! Batch's calls and their replies as JSON, as its actor puts them on the bus.

use bus_schema::v1::{Problem, Verb};
use serde_json::{Value, from_value};
use tender_batch::core::{Call, CallReply};

/// Stands for the verb of `fit`.
pub const FITS: &str = "fit";

fn json(body: &impl serde::Serialize) -> String {
    // The proxy refuses this, which the checkers report.
    serde_json::to_string(body).unwrap_or_else(|error| error.to_string())
}

/// `None` for a question about the cluster.
pub fn write(call: Call) -> Option<(Verb, String)> {
    Some(match call {
        Call::Subscribe(body) => (Verb::Subscribe, json(&body)),
        Call::Revive(body) => (Verb::Revive, json(&body)),
        Call::Demand(body) => (Verb::Demand, json(&body)),
        Call::Accept(body) => (Verb::Accept, json(&body)),
        Call::Decline(body) => (Verb::Decline, json(&body)),
        Call::Kill(body) => (Verb::Kill, json(&body)),
        Call::Extend(body) => (Verb::Extend, json(&body)),
        Call::Ack(body) => (Verb::Ack, json(&body)),
        Call::Reconcile(body) => (Verb::Reconcile, json(&body)),
        Call::Heartbeat => (Verb::Heartbeat, "{}".into()),
        Call::Explain(_) | Call::Fit(..) => return None,
    })
}

pub fn read(verb: &Verb, body: Value) -> Result<CallReply, Problem> {
    let reply = match verb {
        Verb::Subscribe => from_value(body).map(CallReply::Subscribed),
        Verb::Demand => from_value(body).map(CallReply::Demanded),
        Verb::Accept => from_value(body).map(CallReply::Accepted),
        _ if verb.as_str() == FITS => from_value(body).map(Box::new).map(CallReply::Fits),
        _ => Ok(CallReply::Done),
    };
    reply.map_err(|error| Problem::new("unreadable".into(), error.to_string()))
}
