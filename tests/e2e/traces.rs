//! Traces, as a real OTLP receiver gets them.

mod receiver;

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use self::receiver::{Receiver, Span};
use crate::support::*;

const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";
const CALLERS_SPAN: &str = "b7ad6b7169203331";
const SMALL: [&str; 2] = ["--resources", "cpus=4,mem=8G,gpus=0"];

fn trace_id(number: u8) -> String {
    format!("{number:032x}")
}

fn traceparent(number: u8) -> String {
    format!("00-{}-{CALLERS_SPAN}-01", trace_id(number))
}

fn exporting_to(url: &str) -> Dev {
    Dev::new().env(ENDPOINT, url).env("OTEL_BSP_SCHEDULE_DELAY", 50).env("NO_PROXY", "127.0.0.1")
}

fn run_with(cluster: &Cluster, env: &[(&str, &str)], args: &str) -> Output {
    let mut command = cluster.command(&args.split(' ').collect::<Vec<_>>());
    Output::of(command.env("NO_PROXY", "127.0.0.1").envs(env.iter().copied()))
}

#[track_caller]
fn only<'a>(spans: &'a [Span], trace: u8, name: &str) -> &'a Span {
    let is_it = |span: &&Span| span.name == name && span.trace == trace_id(trace);
    match spans.iter().filter(is_it).collect::<Vec<_>>()[..] {
        [span] => span,
        _ => panic!("expected one {name} in trace {trace}: {spans:#?}"),
    }
}

/// Each is the parent of the next, and the caller's span that of the first.
#[track_caller]
fn assert_chain(spans: &[Span], trace: u8, names: &[&str]) {
    names.iter().fold(CALLERS_SPAN, |parent, name| {
        let span = only(spans, trace, name);
        assert_eq!(span.parent, parent, "{span:?}");
        &span.id
    });
}

#[test]
fn one_trace_follows_a_task_from_the_command_line_to_its_exit() {
    let Some(receiver) = can_isolate().then(Receiver::start).flatten() else { return };
    let dev = exporting_to(&receiver.url).env("OTEL_RESOURCE_ATTRIBUTES", "site=lab");
    let cluster = dev.option("--agents", 0).start();
    let agent = cluster.agent("node", &SMALL);
    let (url, caller) = (receiver.url.as_str(), traceparent(1));
    let env = [
        (ENDPOINT, url),
        ("TRACEPARENT", &caller),
        ("OTEL_SERVICE_NAME", "mine"),
        ("KEY", "s3cret"),
    ];
    let seen = run_with(&cluster, &env, "run -- printenv TRACEPARENT").success();
    receiver.with(1, "tender run");
    receiver.with(1, "batch.result");
    let spans = receiver.with(1, "task.run");
    let span = |name| only(&spans, 1, name);

    let chain = [
        "tender run",
        "batch.submit",
        "batch.queue",
        "proxy.launch",
        "allocator.assign",
        "agent.launch",
        "task.run",
    ];
    assert_chain(&spans, 1, &chain);
    assert_eq!(seen.trim(), format!("00-{}-{}-01", trace_id(1), span("task.run").id));
    assert_eq!(span("task.run").attributes["process.exit.code"], "0");
    for child in spans.iter().filter(|it| it.trace == trace_id(1) && it.name != "tender run") {
        assert!(spans.iter().any(|it| it.id == child.parent), "{child:?} has no parent");
        assert_eq!(child.error, "", "{child:?}");
    }
    let from = |name, key: &str| span(name).attributes[key].as_str();
    let services = ["tender run", "proxy.launch", "exec"].map(|name| from(name, "service.name"));
    assert_eq!(services, ["mine", "tender-dev", "tender-agent"]);
    assert_eq!(from("proxy.launch", "process.pid"), cluster.dev.pid().to_string());
    assert_eq!(from("exec", "process.pid"), agent.pid().to_string());
    assert_eq!((from("exec", "site"), from("tender run", "tender.job.id")), ("lab", "1"));

    let steps =
        ["cgroup.create", "cgroup.limits", "cgroup.devices", "cgroup.join", "exec"].map(span);
    let launch = span("agent.launch");
    assert!(
        steps
            .iter()
            .all(|it| it.parent == launch.id && launch.start < it.start && it.start < it.end)
    );
    assert!(steps.windows(2).all(|pair| pair[0].end <= pair[1].start), "{steps:#?}");
    assert!(span("exec").end <= span("task.run").start);

    let offer = spans.iter().find(|it| span("proxy.launch").links == [it.id.clone()]).unwrap();
    assert_eq!(offer.name, "offer");
    assert_eq!(
        format!("{}-0", offer.attributes["tender.offer.id"]),
        from("task.run", "tender.launch.id")
    );
    for private in ["s3cret", "printenv", &cluster.env["NATS_PASSWORD"]] {
        assert!(!receiver.text().contains(private), "a span holds {private}");
    }
}

#[test]
fn queued_jobs_keep_their_own_traces_through_a_restart_and_an_array_is_bounded() {
    let Some(receiver) = Receiver::start() else { return };
    let mut cluster = exporting_to(&receiver.url).option("--agents", 0).start();
    let mut agent = cluster.agent("node", &SMALL);
    cluster.run(&["drain", "node"]).success();
    // They have one shape, so one accept holds them all.
    for (trace, more) in [(1, ""), (2, ""), (3, " --array 5-106")] {
        let args = format!("submit --cpus 0.1 --mem 32M{more} -- true");
        run_with(&cluster, &[("TRACEPARENT", &traceparent(trace))], &args).success();
    }
    agent.stop(Signal::SIGTERM);
    cluster.restart(Signal::SIGTERM);
    let _agent = cluster.agent("node", &SMALL);
    cluster.run(&["undrain", "node"]).success();
    receiver.with(102, "batch.result");
    let spans = receiver.with(104, "task.run");

    for trace in [1, 2] {
        assert_chain(
            &spans,
            trace,
            &[
                "batch.submit",
                "batch.queue",
                "proxy.launch",
                "allocator.assign",
                "agent.launch",
                "task.run",
            ],
        );
        assert_eq!(
            only(&spans, trace, "task.run").attributes["tender.task.id"],
            format!("{trace}.0.1")
        );
    }
    assert_eq!(only(&spans, 1, "proxy.launch").links, only(&spans, 2, "proxy.launch").links);
    let runs = || spans.iter().filter(|span| span.name == "task.run");
    assert_eq!(runs().filter(|span| span.trace == trace_id(3)).count(), 100);
    assert_eq!(runs().map(|span| &span.trace).collect::<BTreeSet<_>>().len(), 5);
    let beside =
        spans.iter().filter(|span| span.links == [only(&spans, 3, "batch.submit").id.clone()]);
    let indexes: BTreeSet<_> =
        beside.map(|it| it.attributes["tender.task.index"].as_str()).collect();
    assert_eq!(indexes, ["105", "106"].into());
}

#[test]
fn a_frameworks_trace_shows_a_failed_exec_and_outlasts_its_agent() {
    let Some(receiver) = Receiver::start() else { return };
    let cluster = exporting_to(&receiver.url).option("--agents", 0).start();
    let mut agent = cluster.agent("node", &SMALL);
    let mut framework = cluster.declared_framework("traced");
    let unsampled = traceparent(3).replace("-01", "-00");
    framework.launch(json!({"id": "quiet", "command": ["true"]}), &[("traceparent", &unsampled)]);
    framework.final_update("quiet");
    framework
        .launch(json!({"id": "bad", "command": ["/missing"]}), &[("traceparent", &traceparent(1))]);
    framework.final_update("bad");
    let go = cluster.path("go");
    let script = format!(
        "until test -e {}; do sleep 0.05; done; echo $TRACEPARENT >&2; exit 3",
        go.display()
    );
    framework.launch(
        json!({"id": "long", "command": ["sh", "-c", script]}),
        &[("traceparent", &traceparent(2))],
    );
    receiver.with(2, "agent.launch");
    agent.stop(Signal::SIGKILL);
    let _agent = cluster.agent("node", &SMALL);
    fs::write(go, "").unwrap();
    let update = framework.final_update("long");
    receiver.with(2, "allocator.assign");
    let spans = receiver.with(1, "task.run");

    let chain = ["proxy.accept", "proxy.launch", "allocator.assign", "agent.launch"];
    assert_chain(&spans, 1, &[&chain[..], &["exec"]].concat());
    assert_eq!(only(&spans, 1, "exec").error, "failed");
    assert_eq!(only(&spans, 1, "agent.launch").error, "exec_failed");
    assert_chain(&spans, 2, &[&chain[..], &["task.run"]].concat());
    let run = only(&spans, 2, "task.run");
    assert_eq!(
        (run.error.as_str(), run.attributes["process.exit.code"].as_str()),
        ("exit_code", "3")
    );
    assert_contains(update["stderr_tail"].as_str().unwrap(), &run.id);
    assert!(spans.iter().all(|span| span.trace != trace_id(3)));
}

fn assert_twenty_tasks_finish(cluster: &Cluster, env: &[(&str, &str)]) {
    let output = run_with(cluster, env, "run --array 1-20 --cpus 0.2 --mem 32M -- echo done");
    assert_contains(&output.stderr, "cannot export traces to http://127.0.0.1:");
    assert_eq!(output.success().matches("done").count(), 20);
}

#[test]
fn nothing_waits_for_a_receiver_that_hangs() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    // Whatever waited for one export, or for room in the queue, would outlast the test's patience.
    let (timeout, long) = ("OTEL_EXPORTER_OTLP_TIMEOUT", "900000");
    let dev = exporting_to(&url).env(timeout, long).env("OTEL_BSP_MAX_QUEUE_SIZE", 4);
    let mut cluster = dev.env("OTEL_EXPORTER_OTLP_HEADERS", "x-key=a%20b").start();
    cluster.run(&["run", "--", "true"]).success();
    listener.set_nonblocking(true).unwrap();
    let (stream, _) = wait_for("an export", || listener.accept().ok());
    let head = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|it| !it.is_empty());
    let head: Vec<_> = head.collect();
    assert!(
        head[0].starts_with("POST /v1/traces ") && head.contains(&"x-key: a b".into()),
        "{head:?}"
    );

    assert_twenty_tasks_finish(&cluster, &[(ENDPOINT, &url), (timeout, long)]);
    assert_contains(&cluster.dev.stop(Signal::SIGTERM).stderr, "no answer in time");
}

#[test]
fn a_receiver_that_is_down_is_logged_once_and_json_logs_carry_the_trace_id() {
    // It keeps the port from others, and refuses every connection.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let url = format!("http://me:hunter2@{}", socket.local_addr().unwrap());
    let dev = exporting_to(&url).env("TENDER_LOG_FORMAT", "json");
    let cluster = dev.env("TENDER_LOG", "warn,tender_agent=debug,tender_batch=debug").start();
    assert_twenty_tasks_finish(&cluster, &[(ENDPOINT, &url), ("TRACEPARENT", &traceparent(1))]);
    wait_until("a warning", || cluster.dev.stderr().contains("cannot export traces"));

    let log = cluster.dev.stderr();
    let lines: Vec<Value> = log.lines().filter_map(|it| serde_json::from_str(it).ok()).collect();
    let saying =
        |text| lines.iter().filter(move |it| it["message"].as_str().unwrap().starts_with(text));
    // One a minute.
    assert!((1..=3).contains(&saying("cannot export traces").count()), "{log}");
    assert_eq!(saying("stored a job").next().unwrap()["trace_id"], trace_id(1));
    assert_eq!(saying("starting a task").filter(|it| it["trace_id"] == trace_id(1)).count(), 20);
    assert!(!log.contains("hunter2"), "{log}");
}

#[test]
fn with_tracing_off_there_is_no_thread_and_a_callers_context_is_handed_on() {
    let cluster = Dev::new().env(ENDPOINT, "").start();
    let caller = traceparent(1);
    let grpc = [
        (ENDPOINT, "http://127.0.0.1:1"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("TRACEPARENT", &caller),
    ];
    let output = run_with(&cluster, &grpc, "run -- printenv TRACEPARENT");
    assert_contains(&output.stderr, "\"grpc\", which is not supported: use http/protobuf");
    assert_eq!(output.success().trim(), caller);
    let output = run_with(&cluster, &[("TRACEPARENT", "")], "run -- sh -c echo${IFS}$TRACEPARENT");
    assert_eq!(output.success().trim(), "");

    let threads = fs::read_dir(format!("/proc/{}/task", cluster.dev.pid())).unwrap();
    let names = threads.filter_map(|it| fs::read_to_string(it.unwrap().path().join("comm")).ok());
    let names: String = names.collect();
    assert!(names.contains("launcher-events") && !names.contains("OpenTelemetry"), "{names}");
}
