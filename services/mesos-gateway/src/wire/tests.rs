use bus_schema::v1::Task;
use bus_schema::{Milli, PortSet};
use serde_json::{Value, json};

use super::call::Request;
use super::event::record;
use super::task::Launch;

fn translate(fields: Value) -> Result<(Task, PortSet), String> {
    let mut info = json!({
        "task_id": {"value": "t"},
        "resources": [
            {"name": "cpus", "scalar": {"value": 0.30000000000000004}},
            {"name": "mem", "scalar": {"value": "32.5"}},
            {"name": "ports", "ranges": {"range": [{"begin": "31000", "end": 31001}]}},
        ],
        "command": {"value": "true"},
    });
    info.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    Launch::read(info).unwrap().task.map(|task| *task)
}

#[test]
fn amounts_are_read_as_mesos_reads_them() {
    let (task, ports) = translate(json!({})).unwrap();
    assert_eq!((task.resources.cpus, task.resources.mem_mib), (Milli(300), 32));
    assert_eq!((task.resources.ports, ports), (2, PortSet::range(31000, 31001)));
}

#[test]
fn each_containerizer_has_its_own_rules_for_commands() {
    let mesos = json!({"type": "MESOS", "mesos": {"image": {"docker": {"name": "i"}}}});
    let docker = json!({"type": "DOCKER", "docker": {"image": "i"}});
    let argv = json!({"shell": "false", "value": "p", "arguments": ["a", "b"]});
    for (container, command, expected) in [
        (&json!({}), &argv, json!([null, ["p", "b"]])),
        (&mesos, &argv, json!([["p"], ["b"]])),
        (&docker, &argv, json!([null, ["p", "a", "b"]])),
        (&mesos, &json!({"shell": false, "arguments": ["a"]}), json!([null, ["a"]])),
        (&docker, &json!({}), json!([null, []])),
    ] {
        let (task, _) = translate(json!({"container": container, "command": command})).unwrap();
        assert_eq!(json!([task.entrypoint, task.command]), expected, "{container} {command}");
    }
}

#[test]
fn a_task_is_refused_rather_than_run_without_what_it_asked_for() {
    let resource = |it: Value| json!({"resources": it});
    let docker = |it: Value| json!({"container": {"type": "DOCKER", "docker": it}});
    for (fields, words) in [
        (json!({"executor": {}}), "custom executors"),
        (json!({"health_check": {}}), "health checks"),
        (json!({"command": {"value": "x", "uris": [{"value": "u"}]}}), "`uris`"),
        (json!({"command": {"value": "x", "shell": 3}}), "command.shell"),
        (json!({"command": {}}), "neither"),
        (json!({"task_id": {"value": "t".repeat(257)}}), "256 bytes"),
        (json!({"container": {"volumes": [{"host_path": "/a"}]}}), "without an image"),
        (resource(json!({"name": "cpus", "reservations": [{}]})), "reservations"),
        (resource(json!({"name": "disk", "disk": {"persistence": {}}})), "persistent volumes"),
        (resource(json!({"name": "gpus", "scalar": {"value": 0.5}})), "whole"),
        (resource(json!({"name": "mem", "scalar": {"value": "NaN"}})), "not valid"),
        (
            resource(json!({"name": "ports", "ranges": {"range": {"begin": 1, "end": 1e9}}})),
            "range",
        ),
        (docker(json!({"image": "i", "network": "BRIDGE"})), "networks"),
        (docker(json!({"image": "i", "privileged": "true"})), "privileged"),
    ] {
        let refusal = translate(fields).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
}

#[test]
fn a_subscription_is_read_leniently_and_never_shows_its_secret() {
    let body = json!({"type": "SUBSCRIBE", "framework_id": null, "subscribe": {
        "framework_info": {"roles": "web", "checkpoint": "true", "failover_timeout": 1e308},
        "credentials": [{"principal": "ann", "secret": "sesame"}],
    }});
    let Ok(Request::Subscribe(read)) = Request::read(body.to_string().as_bytes()) else { panic!() };
    assert!(!format!("{read:?}").contains("sesame"));
    assert_eq!((read.roles, read.login.unwrap().password.0), (vec!["web".into()], "sesame".into()));
}

#[test]
fn a_record_is_one_line_of_ascii() {
    assert_eq!(record(&json!("é\n🙂")), concat!("22\n", r#""\u00e9\n\ud83d\ude42""#));
}
