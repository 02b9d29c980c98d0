//! A framework that calls as fast as it can.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use bus_schema::internal::timing::AGENT_UNREACHABLE_AFTER;
use serde_json::json;

use crate::support::*;

/// Ends the flood even if the test fails.
struct Tap<'a>(&'a AtomicBool, TcpStream);

impl Drop for Tap<'_> {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
        if let Err(error) = self.1.shutdown(Shutdown::Both) {
            eprintln!("the flood had ended already: {error}");
        }
    }
}

#[test]
fn a_flood_of_calls_stops_no_other_framework_and_silences_no_agent() {
    let cluster = Dev::new().option("--agents", 2).start();
    let (user, flooder) = (cluster.user(), cluster.framework("flooder"));
    flooder.call("subscribe", json!({}));
    let mut worker = cluster.declared_framework("worker");

    // With no client library in the way, it sends faster than the server can serve.
    let socket = TcpStream::connect(cluster.env["NATS_URL"].trim_start_matches("nats://")).unwrap();
    let login = json!({"user": user, "pass": cluster.env["NATS_PASSWORD"], "verbose": false, "headers": true, "no_responders": true});
    write!(&socket, "CONNECT {login}\r\nSUB _INBOX_{user}.flood 1\r\n").unwrap();
    let call = |verb: &str, reply: &str, body: &str| {
        format!("PUB tender.v1.call.{user}.flooder.{verb} {reply} {}\r\n{body}\r\n", body.len())
    };
    let calls =
        [("revive", ""), ("reconcile", r#"{"tasks":["x"]}"#), ("explain", ""), ("suppress", "")];
    // It could not read answers to them all, and NATS would hang up on it.
    let burst = calls.map(|(verb, body)| call(verb, "", body)).concat().repeat(50)
        + &call("revive", &format!("_INBOX_{user}.flood"), "");
    let (flows, sent, refused) = (AtomicBool::new(true), AtomicU64::new(0), AtomicBool::new(false));
    let shut_out = AtomicBool::new(false);
    thread::scope(|scope| {
        let _tap = Tap(&flows, socket.try_clone().unwrap());
        scope.spawn(|| {
            while flows.load(Relaxed) && (&socket).write_all(burst.as_bytes()).is_ok() {
                sent.fetch_add(1, Relaxed);
            }
        });
        scope.spawn(|| {
            for line in BufReader::new(&socket).lines().map_while(Result::ok) {
                shut_out.fetch_or(line.starts_with("NATS/1.0 503"), Relaxed);
                refused.fetch_or(
                    line.contains("wait for replies") || line.contains("calls a second"),
                    Relaxed,
                );
            }
        });
        wait_until("the flood to be refused", || refused.load(Relaxed));
        // Calls that are under way when the server shuts a flood out may be lost.
        wait_until("the flood to be shut out", || shut_out.load(Relaxed));
        let mut newcomer = cluster.declared_framework("newcomer");
        let end = newcomer.run(json!({"id": "t", "command": ["true"]}));
        assert_eq!(end["state"], "finished", "{end}");
        let (began, mut tasks) = (Instant::now(), 0);
        // An agent whose heartbeats were crowded out would be unreachable by then.
        while tasks < 10 || began.elapsed() < Duration::from(AGENT_UNREACHABLE_AFTER) {
            tasks += 1;
            let end = worker.run(json!({"id": format!("t{tasks}"), "command": ["true"]}));
            assert_eq!(end["state"], "finished", "{end}");
            assert!(cluster.list(&["agents"]).iter().all(|row| row["state"] == "active"));
        }
        let before = sent.load(Relaxed);
        wait_until("the flood to go on", || sent.load(Relaxed) > before);
    });
    // Only the wildcard hears a framework that has never subscribed.
    wait_until("the server to listen to all again", || {
        let reply = cluster.framework("stranger").try_request("heartbeat");
        reply.is_some_and(|reply| reply["error"]["code"] == "not_subscribed")
    });
}

#[test]
fn ten_thousand_calls_at_once_are_no_flood() {
    let cluster = Dev::new().start();
    cluster.declared_framework("sweep");
    let subject = format!("tender.v1.call.{}.sweep.kill", cluster.user());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let replies = runtime.block_on(async {
        let options = cluster.connection().options().unwrap().request_timeout(Some(PATIENCE));
        let client = options.connect(&cluster.env["NATS_URL"]).await.unwrap();
        let call = |_| client.request(subject.clone(), r#"{"tasks": []}"#.into());
        futures_util::future::try_join_all((0..10_000).map(call)).await.unwrap()
    });
    assert!(replies.iter().all(|reply| reply.payload == "{}"));
}
