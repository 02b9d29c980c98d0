//! `$SRV.PING`, `INFO` and `STATS`.

use std::collections::BTreeSet;

use futures_util::{FutureExt, StreamExt};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_server_answers_by_name_and_id_with_true_counts_and_only_into_inboxes() {
    let cluster = Dev::new().option("--agents", 0).start();
    let framework = cluster.framework("f");
    let ask = |subject: &str| -> Value {
        serde_json::from_slice(&framework.request(subject, &[], b"").payload).unwrap()
    };
    let id = ask("$SRV.PING")["id"].as_str().unwrap().to_owned();
    for verb in ["ping", "info", "stats"] {
        for scope in ["", ".tender", &format!(".tender.{id}")] {
            let answer = ask(&format!("$SRV.{}{scope}", verb.to_uppercase()));
            assert_eq!(answer["type"], format!("io.nats.micro.v1.{verb}_response"));
            assert_eq!((&answer["name"], &answer["id"]), (&json!("tender"), &json!(id)));
            assert_eq!(answer["version"], env!("CARGO_PKG_VERSION"));
        }
    }
    assert_eq!(ask("$SRV.INFO")["endpoints"][2]["subject"], "tender.v1.api.*.job.*");

    let status = format!("tender.v1.api.{}.job.status", cluster.user());
    framework.request(&format!("tender.v1.api.{}.job.list", cluster.user()), &[], b"{}");
    framework.request(&status, &[], br#"{"id": "404"}"#);
    let jobs = &ask("$SRV.STATS")["endpoints"][2];
    assert_eq!((&jobs["num_requests"], &jobs["num_errors"]), (&json!(2), &json!(1)), "{jobs}");
    assert_eq!(jobs["last_error"], "404:not_found");
    assert!(jobs["average_processing_time"].as_u64().unwrap() > 0, "{jobs}");
    let refused_calls = || ask("$SRV.STATS")["endpoints"][0]["num_errors"].as_u64().unwrap();
    let before = refused_calls();
    assert_eq!(framework.try_call("heartbeat", json!({}))["error"]["code"], "not_subscribed");
    assert!(refused_calls() > before);

    let _second = cluster.server();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let connection = cluster.connection();
        let client = connection.options().unwrap().connect(&connection.url).await.unwrap();
        let mut elsewhere = client.subscribe("elsewhere").await.unwrap();
        let inbox = client.new_inbox();
        let answers = client.subscribe(inbox.clone()).await.unwrap();
        client.publish("$SRV.PING", "".into()).await.unwrap();
        for reply in ["elsewhere".to_owned(), inbox] {
            client.publish_with_reply("$SRV.PING", reply, "".into()).await.unwrap();
        }
        let ids = answers.take(2).map(|answer| {
            serde_json::from_slice::<Value>(&answer.payload).unwrap()["id"].to_string()
        });
        let ids = tokio::time::timeout(PATIENCE, ids.collect::<BTreeSet<_>>()).await;
        assert_eq!(ids.unwrap().len(), 2);
        // Each server answers in order, so these would have come by now.
        assert!(elsewhere.next().now_or_never().is_none());
    });
}
