//! A bare NATS connection that also hears what NATS refuses.

use std::sync::{Arc, Mutex};

use async_nats::{Client, Message};
use futures_util::StreamExt;
use tender_client::Connection;
use tokio::runtime::Runtime;

use crate::support::{PATIENCE, wait_until};

pub struct Wire {
    client: Client,
    errors: Arc<Mutex<Vec<String>>>,
    heard: Arc<Mutex<Vec<Message>>>,
    runtime: Runtime,
}

impl Wire {
    pub fn connect(connection: &Connection) -> Self {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
        let errors = Arc::<Mutex<Vec<String>>>::default();
        let kept = errors.clone();
        let options = connection.options().unwrap().event_callback(move |event| {
            kept.lock().unwrap().push(event.to_string().to_lowercase());
            std::future::ready(())
        });
        let options = options.connection_timeout(PATIENCE);
        let client = runtime.block_on(options.connect(connection.servers().unwrap())).unwrap();
        Self { client, errors, heard: Arc::default(), runtime }
    }

    pub fn publish(&self, subject: &str, reply: Option<&str>, body: impl ToString) {
        let (subject, body) = (subject.to_owned(), body.to_string().into());
        let sent = match reply.map(String::from) {
            Some(to) => self.runtime.block_on(self.client.publish_with_reply(subject, to, body)),
            None => self.runtime.block_on(self.client.publish(subject, body)),
        };
        sent.unwrap();
    }

    /// The answer to an empty request.
    pub fn ask(&self, subject: &str, inbox: &str, headers: &[(&'static str, &str)]) -> String {
        let mut map = async_nats::HeaderMap::new();
        headers.iter().for_each(|&(name, value)| map.insert(name, value));
        let request = async_nats::Request::new().headers(map).inbox(inbox.into());
        let answer = self.runtime.block_on(self.client.send_request(subject.to_owned(), request));
        String::from_utf8_lossy(&answer.unwrap().payload).into()
    }

    pub fn subscribe(&self, subject: &str) {
        let subscribing = self.client.subscribe(subject.to_owned());
        let (mut messages, heard) =
            (self.runtime.block_on(subscribing).unwrap(), self.heard.clone());
        self.runtime.spawn(async move {
            while let Some(message) = messages.next().await {
                heard.lock().unwrap().push(message);
            }
        });
    }

    /// Returns once NATS has the subscription. `subject` must match `probe`.
    #[track_caller]
    pub fn listen(&self, subject: &str, probe: &str) {
        self.subscribe(subject);
        self.publish(probe, None, "");
        self.await_message(probe);
    }

    pub fn has_heard(&self, subject: &str) -> bool {
        self.heard.lock().unwrap().iter().any(|message| message.subject.as_str() == subject)
    }

    #[track_caller]
    pub fn await_message(&self, subject: &str) {
        wait_until(&format!("a message on {subject}"), || self.has_heard(subject));
    }

    #[track_caller]
    pub fn await_error(&self, words: &str) {
        let words = words.to_lowercase();
        let is_said = || self.errors.lock().unwrap().iter().any(|error| error.contains(&words));
        wait_until(&format!("NATS to say {words}"), is_said);
    }

    #[track_caller]
    pub fn assert_cannot_publish(&self, subjects: &[&str]) {
        for subject in subjects {
            self.publish(subject, None, "{}");
            self.await_error(&format!("violation for publish to \"{subject}\""));
        }
    }

    #[track_caller]
    pub fn assert_cannot_subscribe(&self, subjects: &[&str]) {
        for subject in subjects {
            self.subscribe(subject);
            self.await_error(&format!("violation for subscription to \"{subject}\""));
        }
    }
}
