//! What the servers let users and administrators do.

use serde_json::json;

use super::{assert_not_permitted, assert_refused};
use crate::support::{Dev, assert_contains, wait_until};

#[test]
fn a_user_acts_only_in_the_roles_that_are_open_to_them() {
    let cluster = Dev::new().start();
    let ann = cluster.add_worker("ann", &["--role", "lab/vision", "--open", "web"]);
    let me = ann.json(&["whoami"]);
    assert_eq!((&me["admin"], &me["default_role"]), (&json!(false), &json!("lab/vision")));
    assert_eq!(me["roles"], json!(["ann", "lab/vision", "web"]));

    ann.run(&["run", "--", "true"]).success();
    ann.run(&["run", "--role", "web/cache", "--", "true"]).success();
    assert_not_permitted(ann.run(&["submit", "--role", "lab", "--", "true"]));
    cluster.run(&["run", "--role", "anything", "--", "true"]).success();
    let roles: Vec<_> = cluster.list(&["jobs"]).iter().map(|job| job["role"].clone()).collect();
    assert_eq!(roles, ["lab/vision", "web/cache", "anything"]);

    assert_not_permitted(ann.run(&["role", "set", "ann", "--weight", "9"]));
    assert_not_permitted(ann.run(&["user", "set", "ann", "--admin", "true"]));
    let mut spark = ann.framework("spark");
    for operation in ["set_user", "remove_user", "users"] {
        let body = json!({"name": "ann"}).to_string();
        let reply = spark.request(&format!("tender.v1.api.ann.{operation}"), &[], body.as_bytes());
        assert_refused(&serde_json::from_slice(&reply.payload).unwrap());
    }

    assert_refused(&spark.try_call("subscribe", json!({"roles": ["ann", "lab"]})));
    spark.call("subscribe", json!({}));
    let offer = spark.offer();
    assert_eq!(offer["role"], "lab/vision");
    let resources = json!({"cpus": 1, "mem_mib": 64});
    let task = json!({"id": "t", "command": ["true"], "resources": resources, "user": "bob"});
    let reply = spark.call("accept", json!({"offers": [offer["id"]], "tasks": [task]}));
    assert_eq!(reply["rejected"][0]["code"], "not_permitted", "{reply}");
    let demand = |role| json!({"wants": [{"id": "w", "role": role, "resources": resources}]});
    assert_refused(&spark.try_call("demand", demand("lab")));

    spark.call("demand", demand("web"));
    spark.next(|kind, offer| kind == "offers" && offer["role"] == "web");
    cluster.run(&["user", "set", "ann", "--close", "web"]).success();
    let why = spark.call("explain", json!({})).to_string();
    assert_contains(&why, "not permitted to use role web");
    assert_eq!(
        cluster.list(&["frameworks"]).iter().find(|it| it["user"] == "ann").unwrap()["open_offers"],
        0
    );
}

#[test]
fn a_job_is_open_only_to_its_owner_and_administrators() {
    let cluster = Dev::new().start();
    let (ann, bob) = (cluster.add_worker("ann", &[]), cluster.add_worker("bob", &[]));
    let boss = cluster.add_user("boss", &["--admin"]);
    let script = "echo hush-$((1+1)); echo hush >&2; [ $TENDER_TASK_INDEX = 2 ] && sleep 600";
    let job = ["submit", "--array", "1-2", "--env", "KEY=hush", "--", "sh", "-c", script];
    let job = ann.run(&job).success().trim().to_owned();
    wait_until("one index to fail and one to run", || {
        let tasks = &bob.json(&["jobs"])[0]["tasks"];
        tasks["failed"] == 1 && ann.run(&["logs", &job]).stdout.matches("hush-2").count() == 2
    });

    for command in [&["logs", &job][..], &["cancel", &job], &["exec", &job, "--", "true"]] {
        assert_not_permitted(bob.run(command));
    }
    let (task, snoop) = (bob.json(&["tasks"])[0].clone(), bob.framework("snoop"));
    assert_refused(&snoop.read_log("bob", &task, json!({"stream": "stdout"})));
    assert_refused(&snoop.attach("bob", &task, "exec", json!({"exec": "e", "command": ["true"]})));
    let status = |user: &crate::support::User| {
        let subject = format!("tender.v1.api.{}.job.status", user.env["NATS_USER"]);
        let body = json!({"id": job, "with_spec": true}).to_string();
        let reply = user.framework("status").request(&subject, &[], body.as_bytes());
        String::from_utf8(reply.payload.to_vec()).unwrap()
    };
    let listings =
        [&["jobs"][..], &["tasks", "--all"], &["frameworks"]].map(|it| bob.json(it).to_string());
    for seen in listings.into_iter().chain([status(&bob), bob.run(&["why", &job]).success()]) {
        assert!(!seen.contains("hush"), "{seen}");
    }

    assert_contains(&status(&boss), r#""KEY":"hush""#);
    assert_contains(&boss.run(&["why", &job]).success(), "hush");
    assert_eq!(boss.run(&["logs", &job]).success(), "hush-2\nhush-2\n");
    boss.run(&["cancel", &job]).success();
    assert_eq!(ann.run(&["wait", &job]).code, 130);
}
