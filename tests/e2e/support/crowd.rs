//! Frameworks that run by themselves in the background, over one NATS connection.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use async_nats::Client;
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use super::{Cluster, PATIENCE};

/// It keeps `count` tasks of one shape running `sleep`, and declines what it cannot use.
#[derive(Clone, Default)]
pub struct Manner {
    count: u64,
    shape: Value,
    sleep: &'static str,
    declares: bool,
    preemptible: bool,
    gang: bool,
    once: bool,
}

impl Manner {
    pub fn declining() -> Self {
        Self::default()
    }

    pub fn classic(count: u64, shape: Value, sleep: &'static str) -> Self {
        Self { count, shape, sleep, ..Self::default() }
    }

    pub fn declared(count: u64, shape: Value, sleep: &'static str) -> Self {
        Self { declares: true, ..Self::classic(count, shape, sleep) }
    }

    pub fn preemptible(self) -> Self {
        Self { preemptible: true, ..self }
    }

    pub fn gang(self) -> Self {
        Self { gang: true, ..self }
    }

    /// Tasks that end are not replaced.
    pub fn once(self) -> Self {
        Self { once: true, ..self }
    }

    fn slots_in(&self, offer: &Value) -> u64 {
        let needs = self.shape.as_object().into_iter().flatten();
        needs
            .map(|(kind, need)| {
                (offer["resources"][kind].as_f64().unwrap() / need.as_f64().unwrap()) as u64
            })
            .min()
            .unwrap_or(0)
    }
}

#[derive(Clone, Default)]
pub struct Tally {
    pub offers: usize,
    pub slots_per_event: Vec<u64>,
    pub running: BTreeSet<String>,
    pub finals: Vec<Value>,
}

#[derive(Clone)]
struct Line {
    client: Client,
    id: String,
}

impl Line {
    /// The reply, which may be a refusal.
    async fn call(&self, verb: &str, body: Value) -> Value {
        let reply = self
            .client
            .request(format!("tender.v1.call.{}.{verb}", self.id), body.to_string().into());
        serde_json::from_slice(&reply.await.unwrap().payload).unwrap()
    }
}

pub struct Member<'a> {
    crowd: &'a Crowd,
    line: Line,
    tally: Arc<Mutex<Tally>>,
}

impl Member<'_> {
    pub fn tally(&self) -> Tally {
        self.tally.lock().unwrap().clone()
    }

    pub fn call(&self, verb: &str, body: Value) {
        let reply = self.crowd.runtime.block_on(self.line.call(verb, body));
        assert!(reply.get("error").is_none(), "{verb} was refused: {reply}");
    }
}

pub struct Crowd {
    runtime: Runtime,
    client: Client,
    user: String,
}

impl Crowd {
    pub fn new(cluster: &Cluster) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let connection = cluster.connection();
        let options = connection.options().unwrap().request_timeout(Some(PATIENCE));
        let client = runtime.block_on(options.connect(&connection.url)).unwrap();
        Self { runtime, client, user: cluster.user().to_owned() }
    }

    /// Subscribes a framework, in a role of the same name.
    pub fn join(&self, name: &str, manner: Manner) -> Member<'_> {
        let line = Line { client: self.client.clone(), id: format!("{}.{name}", self.user) };
        let mut events = self
            .runtime
            .block_on(self.client.subscribe(format!("tender.v1.event.{}", line.id)))
            .unwrap();
        let member = Member { crowd: self, line: line.clone(), tally: Arc::default() };
        member.call("subscribe", json!({"roles": [name], "preemptible": manner.preemptible, "suppressed": manner.declares}));
        if manner.declares {
            member.call("demand", json!({"wants": [{"id": "w", "count": manner.count, "resources": manner.shape, "gang": manner.gang}]}));
            member.call("revive", json!({}));
        }
        let mut driver =
            Driver { line, manner, tally: member.tally.clone(), named: 0, live: BTreeSet::new() };
        self.runtime.spawn(async move {
            while let Some(message) = events.next().await {
                let envelope: Value = serde_json::from_slice(&message.payload).unwrap();
                match (
                    envelope["event"]["offers"].as_array(),
                    envelope["event"]["updates"].as_array(),
                ) {
                    (Some(offers), _) => driver.on_offers(offers).await,
                    (_, Some(updates)) => driver.on_updates(updates).await,
                    _ => drop(driver.line.call("heartbeat", json!({})).await),
                }
            }
        });
        member
    }
}

struct Driver {
    line: Line,
    manner: Manner,
    tally: Arc<Mutex<Tally>>,
    named: u64,
    live: BTreeSet<String>,
}

impl Driver {
    async fn on_offers(&mut self, offers: &[Value]) {
        let (mut tasks, mut used, mut unused) = (Vec::new(), Vec::new(), Vec::new());
        for offer in offers {
            let slots = self
                .manner
                .slots_in(offer)
                .min(self.manner.count - (self.live.len() + tasks.len()) as u64);
            for _ in 0..slots {
                self.named += 1;
                let (id, command) = (self.named.to_string(), ["sleep", self.manner.sleep]);
                tasks.push(json!({"id": id, "offer": offer["id"], "command": command, "resources": self.manner.shape}));
            }
            if slots > 0 { used.push(&offer["id"]) } else { unused.push(&offer["id"]) }
        }
        {
            let mut tally = self.tally.lock().unwrap();
            tally.offers += offers.len();
            tally
                .slots_per_event
                .push(offers.iter().map(|offer| self.manner.slots_in(offer)).sum());
        }
        if !unused.is_empty() {
            self.line.call("decline", json!({"offers": unused})).await;
        }
        if !used.is_empty() {
            let reply = self.line.call("accept", json!({"offers": used, "tasks": tasks})).await;
            self.live.extend(
                reply["accepted"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .map(|id| id.as_str().unwrap().to_owned()),
            );
        }
    }

    async fn on_updates(&mut self, updates: &[Value]) {
        let mut acks = Vec::new();
        for update in updates {
            let (task, mut tally) = (update["task"].as_str().unwrap(), self.tally.lock().unwrap());
            if update["state"] == "running" {
                tally.running.insert(task.to_owned());
            } else if update["final"] == true {
                tally.running.remove(task);
                tally.finals.extend(self.live.remove(task).then(|| update.clone()));
                acks.push(json!({"task": task, "version": update["version"]}));
            }
        }
        if !acks.is_empty() {
            if self.manner.once {
                self.line.call("demand", json!({"wants": []})).await;
            }
            self.line.call("ack", json!({"updates": acks})).await;
        }
    }
}
