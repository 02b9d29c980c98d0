//! Answers NATS service discovery, as `nats micro` and the clients' service APIs ask it.
//!
//! The client's own responder counts only requests that pass through it, and panics on one that has
//! no reply subject.

use std::time::SystemTime;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::select_all;
use serde_json::{Value, json};
use tender_runtime::metrics::Endpoint;
use tender_runtime::{Bus, ServerId};
use tracing::debug;

const SERVICE: &str = "tender";

#[derive(Clone, Copy)]
enum Verb {
    Ping,
    Info,
    Stats,
}

struct Instance {
    id: String,
    hostname: String,
    started: String,
}

/// Subscribes, and answers from then on.
pub async fn start(bus: &Bus, id: ServerId) -> Result<()> {
    let hostname = nix::unistd::gethostname().context("cannot read the hostname")?;
    let instance = Instance {
        id: format!("{id:016x}"),
        hostname: hostname.to_string_lossy().into_owned(),
        started: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
    };
    let mut subscriptions = Vec::new();
    for (word, verb) in [("PING", Verb::Ping), ("INFO", Verb::Info), ("STATS", Verb::Stats)] {
        for scope in [String::new(), format!(".{SERVICE}"), format!(".{SERVICE}.{}", instance.id)] {
            let subscription = bus.client().subscribe(format!("$SRV.{word}{scope}")).await;
            let requests = subscription.context("cannot subscribe to service discovery")?;
            subscriptions.push(requests.map(move |request| (verb, request.reply)));
        }
    }
    let (mut requests, client) = (select_all(subscriptions), bus.client().clone());
    tokio::spawn(async move {
        while let Some((verb, reply)) = requests.next().await {
            // The sender picks it, and must not have a server publish on a subject that means something.
            let Some(reply) = reply.filter(|it| is_inbox(it)) else {
                debug!("not answering service discovery: the reply subject is no inbox");
                continue;
            };
            // Past the bus's queue, which a flood of these must not fill.
            let answer = instance.answer(verb).to_string();
            if let Err(error) = client.publish(reply, answer.into()).await {
                debug!(%error, "cannot answer service discovery");
            }
        }
    });
    Ok(())
}

fn is_inbox(subject: &str) -> bool {
    subject.starts_with("_INBOX.") || subject.starts_with("_INBOX_")
}

impl Instance {
    fn answer(&self, verb: Verb) -> Value {
        let mut answer = json!({
            "name": SERVICE,
            "id": self.id,
            "version": env!("CARGO_PKG_VERSION"),
            "metadata": {"hostname": self.hostname},
        });
        answer["type"] = match verb {
            Verb::Ping => "io.nats.micro.v1.ping_response".into(),
            Verb::Info => {
                answer["description"] = env!("CARGO_PKG_DESCRIPTION").into();
                answer["endpoints"] = Endpoint::ALL.into_iter().map(info).collect();
                "io.nats.micro.v1.info_response".into()
            }
            Verb::Stats => {
                answer["started"] = self.started.as_str().into();
                answer["endpoints"] = Endpoint::ALL.into_iter().map(stats).collect();
                "io.nats.micro.v1.stats_response".into()
            }
        };
        answer
    }
}

fn info(endpoint: Endpoint) -> Value {
    json!({
        "name": endpoint.name(),
        "subject": endpoint.subject(),
        "queue_group": "",
        "metadata": {},
    })
}

fn stats(endpoint: Endpoint) -> Value {
    let stats = endpoint.stats();
    // Clients read it as a signed 64-bit number.
    let nanos = i64::try_from(stats.time.as_nanos()).unwrap_or(i64::MAX).unsigned_abs();
    json!({
        "name": endpoint.name(),
        "subject": endpoint.subject(),
        "queue_group": "",
        "num_requests": stats.requests,
        "num_errors": stats.refusals,
        "last_error": stats.last_refusal.map(|it| format!("{}:{it}", it.status())).unwrap_or_default(),
        "processing_time": nanos,
        "average_processing_time": nanos.checked_div(stats.requests).unwrap_or(0),
    })
}
