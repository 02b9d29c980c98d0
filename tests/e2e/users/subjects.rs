//! What NATS lets a user say and hear, and where they can have an answer sent.

use serde_json::json;

use super::assert_not_permitted;
use super::wire::Wire;
use crate::support::{Dev, Output};

#[test]
fn a_user_speaks_and_listens_only_as_themselves() {
    let cluster = Dev::new().start();
    let (ann, _) = (cluster.add_user("ann", &[]), cluster.add_user("bob", &[]));
    let wire = Wire::connect(&ann.connection());
    wire.assert_cannot_publish(&[
        "tender.v1.call.bob.spark.kill",
        "tender.v1.api.bob.job.cancel",
        "tender.v1.api.bob.logs.dev-1",
        "tender.v1.call._tender.batch.accept",
        "tender.v1.event.bob.spark",
        "tender.internal.shard.0.agent.dev-1",
        "tender.internal.agent.dev-1",
        "tender.internal.directory.servers",
        "tender.internal.jobs.1",
        "_INBOX_bob.1",
        "$KV.tender.users",
        "$JS.API.STREAM.INFO.KV_tender",
        "$SYS.REQ.ACCOUNT.PING.CONNZ",
        "$SRV.PING",
    ]);
    wire.assert_cannot_subscribe(&[
        ">",
        "*.>",
        "tender.v1.event.*.spark",
        "tender.v1.event.bob.spark",
        "tender.v1.api.*.logs.dev-1",
        "tender.internal.>",
        "_INBOX.>",
        "_INBOX_bob.>",
    ]);

    assert_not_permitted(ann.run(&["server"]));
    let folder = cluster.path("impostor");
    assert_not_permitted(ann.run(&["agent", "--name", "dev-1", "--dir", folder.to_str().unwrap()]));
    assert_not_permitted(Output::of(ann.command(&["jobs"]).env("NATS_PASSWORD", "wrong")));
}

#[test]
fn a_user_is_answered_only_in_their_own_inbox() {
    let cluster = Dev::new().start();
    let (ann, watcher) = (cluster.add_worker("ann", &[]), Wire::connect(&cluster.connection()));
    watcher.listen(">", "probe");
    let wire = Wire::connect(&ann.connection());
    let log = json!({"launch": "1-0-1-0", "stream": "stdout"}).to_string();
    // One for each actor that answers users.
    let requests = [
        ("call.ann.spark.heartbeat", ""),
        ("api.ann.set_role", "{}"),
        ("api.ann.job.cancel", "{}"),
        ("api.ann.logs.dev-1", &log),
    ];
    // The agent hears of the first user a moment after the command has returned.
    let is_known = ann.run(&["run", "--", "true"]);
    assert_eq!(is_known.code, 0, "{is_known:?}");
    for (number, (subject, body)) in requests.into_iter().enumerate() {
        let inboxes = ["_INBOX", "_INBOX_bob", "$KV.tender", "tender.internal.agent", "_INBOX_ann"];
        let [others @ .., own] = inboxes.map(|inbox| format!("{inbox}.chosen-{number}"));
        for reply in others.iter().chain([&own]) {
            wire.publish(&format!("tender.v1.{subject}"), Some(reply), body);
        }
        // Refusals leave in the order of their requests.
        watcher.await_message(&own);
        others.iter().for_each(|reply| assert!(!watcher.has_heard(reply), "{subject}: {reply}"));

        let (subject, reply) = (subject.replace("ann", cluster.user()), format!("_INBOX.{number}"));
        watcher.publish(&format!("tender.v1.{subject}"), Some(&reply), body);
        watcher.await_message(&reply);
    }
}
