//! Adding, changing and removing users.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;
use tender_client::Client;

use super::assert_not_permitted;
use super::wire::Wire;
use crate::support::{Dev, Output, User, assert_contains, tender, wait_until};

#[test]
fn removing_a_user_cuts_them_off_and_ends_their_work() {
    let cluster = Dev::new().start();
    let (ann, bob) = (cluster.add_worker("ann", &[]), cluster.add_worker("bob", &[]));
    ann.run(&["submit", "--", "sleep", "600"]).success();
    bob.run(&["submit", "--", "sleep", "600"]).success();
    let mut spark = ann.framework("spark");
    spark.call("subscribe", json!({"suppressed": true}));
    spark.call("demand", json!({"wants": []}));
    spark.call("revive", json!({}));
    spark.launch(json!({"id": "t", "command": ["sleep", "600"]}), &[]);
    spark.update("t", "running");
    let wire = Wire::connect(&ann.connection());
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = runtime.block_on(Client::connect(&ann.connection())).unwrap();

    cluster.run(&["user", "remove", "ann"]).success();
    wire.await_error("authorization violation");
    assert_contains(&runtime.block_on(client.jobs()).unwrap_err().to_string(), "not permitted");
    assert_not_permitted(ann.run(&["jobs"]));
    wait_until("only the other user's work to be left", || {
        let states: Vec<_> = cluster.list(&["jobs"]).iter().map(|it| it["state"].clone()).collect();
        states == ["cancelled", "running"]
            && cluster.list(&["tasks"]).len() == 1
            && cluster.list(&["frameworks"]).iter().all(|it| it["user"] != "ann")
    });

    let again = cluster.add_worker("ann", &[]);
    again.run(&["run", "--", "true"]).success();
    assert_not_permitted(ann.run(&["jobs"]));
}

#[test]
fn users_are_changed_listed_and_kept_over_a_restart() {
    let mut cluster = Dev::new().start();
    let old = cluster.add_user("ann", &["--open", "web", "--account", "daemon"]);
    for (command, words) in [
        (&["add", "ann"][..], "exists already"),
        (&["add", "_tender-server-x"], "Tender's own"),
        (&["set", "nobody-here", "--role", "x"], "no user"),
        (&["remove", "nobody-here"], "no user"),
        (&["remove", cluster.user()], "must stay"),
    ] {
        let output = cluster.run(&[&["user"], command].concat());
        assert_eq!(output.code, 1, "{output:?}");
        assert_contains(&output.stderr, words);
    }
    let dir = cluster.dir();
    let renew = ["user", "set", "ann", "--new-password", "--admin", "true", "--dir"];
    let ann = User::with(&Output::of(tender(&renew).arg(dir)).success());
    assert_not_permitted(old.run(&["whoami"]));
    Wire::connect(&ann.connection()).listen("_INBOX.>", "_INBOX.probe");

    cluster.restart(Signal::SIGTERM);
    ann.run(&["user", "set", "ann", "--admin", "false"]).success();
    Wire::connect(&ann.connection()).assert_cannot_subscribe(&["_INBOX.>"]);
    let row = json!({
        "name": "ann", "admin": false, "default_role": "ann", "roles": ["ann", "web"], "account": "daemon"
    });
    assert!(cluster.list(&["user", "list"]).contains(&row));
}

#[test]
fn a_dev_folder_from_before_users_keeps_its_credentials() {
    let mut cluster = Dev::new().start();
    let before = cluster.env.clone();
    cluster.dev.stop(Signal::SIGTERM);
    let nats = cluster.dir().join("nats");
    fs::remove_dir_all(&nats).unwrap();
    fs::create_dir(&nats).unwrap();
    let (user, password) = (cluster.user(), &before["NATS_PASSWORD"]);
    let config = format!("authorization {{ user: {user:?}, password: {password:?} }}\n");
    fs::write(nats.join("nats.conf"), config).unwrap();

    cluster.restart(Signal::SIGTERM);
    assert_eq!(cluster.env["NATS_PASSWORD"], before["NATS_PASSWORD"]);
    assert_contains(&cluster.run(&["whoami"]).success(), "administrator  yes");
    cluster.add_user("ann", &[]).run(&["jobs"]).success();
}
