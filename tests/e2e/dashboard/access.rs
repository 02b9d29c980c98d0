//! Who may see what.

use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tender_client::Connection;
use tender_dashboard::view::View;
use tokio::runtime::Runtime;

use super::browser::Browser;
use super::http::Http;
use crate::support::*;

/// The same client with a session, or the status of the refusal.
fn log_in(http: &Http, user: &str, password: &str) -> Result<Http, u16> {
    let credentials = json!({"user": user, "password": password});
    let reply = http.send("POST", "/api/session", &credentials).unwrap();
    let (cookie, rules) = reply.header("set-cookie").split_once(';').ok_or(reply.status)?;
    assert_contains(rules, "HttpOnly; SameSite=Lax");
    Ok(Http { cookie: cookie.into(), ..http.clone() })
}

/// A dashboard that believes itself bound to every address, though tests listen only on loopback.
fn exposed(connection: Connection) -> (Http, Runtime) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.unwrap();
    let address = runtime.block_on(async {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let routes =
            tender_dashboard::router(View::start(connection), "0.0.0.0:1".parse().unwrap(), None);
        tokio::spawn(axum::serve(listener, routes).into_future());
        address
    });
    (Http { host: "tender.example".into(), ..Http::new(&address.to_string()) }, runtime)
}

#[test]
fn on_loopback_it_is_read_only_and_answers_only_to_local_names() {
    let cluster = Dev::new().option("--agents", 0).start();
    let http = Http::new(&cluster.env["TENDER_HTTP"]);
    let mut dawdler = TcpStream::connect(&http.address).unwrap();
    dawdler.write_all(b"GET / HTTP/1.1\r\n").unwrap();
    wait_until("the address to be said", || {
        cluster.dev.stderr().contains(&cluster.env["TENDER_HTTP"])
    });

    let page = http.get("/");
    assert_eq!(page.status, 200);
    assert_contains(page.header("content-security-policy"), "default-src 'none'");
    let rebound = Http { host: "rebound.example".into(), ..http.clone() };
    for path in ["/", "/api/overview", "/api/session"] {
        assert_eq!(rebound.get(path).status, 421, "{path}");
    }
    assert_eq!(rebound.get("/healthz").body, "ok\n");
    for (method, path) in [("POST", "/api/jobs"), ("DELETE", "/api/jobs/1"), ("PUT", "/")] {
        assert_eq!(http.send(method, path, &Value::Null).unwrap().status, 405);
    }
    for path in ["/api/jobs/9", "/api/jobs/x", "/api/agents/a.b", "/api/frameworks/a", "/assets/.."]
    {
        wait_until(&format!("{path} not to be found"), || http.get(path).status == 404);
    }

    dawdler.set_read_timeout(Some(PATIENCE)).unwrap();
    dawdler.read_to_end(&mut Vec::new()).expect("the server should have hung up");
}

#[test]
fn beyond_loopback_everything_needs_a_login_and_an_outage_is_told() {
    let mut cluster = Dev::new().start();
    let (http, _runtime) = exposed(cluster.connection());
    for path in ["overview", "agents/dev-1", "jobs", "jobs/1", "frameworks", "frameworks/a.b"] {
        assert_eq!(http.get(&format!("/api/{path}")).status, 401, "{path}");
    }
    assert_eq!(http.get("/jobs/1").header("location"), "/login?next=/jobs/1");
    let forged = Http { cookie: "tender-session-1=guess".into(), ..http.clone() };
    assert_eq!(forged.get("/api/overview").status, 401);
    assert_eq!(log_in(&http, cluster.user(), "wrong").err(), Some(401));
    assert_eq!(log_in(&http, cluster.user(), "").err(), Some(401));

    let session = log_in(&http, cluster.user(), &cluster.env["NATS_PASSWORD"]).unwrap();
    wait_until("the cluster to be shown", || {
        session.get("/api/overview").json()["agent_count"] == 1
    });
    cluster.dev.stop(Signal::SIGTERM);
    let stale = wait_for("the outage to be told", || {
        Some(session.get("/api/overview").json()).filter(|it| it["problem"].is_string())
    });
    assert!(stale["agent_count"] == 1 && stale["age_ms"].as_u64() > Some(1000), "{stale}");
    session.send("DELETE", "/api/session", &Value::Null).unwrap();
    assert_eq!(session.get("/api/overview").status, 401);
}

#[test]
fn nobody_can_log_in_where_nats_checks_no_passwords() {
    let mut command = std::process::Command::new("nats-server");
    let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
    let nats =
        Process::spawn(command.env("PATH", path).args(["--addr", "127.0.0.1", "--port", "-1"]));
    let address = wait_for("nats-server to listen", || {
        Some(nats.stderr().split_once("client connections on ")?.1.split_once('\n')?.0.to_owned())
    });
    let (http, _runtime) = exposed(Connection::new(address));
    assert_eq!(log_in(&http, "ann", "anything").err(), Some(403));
}

#[test]
fn a_jobs_command_and_logs_are_for_its_user_and_administrators() {
    let cluster = Dev::new().start();
    let Some(browser) = Browser::start(&cluster.env["TENDER_HTTP"]) else { return };
    let (ann, bob) = (cluster.add_worker("ann", &[]), cluster.add_worker("bob", &[]));
    let script = "echo secret-out; echo secret-err >&2; exit 1";
    let submit = ["submit", "--env", "KEY=secret-env", "--workdir", "/", "--", "sh", "-c", script];
    let id = ann.run(&submit).success().trim().to_owned();
    assert_eq!(ann.run(&["wait", &id]).code, 1);
    let log_out = || {
        browser.click("header button");
        browser.sees("#locked", "Only ann and administrators may see these. Log in");
        assert!(!browser.text("body").contains("secret"));
    };

    browser.open(&format!("/jobs/{id}"));
    browser.log_in("bob", &bob.env["NATS_PASSWORD"]);
    browser.sees("#locked", "You are logged in as bob.");
    assert!(!browser.text("body").contains("secret"));
    log_out();
    browser.log_in(cluster.user(), &cluster.env["NATS_PASSWORD"]);
    browser.sees(".log", "secret-out");
    log_out();
    browser.log_in("ann", &ann.env["NATS_PASSWORD"]);
    browser.sees(".log", "secret-out");
    browser.sees("#failures", "secret-err");
    assert_eq!(browser.evaluate("document.cookie"), "");

    // It is the server that keeps them, and not the page.
    let anybody = Http::new(&cluster.env["TENDER_HTTP"]);
    let as_bob = log_in(&anybody, "bob", &bob.env["NATS_PASSWORD"]).unwrap();
    let as_ann = log_in(&anybody, "ann", &ann.env["NATS_PASSWORD"]).unwrap();
    let private = format!("/api/jobs/{id}/private");
    let launch = as_ann.get(&private).json()["status"]["failures"][0]["example"]["launch"].take();
    let log = format!("/api/logs/dev-1/{}?stream=stdout", launch.as_str().unwrap());
    for path in [&private, &log] {
        assert_eq!([&anybody, &as_bob, &as_ann].map(|it| it.get(path).status), [401, 403, 200]);
    }
    let job = format!("jobs/{id}");
    for path in ["overview", "jobs", &job, "agents/dev-1", "frameworks/_tender.batch"] {
        let answer = || Some(anybody.get(&format!("/api/{path}"))).filter(|it| it.status == 200);
        assert!(!wait_for(path, answer).body.contains("secret"), "{path}");
    }

    cluster.run(&["user", "remove", "ann"]).success();
    wait_until("ann's session to end", || as_ann.get(&log).status == 401);
    browser.sees("#locked", "Log in");
    assert!(!cluster.dev.stderr().contains(&ann.env["NATS_PASSWORD"]));
}
