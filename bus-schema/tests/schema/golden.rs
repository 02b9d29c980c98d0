//! The examples in `golden/` are the public contract. A release may add fields to them, and must never
//! remove or change one.

use std::collections::BTreeMap;

use bus_schema::codec::{Encoding, read_body};
use bus_schema::v1::*;
use serde_json::{Value, json};

use crate::damage::survives_damage;
use crate::{Message, assert_round_trips};

struct Examples(BTreeMap<String, Value>);

impl Examples {
    fn read(json: &str) -> Self {
        Self(serde_json::from_str(json).unwrap())
    }

    /// The example is read with no field left over, and written back as it was.
    #[track_caller]
    fn check_json<T: Message>(&mut self, name: &str) -> T {
        let example = self.0.remove(name).unwrap_or_else(|| panic!("no example of {name}"));
        let body = read_body::<T>(example.to_string().as_bytes()).expect(name);
        assert_eq!(body.unknown_fields, [""; 0], "{name}");
        assert_eq!(serde_json::to_value(&body.value).unwrap(), example, "{name}");
        body.value
    }

    #[track_caller]
    fn check<T: Message>(&mut self, name: &str) {
        let value = self.check_json::<T>(name);
        assert_round_trips(&value);
        survives_damage(&value);
    }

    #[track_caller]
    fn cover(&self, words: &[&str]) {
        assert!(words.iter().all(|word| self.0.contains_key(*word)), "one of {words:?} is missing");
    }

    #[track_caller]
    fn finish(self) {
        assert!(self.0.is_empty(), "not checked: {:?}", self.0.keys());
    }
}

#[test]
fn calls_and_their_replies() {
    let mut examples = Examples::read(include_str!("golden/calls.json"));
    examples.cover(Verb::KNOWN);
    examples.check::<Subscribe>("subscribe");
    examples.check::<Subscribed>("subscribe reply");
    examples.check::<Demand>("demand");
    examples.check::<Demanded>("demand reply");
    examples.check::<Accept>("accept");
    examples.check::<Accepted>("accept reply");
    examples.check::<Decline>("decline");
    examples.check::<Roles>("suppress");
    examples.check::<Roles>("revive");
    examples.check::<Kill>("kill");
    examples.check::<Extend>("extend");
    examples.check::<Ack>("ack");
    examples.check::<Reconcile>("reconcile");
    examples.check::<Explain>("explain");
    examples.check::<Explanation>("explain reply");
    examples.check::<Empty>("heartbeat");
    examples.check::<Empty>("teardown");
    examples.check::<Refusal>("refusal");
    examples.check_json::<Reply<Accepted>>("reply with a warning");
    examples.finish();
}

#[test]
fn events() {
    let mut examples = Examples::read(include_str!("golden/events.json"));
    for kind in ["offers", "rescind", "updates", "heartbeat"] {
        examples.check::<Envelope>(kind);
    }
    examples.finish();
}

#[test]
fn requests_about_the_cluster() {
    let mut examples = Examples::read(include_str!("golden/cluster.json"));
    examples.cover(Operation::KNOWN);
    for listing in ["agents", "tasks", "frameworks", "roles"] {
        examples.check::<List>(listing);
    }
    examples.check::<Page<AgentRow>>("agents reply");
    examples.check::<Page<TaskRow>>("tasks reply");
    examples.check::<Page<FrameworkRow>>("frameworks reply");
    examples.check::<Page<RoleRow>>("roles reply");
    examples.check::<SetRole>("set_role");
    examples.check::<RoleSettings>("set_role reply");
    examples.check::<FairShare>("fair_share");
    for operation in ["drain", "undrain", "forget"] {
        examples.check::<Maintain>(operation);
    }
    examples.check::<Maintained>("drain reply");
    examples.check::<Want>("fit");
    examples.check::<Standing>("fit reply");
    examples.check::<WhyFramework>("why");
    examples.check::<Empty>("whoami");
    examples.check::<Identity>("whoami reply");
    examples.check::<List>("users");
    examples.check::<Page<UserRow>>("users reply");
    examples.check::<SetUser>("set_user");
    examples.check::<RemoveUser>("remove_user");
    examples.check::<ReadLog>("logs");
    examples.check::<LogChunk>("logs reply");
    examples.finish();
}

#[test]
fn requests_about_jobs() {
    let mut examples = Examples::read(include_str!("golden/jobs.json"));
    examples.cover(JobOperation::KNOWN);
    examples.check::<Submit>("submit");
    examples.check::<Submitted>("submit reply");
    examples.check::<ListJobs>("list");
    examples.check::<Page<JobRow>>("list reply");
    examples.check::<GetJob>("status");
    examples.check::<JobStatus>("status reply");
    examples.check::<Follow>("follow");
    examples.check::<Progress>("follow reply");
    examples.check::<GetTasks>("tasks");
    examples.check::<JobTasks>("tasks reply");
    examples.check::<CancelJob>("cancel");
    examples.check::<JobRow>("cancel reply");
    examples.check::<UpdateJob>("update");
    for operation in ["hold", "release", "requeue"] {
        examples.check::<ChangeJob>(operation);
    }
    examples.check::<ReadKept>("output");
    examples.check::<LogChunk>("output reply");
    examples.check::<JobRef>("why");
    examples.check::<JobExplanation>("why reply");
    examples.check::<ListUsage>("usage");
    examples.check::<Page<UsageRow>>("usage reply");
    examples.finish();
}

#[test]
fn requests_about_running_tasks() {
    let mut examples = Examples::read(include_str!("golden/attach.json"));
    examples.cover(AttachOperation::KNOWN);
    examples.check::<WriteInput>("write");
    examples.check::<InputTaken>("write reply");
    examples.check::<Resize>("resize");
    examples.check::<Exec>("exec");
    examples.check::<ReadExec>("read");
    examples.check::<ExecOutput>("read reply");
    examples.check::<CloseExec>("close");
    examples.check::<Connect>("connect");
    examples.check::<ReadScreen>("screen");
    examples.check::<LogChunk>("screen reply");
    examples.check::<SendSignal>("signal");
    examples.check::<NumberStep>("number_step");
    examples.check::<StepNumber>("number_step reply");
    examples.check::<StartStep>("step");
    examples.check::<StepStarted>("step reply");
    examples.check::<ReadStep>("read_step");
    examples.check::<StepNews>("read_step reply");
    examples.check::<GetUse>("use");
    examples.check::<TaskUse>("use reply");
    examples.finish();
}

#[test]
fn what_is_left_out_takes_its_default() {
    assert_eq!(read_body::<Subscribe>(b" ").unwrap().value, Subscribe::new());
    let body = br#"{"tasks": [{"id": "t", "command": ["x"], "resources": {"mem_mib": 64.0}}]}"#;
    let task = &read_body::<Accept>(body).unwrap().value.tasks[0];
    assert_eq!((task.resources.mem_mib, task.resources.gpus.0, &task.offer), (64, 0, &None));
}

#[test]
fn a_mistake_in_a_body_is_named() {
    let slip = br#"{"wants": [{"id": "w", "resources": {"gpu": 1}}]}"#;
    assert_eq!(read_body::<Demand>(slip).unwrap().unknown_fields, ["wants.0.resources.gpu"]);
    let negative = br#"{"wants": [{"id": "w", "resources": {"cpus": -1}}]}"#;
    let error = read_body::<Demand>(negative).unwrap_err().to_string();
    assert!(error.contains("wants[0].resources.cpus"), "{error}");
    for body in ["[]", "null", "{} {}", "{"] {
        assert!(read_body::<Demand>(body.as_bytes()).is_err(), "{body}");
    }
}

#[test]
fn what_a_later_release_adds_is_tolerated() {
    let read = |event: Value| {
        let envelope = json!({"session": 1, "seq": 2, "event": event, "new": true}).to_string();
        Encoding::Json.decode::<Envelope>(envelope.as_bytes()).unwrap().event
    };
    assert!(matches!(read(json!({"novelty": [1]})), Event::Unknown(_)));
    let update = json!({"task": "t", "version": 1, "state": "paused", "final": false, "new": 1});
    let Event::Updates(updates) = read(json!({"updates": [update]})) else { panic!() };
    assert_eq!(updates[0].state.as_str(), "paused");
}
