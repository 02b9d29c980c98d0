//! What an agent's credentials are good for.

use bus_schema::internal::in_job::{OPERATION_HEADER, TASK_HEADER, in_job_subject};
use bus_schema::internal::{AgentNews, AgentReport, Time, ToProxy, ToShard, agent_inbox};
use serde_json::json;

use super::assert_not_permitted;
use super::wire::Wire;
use crate::support::{Dev, assert_contains, wait_for, wait_until};

#[test]
fn an_agent_speaks_and_listens_only_as_itself() {
    let cluster = Dev::new().option("--shards", 1).start();
    let rogue = cluster.add_user("rogue", &["--agent"]);
    let folder = cluster.path("impostor");
    let other_name = ["agent", "--name", "dev-1", "--dir", folder.to_str().unwrap()];
    assert_not_permitted(rogue.run(&other_name));
    assert_not_permitted(rogue.run(&["submit", "--", "true"]));
    let wire = Wire::connect(&rogue.connection());
    wire.assert_cannot_publish(&[
        "tender.internal.shard.0.agent.dev-1",
        "tender.internal.shard.0.server",
        "tender.internal.proxy.ann.spark.agent.dev-1",
        "tender.internal.proxy.ann.spark.other",
        "tender.internal.agent.dev-1",
        "tender.internal.agents",
        "tender.internal.directory.agents",
        "tender.internal.jobs.1",
        "tender.v1.call.ann.spark.kill",
        "tender.v1.event.ann.spark",
        "$KV.tender.users",
        "$JS.API.STREAM.NAMES",
        "$SYS.REQ.SERVER.PING",
    ]);
    wire.assert_cannot_subscribe(&[
        "tender.internal.agent.dev-1",
        "tender.internal.agent.*",
        "tender.internal.directory.servers",
        "tender.v1.api.*.logs.dev-1",
        "_INBOX.>",
        "_INBOX_ann.>",
    ]);

    // On its own subjects it may not name another, nor speak of another's tasks.
    let mut spark = cluster.declared_framework("spark");
    spark.launch(json!({"id": "t", "command": ["sleep", "600"]}), &[]);
    let launch = spark.update("t", "running")["launch"].as_str().unwrap().parse().unwrap();
    let report = ToShard::Agent(AgentReport {
        proxies: Default::default(),
        frameworks: None,
        agent: "dev-1".parse().unwrap(),
        identity: 1,
        incarnation: Time(1),
        seq: 1,
        clock: Time(1),
        news: AgentNews::Released(vec![launch]),
        gpu_use: Vec::new(),
    });
    let to_proxy = format!("tender.internal.proxy.{}.spark.agent.rogue", cluster.user());
    for agent in ["rogue", "dev-1"].map(|it| it.parse().unwrap()) {
        let denial =
            ToProxy::NeverStarted { agent, launches: vec![launch], message: String::new() };
        wire.publish(&to_proxy, None, json!(denial));
    }
    wire.publish(
        &to_proxy,
        None,
        json!(ToProxy::Statuses {
            part: None,
            agent: "dev-1".parse().unwrap(),
            statuses: Vec::new()
        }),
    );
    wire.publish("tender.internal.shard.0.agent.rogue", None, json!(report));
    wait_until("the forgeries to be dropped", || {
        cluster.dev.stderr().matches("speaks for someone else").count() == 3
    });
    spark.call("kill", json!({"tasks": ["t"]}));
    assert_eq!(spark.final_update("t")["state"], "killed");
}

#[test]
fn an_agent_vouches_only_for_the_owners_of_its_own_tasks() {
    let cluster = Dev::new().start();
    let wire = Wire::connect(&cluster.add_user("rogue", &["--agent"]).connection());
    cluster.run(&["submit", "--mem", "64M", "--", "sleep", "600"]).success();
    let task = wait_for("the job to run", || {
        cluster.list(&["tasks"]).into_iter().find(|task| task["state"] == "running")
    });
    let headers = [(TASK_HEADER, task["task"].as_str().unwrap()), (OPERATION_HEADER, "whoami")];
    let inbox = format!("{}answer", agent_inbox("rogue"));
    let answer = wire.ask(&in_job_subject(&"rogue".parse().unwrap()), &inbox, &headers);
    assert_contains(&answer, "not_permitted");
    wire.assert_cannot_publish(&[&in_job_subject(&"dev-1".parse().unwrap())]);
}
