//! The Rust driver, on a real cluster.

use std::fs;

use bus_schema::v1::{Accept, Code, Kill, Reason, Task, TaskState, Update, Want};
use bus_schema::{Milli, Resources};
use serde_json::json;
use tender_client::{Client, Driver, DriverSettings, Notice};

use crate::support::{Cluster, Dev, PATIENCE, assert_contains};

fn want() -> Want {
    Want::new("w".parse().unwrap(), Resources::new(Milli::ONE, 64))
}

fn task(cluster: &Cluster, id: &str, script: &str) -> Task {
    let command = ["sh", "-c", script].map(String::from).into();
    let mut task = Task::new(id.parse().unwrap(), command, want().resources);
    task.workdir = Some(cluster.path("").display().to_string());
    task
}

fn play(scenario: impl Future<Output = ()>) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    runtime.unwrap().block_on(async { tokio::time::timeout(PATIENCE, scenario).await }).unwrap();
}

async fn start(cluster: &Cluster, settings: DriverSettings) -> Driver {
    let client = Client::connect(&cluster.connection()).await.unwrap();
    client.driver("own".parse().unwrap(), settings).await.unwrap()
}

async fn next_update(driver: &Driver, wanted: impl Fn(&Update) -> bool) -> Update {
    loop {
        match driver.next().await.unwrap() {
            Notice::Update(update) if wanted(&update) => return *update,
            _ => {}
        }
    }
}

async fn all_ends(driver: &Driver) -> Vec<String> {
    let mut ends = Vec::new();
    while driver.unfinished() > 0 {
        let end = next_update(driver, |update| update.is_final).await;
        ends.push(format!("{} {}", end.task, end.state));
    }
    ends.sort();
    ends
}

#[test]
fn a_second_process_stops_the_first_and_resumes_its_tasks() {
    let cluster = Dev::new().start();
    let script = "echo $TENDER_TASK_ID >> ran; until [ -e go ]; do sleep 0.05; done";
    let tasks = ["a", "b"].map(|id| task(&cluster, id, script));
    play(async {
        let first = start(&cluster, DriverSettings::default()).await;
        first.queue(want(), tasks[..1].to_vec()).await.unwrap();
        next_update(&first, |update| update.state == TaskState::Running).await;

        let second = start(&cluster, DriverSettings::default()).await;
        second.resume(want(), tasks).await.unwrap();
        let error = loop {
            if let Err(error) = first.next().await {
                break error;
            }
        };
        assert_eq!(error.code(), Some(Code::StaleSession));
        assert_contains(&error.to_string(), "another process has taken over framework");
        assert_eq!(first.teardown().await, Err(error));

        fs::write(cluster.path("go"), "").unwrap();
        assert_eq!(all_ends(&second).await, ["a finished", "b finished"]);
        second.close().await.unwrap();
    });
    assert_eq!(fs::read_to_string(cluster.path("ran")).unwrap(), "a\nb\n");
    let rows = cluster.list(&["frameworks"]);
    let own = rows.iter().find(|row| row["framework"] == "own").unwrap();
    assert_eq!((&own["tasks"], &own["waiting"]), (&json!(0), &json!(0)));
}

#[test]
fn classic_offers_and_manual_acks_leave_the_choices_to_the_framework() {
    let cluster = Dev::new().start();
    play(async {
        let mut settings = DriverSettings::default();
        (settings.classic_offers, settings.manual_acks) = (true, true);
        let driver = start(&cluster, settings.clone()).await;
        let (mut accept, mut kill) = (Accept::new(), Kill::new());
        accept.tasks.push(task(&cluster, "t", "sleep 600"));
        while driver.unfinished() == 0 {
            if let Notice::Offers(offers) = driver.next().await.unwrap() {
                accept.offers = vec![offers[0].id.clone()];
                kill.tasks = driver.accept(accept.clone()).await.unwrap().accepted;
            }
        }
        driver.kill(kill).await.unwrap();
        let end = next_update(&driver, |update| update.is_final).await;
        assert_eq!(end.state, TaskState::Killed);

        driver.close().await.unwrap();

        // Until the ack each new process is told of the end, and after it nobody knows the task.
        for reason in [Reason::KillRequested, Reason::UnknownTask] {
            let driver = start(&cluster, settings.clone()).await;
            driver.reconcile(vec![end.task.clone()]);
            assert_eq!(next_update(&driver, |update| update.is_final).await.reason, Some(reason));
            driver.ack(&end.task);
            driver.close().await.unwrap();
        }
    });
}

#[test]
fn bad_work_is_named_and_a_forgotten_framework_subscribes_again() {
    let cluster = Dev::new().start();
    let outsider = cluster.framework("own");
    play(async {
        let driver = start(&cluster, DriverSettings::default()).await;
        let (mut empty, mut nothing) = (want(), task(&cluster, "t", "true"));
        (empty.resources, nothing.resources) = Default::default();
        let error = driver.queue(empty, [nothing]).await.unwrap_err();
        assert_eq!((error.code(), driver.unfinished()), (Some(Code::BadRequest), 0));

        let mut astray = task(&cluster, "t", "true");
        astray.workdir = Some("here".into());
        driver.queue(want(), [astray]).await.unwrap();
        let end = next_update(&driver, |update| update.is_final).await;
        assert_eq!(end.state, TaskState::Failed);
        assert_contains(&end.message, "not an absolute path");

        std::thread::scope(|scope| drop(scope.spawn(|| outsider.call("teardown", json!({})))));
        driver.queue(want(), [task(&cluster, "t", "true")]).await.unwrap();
        assert_eq!(all_ends(&driver).await, ["t finished"]);
    });
}
