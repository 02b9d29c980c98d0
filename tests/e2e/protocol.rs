//! The framework protocol, spoken as raw JSON.

use serde_json::{Value, json};

use crate::support::{Cluster, Dev, Framework, assert_contains, wait_until};

fn task(id: &str, cpus: f64, command: &[&str]) -> Value {
    json!({"id": id, "command": command, "resources": {"cpus": cpus, "mem_mib": 64}})
}

fn subscribed(cluster: &Cluster, name: &str) -> Framework {
    let framework = cluster.framework(name);
    framework.call("subscribe", json!({}));
    framework
}

#[track_caller]
fn assert_problem(problem: &Value, code: &str, says: &str) {
    assert_eq!(problem["code"], code, "{problem}");
    assert_contains(problem["message"].as_str().unwrap(), says);
}

/// Accepts the next offer with this one task, and returns the reply.
fn try_task(framework: &mut Framework, task: Value) -> Value {
    let offer = framework.offer();
    framework.call("accept", json!({"offers": [offer["id"]], "tasks": [task]}))
}

#[test]
fn each_mistake_gets_its_own_code_and_says_what_to_do() {
    let cluster = Dev::new().start();
    let stranger = cluster.framework("stranger");
    assert_problem(
        &stranger.try_call("revive", json!({}))["error"],
        "not_subscribed",
        "call `subscribe`",
    );
    let mut framework = subscribed(&cluster, "clumsy");

    let reply = framework.call_raw("accept", &[], b"{\"offers\": [");
    let headers = reply.headers.as_ref().unwrap();
    assert_eq!(headers.get("Nats-Service-Error-Code").unwrap().as_str(), "400");
    assert_contains(headers.get("Nats-Service-Error").unwrap().as_str(), "not valid");
    let body: Value = serde_json::from_slice(&reply.payload).unwrap();
    assert_problem(&body["error"], "bad_request", "line 1 column 12");
    assert_problem(
        &framework.try_call("acept", json!({}))["error"],
        "unknown_verb",
        "accept, decline",
    );
    assert_problem(
        &framework.call("heartbeat", json!({"pulse": 1}))["warnings"][0],
        "unknown_field",
        "pulse",
    );

    let spent = framework.offer();
    let reply = framework.call("accept", json!({"offers": [spent["id"]]}));
    assert_problem(&reply["warnings"][0], "empty_accept", "call `decline`");
    let reply = framework
        .call("accept", json!({"offers": [spent["id"]], "tasks": [task("t", 1.0, &["true"])]}));
    assert_problem(&reply["rejected"][0], "stale_offer", "use the next offer");

    let reply = try_task(&mut framework, task("t", 64.0, &["true"]));
    assert_problem(&reply["rejected"][0], "exceeds_offer", "asks for 64 CPUs and its offer has 4");
    let mut misspelt = task("t", 1.0, &["true"]);
    misspelt["resources"]["gpu"] = json!(1);
    let reply = try_task(&mut framework, misspelt);
    assert_problem(&reply["rejected"][0], "unknown_field", "resources.gpu");
    assert_eq!(reply["rejected"][0]["task"], "t");
    let reply = try_task(&mut framework, task("t", 0.0, &["true"]));
    assert_problem(&reply["rejected"][0], "bad_request", "some CPU");
    let mut impostor = task("t", 1.0, &["true"]);
    impostor["user"] = json!("someone-else");
    assert_problem(
        &try_task(&mut framework, impostor)["rejected"][0],
        "not_permitted",
        "someone-else",
    );

    let reply = framework
        .try_call("demand", json!({"wants": [{"id": "w", "resources": {"cpus": 1, "mem": 5}}]}));
    assert_problem(&reply["error"], "unknown_field", "mem_mib");
    assert_eq!(cluster.list(&["tasks", "--all"]), [] as [Value; 0]);
}

#[test]
fn a_repeated_accept_gets_its_first_answer_and_starts_nothing_twice() {
    let cluster = Dev::new().start();
    let mut framework = subscribed(&cluster, "echo");
    let runs = cluster.path("runs");
    let once = task("t", 1.0, &["sh", "-c", &format!("echo ran >> {}", runs.display())]);
    let accept =
        json!({"offers": [framework.offer()["id"]], "tasks": [once, task("big", 9.0, &["true"])]});
    let first = framework.call("accept", accept.clone());
    assert_eq!((&first["accepted"], &first["rejected"][0]["task"]), (&json!(["t"]), &json!("big")));
    assert_eq!(framework.call("accept", accept.clone()), first);

    let finished = framework.update("t", "finished");
    assert_problem(
        &try_task(&mut framework, once.clone())["rejected"][0],
        "duplicate_task",
        "acknowledge",
    );
    assert_eq!(framework.update("t", "finished"), finished, "it repeats until it is acknowledged");
    framework.ack(&finished);
    assert_eq!(framework.call("accept", accept), first);
    assert_eq!(std::fs::read_to_string(&runs).unwrap(), "ran\n");

    assert_eq!(try_task(&mut framework, once)["accepted"], json!(["t"]));
    let (_, again) = framework.next(|kind, it| {
        kind == "updates" && it["launch"] != finished["launch"] && it["final"] == true
    });
    assert!(again["version"].as_u64() > finished["version"].as_u64());
}

#[test]
fn a_new_session_takes_over_the_tasks_and_can_reconcile_kill_and_tear_down() {
    let cluster = Dev::new().start();
    let mut first = subscribed(&cluster, "shared");
    let offer = first.offer();
    let tasks = ["a", "b"].map(|id| task(id, 1.0, &["sleep", "600"]));
    first.call("accept", json!({"offers": [offer["id"]], "tasks": tasks}));
    first.update("a", "running");
    first.update("b", "running");

    let mut second = cluster.framework("shared");
    assert_eq!(second.call("subscribe", json!({"suppressed": true}))["session"], 2);
    let old: Value = serde_json::from_slice(
        &first.call_raw("heartbeat", &[("Tender-Session", "1")], b"").payload,
    )
    .unwrap();
    assert_problem(&old["error"], "stale_session", "session 1 is over");
    second.call("reconcile", json!({"tasks": ["a", "ghost"]}));
    second.update("a", "running");
    assert_eq!(second.update("ghost", "lost")["reason"], "unknown_task");

    second.call("kill", json!({"tasks": []}));
    second.call("kill", json!({"tasks": ["a"], "grace_secs": 1}));
    assert_eq!(second.update("a", "killed")["reason"], "kill_requested");
    let live = cluster.list(&["tasks"]);
    assert_eq!(
        (live.len(), &live[0]["task"], &live[0]["framework"]),
        (1, &json!("b"), &json!("shared"))
    );

    second.call("teardown", json!({}));
    assert_problem(&second.try_call("heartbeat", json!({}))["error"], "not_subscribed", "shared");
    wait_until("its task to end", || cluster.list(&["agents"])[0]["used"]["cpus"] == 0);
    wait_until("it to be forgotten", || {
        cluster.list(&["frameworks"]).iter().all(|row| row["framework"] != "shared")
    });
}

#[test]
fn demand_counts_tasks_until_they_are_acknowledged_and_ports_are_handed_out() {
    let cluster = Dev::new().start();
    let mut framework = subscribed(&cluster, "counted");
    assert_eq!(framework.offer()["want"], Value::Null);
    let shape = json!({"cpus": 1, "mem_mib": 64, "ports": 2});
    framework.call("demand", json!({"wants": [{"id": "w", "count": 2, "resources": shape}]}));
    assert_eq!(framework.next(|kind, _| kind == "rescind").1["reason"], "demand_changed");
    let (_, offer) = framework.next(|kind, it| kind == "offers" && it["want"] == "w");
    assert_eq!((&offer["slots"], &offer["resources"]["ports"]), (&json!(2), &json!(4)));

    let port = &offer["port_ranges"][0][0];
    let any = json!({"id": "any", "command": ["true"], "resources": shape});
    let picky =
        json!({"id": "picky", "command": ["true"], "resources": shape, "port_numbers": [port]});
    framework.call("accept", json!({"offers": [offer["id"]], "tasks": [any, picky]}));
    let (any, picky) = (framework.update("any", "finished"), framework.update("picky", "finished"));
    assert_eq!(&picky["ports"][0], port);
    assert!(
        any["ports"]
            .as_array()
            .unwrap()
            .iter()
            .all(|port| !picky["ports"].as_array().unwrap().contains(port))
    );

    assert_problem(
        &framework.call("explain", json!({}))["wants"][0]["causes"][0],
        "satisfied",
        "has 2 as tasks",
    );
    framework.ack(&any);
    assert_eq!(framework.next(|kind, it| kind == "offers" && it["want"] == "w").1["slots"], 1);
}

#[test]
fn a_task_given_ahead_follows_its_like_or_comes_back_unrun() {
    let cluster = Dev::new().option("--resources", "cpus=1,mem=1G,gpus=0").start();
    let mut framework = subscribed(&cluster, "ahead");
    let ahead = |id, cpus, command: &[&str]| {
        let mut task = task(id, cpus, command);
        task["ahead"] = true.into();
        task
    };
    let tasks = [ahead("early", 1.0, &["true"]), task("long", 1.0, &["sleep", "600"])];
    let more = [ahead("unlike", 0.5, &["true"]), ahead("late", 1.0, &["true"])];
    let offer = framework.offer();
    let reply = framework
        .call("accept", json!({"offers": [offer["id"]], "tasks": ([tasks, more].concat())}));
    assert_eq!(reply["accepted"], json!(["long", "late"]));
    (0..2).for_each(|at| assert_problem(&reply["rejected"][at], "exceeds_offer", "given ahead"));
    assert_eq!(framework.update("late", "lost")["reason"], "not_reached");
    framework.call("kill", json!({"tasks": ["long"]}));
    assert_eq!(framework.final_update("long")["state"], "killed");
}

#[test]
fn a_gang_is_accepted_whole_or_not_at_all() {
    let cluster = Dev::new().option("--agents", 2).start();
    let mut framework = cluster.framework("gang");
    framework.call("subscribe", json!({"suppressed": true}));
    framework.call("demand", json!({"wants": [{"id": "g", "count": 2, "gang": true, "resources": {"cpus": 3, "mem_mib": 64}}]}));
    framework.call("revive", json!({}));
    let (one, other) = (framework.offer(), framework.offer());
    let reply = framework
        .call("accept", json!({"offers": [one["id"]], "tasks": [task("half", 3.0, &["true"])]}));
    assert_problem(
        &reply["rejected"][0],
        "incomplete_gang",
        "has 2 members and the call launches 1",
    );
    assert_eq!(
        framework.next(|kind, _| kind == "rescind").1,
        json!({"offers": [other["id"]], "reason": "gang_broken"})
    );
}

#[test]
fn a_silent_framework_loses_its_tasks_after_its_failover_time() {
    let cluster = Dev::new().start();
    let mut framework = cluster.framework("brief");
    framework.call("subscribe", json!({"failover_secs": 4}));
    try_task(&mut framework, task("t", 1.0, &["sleep", "600"]));
    framework.update("t", "running");
    wait_until("it to be forgotten", || {
        cluster.list(&["frameworks"]).iter().all(|row| row["framework"] != "brief")
    });
    wait_until("its task to end", || cluster.list(&["agents"])[0]["used"]["cpus"] == 0);
}
