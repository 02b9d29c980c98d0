//! A framework that uses nothing but NATS and JSON.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use async_nats::{Client, HeaderMap, Message, Request, Subscriber};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tender_client::Connection;
use tokio::runtime::Runtime;

use super::PATIENCE;

pub struct Framework {
    /// `<user>.<framework>`.
    id: String,
    client: Client,
    events: Option<Subscriber>,
    /// What has arrived and not been asked for yet: the kind of event, and one of its items.
    unread: VecDeque<(String, Value)>,
    runtime: Runtime,
}

impl Framework {
    pub fn connect(connection: &Connection, name: &str) -> Self {
        Self::connect_as(connection, connection.user().unwrap().as_str(), name)
    }

    /// Speaks for another user, as the administrator of a `tender dev` cluster may.
    pub fn connect_as(connection: &Connection, user: &str, name: &str) -> Self {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let id = format!("{user}.{name}");
        let (client, events) = runtime.block_on(async {
            let options = connection.options().unwrap().request_timeout(Some(PATIENCE));
            let options = options.custom_inbox_prefix(format!("_INBOX_{user}"));
            let client = options.connect(&connection.url).await.unwrap();
            let events = client.subscribe(format!("tender.v1.event.{id}")).await.unwrap();
            (client, events)
        });
        Self { id, client, events: Some(events), unread: VecDeque::new(), runtime }
    }

    /// How many messages anyone sends to a subject while `work` is done.
    pub fn overhear(&self, subject: &str, work: impl FnOnce()) -> usize {
        let marker = || self.client.publish(subject.to_owned(), "".into());
        let mut heard = self.runtime.block_on(async {
            let mut heard = self.client.subscribe(subject.to_owned()).await.unwrap();
            marker().await.unwrap();
            heard.next().await.unwrap();
            heard
        });
        work();
        self.runtime.block_on(async {
            marker().await.unwrap();
            heard.by_ref().take_while(|it| std::future::ready(!it.payload.is_empty())).count().await
        })
    }

    /// Any request, and its whole reply.
    #[track_caller]
    pub fn request(&self, subject: &str, headers: &[(&str, &str)], body: &[u8]) -> Message {
        let mut map = HeaderMap::new();
        headers.iter().for_each(|&(name, value)| map.insert(name, value));
        let request = Request::new().headers(map).payload(body.to_vec().into());
        let reply = self.runtime.block_on(self.client.send_request(subject.to_owned(), request));
        reply.unwrap_or_else(|error| panic!("{subject}: {error}"))
    }

    #[track_caller]
    pub fn call_raw(&self, verb: &str, headers: &[(&str, &str)], body: &[u8]) -> Message {
        self.request(&format!("tender.v1.call.{}.{verb}", self.id), headers, body)
    }

    /// The reply to a call with no body, or `None` if nobody answers.
    pub fn try_request(&self, verb: &str) -> Option<Value> {
        let request = self.client.request(format!("tender.v1.call.{}.{verb}", self.id), "".into());
        Some(serde_json::from_slice(&self.runtime.block_on(request).ok()?.payload).unwrap())
    }

    /// The reply, which may be a refusal.
    #[track_caller]
    pub fn try_call(&self, verb: &str, body: Value) -> Value {
        let reply = self.call_raw(verb, &[], body.to_string().as_bytes());
        serde_json::from_slice(&reply.payload).unwrap()
    }

    /// The reply to a call that must not be refused.
    #[track_caller]
    pub fn call(&self, verb: &str, body: Value) -> Value {
        let reply = self.try_call(verb, body);
        assert!(reply.get("error").is_none(), "{verb} was refused: {reply}");
        reply
    }

    /// The oldest offer, update or rescind that is `wanted` and was not returned before. Others stay
    /// for later. `wanted` is given the kind of event and one of its items.
    #[track_caller]
    pub fn next(&mut self, wanted: impl Fn(&str, &Value) -> bool) -> (String, Value) {
        let (deadline, mut looked) = (Instant::now() + PATIENCE, 0);
        loop {
            let found = self.unread.iter().skip(looked).position(|(kind, it)| wanted(kind, it));
            if let Some(at) = found {
                return self.unread.remove(looked + at).unwrap();
            }
            looked = self.unread.len();
            assert!(Instant::now() < deadline, "gave up waiting; unread: {:?}", self.unread);
            self.receive();
        }
    }

    #[track_caller]
    pub fn offer(&mut self) -> Value {
        self.next(|kind, _| kind == "offers").1
    }

    /// The task's first unread update in this state.
    #[track_caller]
    pub fn update(&mut self, task: &str, state: &str) -> Value {
        let wanted =
            |it: &Value| it["task"] == task && (it["state"] == state || it["final"] == true);
        let (_, update) = self.next(|kind, it| kind == "updates" && wanted(it));
        assert_eq!(update["state"], state, "{update}");
        update
    }

    /// The task's final update, which this acknowledges.
    #[track_caller]
    pub fn final_update(&mut self, task: &str) -> Value {
        let wanted = |it: &Value| it["task"] == task && it["final"] == true;
        let (_, update) = self.next(|kind, it| kind == "updates" && wanted(it));
        self.ack(&update);
        update
    }

    #[track_caller]
    pub fn ack(&self, update: &Value) {
        self.call(
            "ack",
            json!({"updates": [{"task": update["task"], "version": update["version"]}]}),
        );
    }

    /// Asks for room for this one task, and launches it. It gets 1 CPU and 64 MiB unless it says.
    #[track_caller]
    pub fn launch(&mut self, mut task: Value, headers: &[(&str, &str)]) {
        if task["resources"].is_null() {
            task["resources"] = json!({"cpus": 1, "mem_mib": 64});
        }
        self.call("demand", json!({"wants": [{"id": task["id"], "resources": task["resources"]}]}));
        let (_, offer) = self.next(|kind, it| kind == "offers" && it["want"] == task["id"]);
        let accept = json!({"offers": [offer["id"]], "tasks": [task]}).to_string();
        let reply = self.call_raw("accept", headers, accept.as_bytes());
        let reply: Value = serde_json::from_slice(&reply.payload).unwrap();
        assert_eq!(reply["accepted"], json!([task["id"]]), "{reply}");
        self.call("demand", json!({"wants": []}));
    }

    /// Launches a task and returns its final update.
    #[track_caller]
    pub fn run(&mut self, task: Value) -> Value {
        self.launch(task.clone(), &[]);
        self.final_update(task["id"].as_str().unwrap())
    }

    /// The reply to a request for the log of the launch that an update tells of.
    #[track_caller]
    pub fn read_log(&self, user: &str, update: &Value, mut request: Value) -> Value {
        request["launch"] = update["launch"].clone();
        let subject = format!("tender.v1.api.{user}.logs.{}", update["agent"].as_str().unwrap());
        serde_json::from_slice(&self.request(&subject, &[], request.to_string().as_bytes()).payload)
            .unwrap()
    }

    /// The reply to a request about the running task that an update tells of.
    #[track_caller]
    pub fn attach(&self, user: &str, update: &Value, operation: &str, mut request: Value) -> Value {
        request["launch"] = update["launch"].clone();
        let agent = update["agent"].as_str().unwrap();
        let subject = format!("tender.v1.api.{user}.attach.{agent}.{operation}");
        serde_json::from_slice(&self.request(&subject, &[], request.to_string().as_bytes()).payload)
            .unwrap()
    }

    fn receive(&mut self) {
        let events = self.events.as_mut().unwrap();
        let next = async { tokio::time::timeout(Duration::from_secs(5), events.next()).await };
        let envelope = match self.runtime.block_on(next) {
            Ok(message) => serde_json::from_slice(&message.unwrap().payload).unwrap(),
            Err(_) => json!({"event": {"heartbeat": {}}}),
        };
        let Value::Object(event) = &envelope["event"] else { panic!("no event in {envelope}") };
        for (kind, body) in event {
            if kind == "heartbeat" {
                // A framework that only listens is soon taken for dead.
                let subject = format!("tender.v1.call.{}.heartbeat", self.id);
                self.runtime.block_on(self.client.publish(subject, "".into())).unwrap();
                continue;
            }
            let items = body.as_array().cloned().unwrap_or_else(|| vec![body.clone()]);
            self.unread.extend(items.into_iter().map(|item| (kind.clone(), item)));
        }
    }
}

impl Drop for Framework {
    fn drop(&mut self) {
        // A subscription spawns a task as it goes.
        let _runtime = self.runtime.enter();
        self.events.take();
    }
}
