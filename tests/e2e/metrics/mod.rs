//! `/metrics`, health routes and service discovery.

mod discovery;
mod prometheus;

use std::fs;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use self::prometheus::{Prometheus, check_metrics, has_tools, promtool};
use crate::support::*;

/// The status and the body.
#[track_caller]
fn get(url: &str, query: &[&str]) -> (u16, String) {
    let mut curl = Command::new("curl");
    curl.args(["--silent", "--show-error", "--noproxy", "*", "--write-out", "%{http_code}"]);
    curl.args(query.iter().flat_map(|pair| ["--get", "--data-urlencode", pair])).arg(url);
    let mut body = Output::of(&mut curl).success();
    (body.split_off(body.len() - 3).parse().unwrap(), body)
}

#[track_caller]
fn scrape(address: &str) -> String {
    let (status, page) = get(&format!("http://{address}/metrics"), &[]);
    assert_eq!(status, 200, "{page}");
    page
}

/// The address that a process has logged after these words.
#[track_caller]
fn address_after(process: &Process, words: &str) -> String {
    wait_for(words, || {
        let log = process.stderr();
        let rest = log.split_once(words)?.1;
        let end = rest.find(|c: char| !c.is_ascii_digit() && c != '.' && c != ':')?;
        Some(rest[..end].to_owned())
    })
}

fn address_of(process: &Process) -> String {
    address_after(process, " at http://")
}

fn grafana_queries() -> Vec<String> {
    let text = fs::read_to_string(repository().join("deploy/grafana/dashboards/tender.json"));
    let dashboard: Value = serde_json::from_str(&text.unwrap()).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    targets.map(|it| it["expr"].as_str().unwrap().replace("$__rate_interval", "5m")).collect()
}

/// The names in a text that begin with `tender_`, with a histogram's suffixes taken off.
fn metric_names(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("tender_")).map(|name| {
        ["_bucket", "_sum", "_count"].iter().find_map(|it| name.strip_suffix(it)).unwrap_or(name)
    })
}

#[test]
fn promtool_accepts_the_configuration_and_every_alert_fires_when_it_should() {
    if has_tools() {
        let checked = promtool(&["check", "config", "--lint-fatal", "prometheus.yml"]);
        assert_contains(&checked, "rules found");
        assert_contains(&promtool(&["test", "rules", "alerts.test.yml"]), "SUCCESS");
    }
}

#[test]
fn prometheus_sees_a_cluster_of_two_servers_once_and_answers_every_query_of_the_dashboard() {
    if !has_tools() {
        return;
    }
    // Its last GPU has had an uncorrectable error, and its first alone computes.
    let driver = scratch();
    let dev = Dev::new().gpus(3).option("--agents", 0).env("NVML_STAND_IN_UTILISATION", "87,0");
    let dev = dev.env("NVML_STAND_IN_USED_MIB", "1024,0");
    let cluster = dev.env("NVML_STAND_IN_DIR", driver.path().display()).start();
    let second = cluster.server();
    let agent = cluster.agent("a", &["--resources", "cpus=8,mem=16G", "--http", "127.0.0.1:0"]);
    let (servers, agent) = ([&cluster.dev, &second].map(address_of), (address_of(&agent), agent));
    let prometheus = Prometheus::start(&servers, &agent.0);
    fs::write(driver.path().join("ECC"), "0,0,1").unwrap();
    prometheus.await_value("sum(up)", 3.0);
    prometheus.await_value(r#"sum(tender_gpus{state="out_of_service"})"#, 1.0);
    prometheus.await_value("count(sum by (instance) (tender_lease_held) == 2)", 2.0);

    let quota = ["--guarantee", "gpus=1", "--limit", "gpus=2"];
    cluster.run(&[&["role", "set", cluster.user()][..], &quota].concat()).success();
    cluster.run(&["run", "--array", "0-2", "--", "true"]).success();
    assert_eq!(cluster.run(&["run", "--", "false"]).code, 1);
    cluster.run(&["submit", "--gpus", "2", "--", "sleep", "600"]).success();
    prometheus.await_value(r#"sum(tender_cluster_allocated{resource="gpus"})"#, 2.0);
    cluster.run(&["submit", "--gpus", "2", "--array", "0-4", "--", "true"]).success();

    for (query, expected) in [
        ("sum(tender_cluster_reported)", 1.0),
        ("sum(tender_lease_held)", 4.0),
        (r#"sum(tender_agents{state="active"})"#, 1.0),
        (r#"sum(tender_cluster_capacity{resource="gpus"})"#, 3.0),
        (r#"sum(tender_cluster_capacity{resource="mem"})"#, 16.0 * 1024.0 * 1024.0 * 1024.0),
        (r#"sum(tender_role_allocated{resource="gpus"})"#, 2.0),
        ("sum(tender_role_guarantee)", 1.0),
        ("sum(tender_role_limit)", 2.0),
        ("sum(tender_role_queued_tasks)", 5.0),
        (r#"sum(tender_waiting_tasks{reason="limit"})"#, 5.0),
        ("sum(tender_waiting_gpus)", 10.0),
        (r#"sum(tender_gpus{state="busy"})"#, 1.0),
        (r#"sum(tender_gpu_allocated_idle{uuid="GPU-stand-in-1"})"#, 1.0),
        ("sum(tender_gpu_allocated_idle)", 1.0),
        ("sum(tender_gpu_utilisation_ratio)", 0.87),
        ("sum(tender_gpu_memory_used_bytes)", 1024.0 * 1024.0 * 1024.0),
        (r#"sum(tender_task_ends_total{state="finished"})"#, 3.0),
        (r#"sum(tender_task_ends_total{state="failed",reason="exit_code"})"#, 1.0),
        (r#"sum(tender_job_wait_seconds_count{kind="cpu"})"#, 2.0),
        (r#"sum(tender_job_wait_seconds_count{kind="gpu"})"#, 1.0),
        (r#"sum(tender_offers_total{outcome="accepted"}) >= bool 3"#, 1.0),
        ("sum(tender_launch_seconds_count) >= bool 1", 1.0),
        ("tender_agent_registered", 1.0),
        ("tender_agent_tasks", 1.0),
        (r#"tender_agent_allocated{resource="gpus"}"#, 2.0),
        ("sum(tender_agent_gpu_allocated_ratio)", 2.0),
        ("sum(tender_agent_gpu_healthy)", 2.0),
        ("sum(tender_agent_gpu_utilisation_ratio)", 0.87),
        (r#"count(ALERTS{alertname="TenderGpuAllocatedButIdle"})"#, 1.0),
    ] {
        prometheus.await_value(query, expected);
    }
    let queries = grafana_queries();
    assert!(queries.len() > 20, "{queries:?}");
    for query in &queries {
        wait_until(query, || prometheus.values(query).iter().any(|it| it.is_finite()));
    }

    let pages = [&servers[0], &servers[1], &agent.0].map(|address| scrape(address));
    pages.iter().for_each(|page| check_metrics(page));
    let exported = pages.concat();
    let read = |path| fs::read_to_string(repository().join(path)).unwrap();
    let (rules, manual) = (read("deploy/prometheus/alerts.yml"), read("docs/metrics.md"));
    for name in metric_names(&rules) {
        assert!(metric_names(&exported).any(|it| it == name), "an alert needs {name}");
    }
    for name in exported.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
    {
        let name = name.replace("tender_agent_gpu_", "tender_gpu_");
        assert!(metric_names(&manual).any(|it| it == name), "docs/metrics.md lacks {name}");
    }
}

#[test]
fn without_nats_a_scrape_answers_with_what_is_known_and_an_agent_says_what_is_wrong() {
    let cluster = Dev::new().option("--agents", 0).start();
    let agent = cluster.agent("a", &["--resources", "cpus=2,gpus=0", "--http", "127.0.0.1:0"]);
    let (server, agent_address) = (address_of(&cluster.dev), address_of(&agent));
    let health = || get(&format!("http://{agent_address}/healthz"), &[]);
    wait_until("the agent to be well", || health() == (200, "ok\n".into()));
    wait_until("a whole page", || scrape(&server).contains("\ntender_cluster_reported 1"));

    let taken = cluster.run(&["agent", "--name", "b", "--http", &agent_address]);
    assert_contains(&taken.stderr, &format!("cannot listen on {agent_address} for --http"));

    cluster.dev.signal(Signal::SIGSTOP);
    let silence = || health() == (503, "not registered: no server answers\n".into());
    let paused = Resume(Pid::from_raw(cluster.dev.pid() as i32));
    wait_until("the agent to miss its server", silence);
    let nats = Resume(Pid::from_raw(crate::dev::nats_pid(&cluster)));
    kill(nats.0, Signal::SIGSTOP).unwrap();
    drop(paused);

    wait_until("the agent to miss NATS", || health() == (503, "not connected to NATS\n".into()));
    assert_contains(&scrape(&agent_address), r#"capacity{resource="cpus",unit="count"} 2"#);
    let cut_off = |page: &String| page.contains("\ntender_nats_connected 0");
    let page = wait_for("the server to miss NATS", || Some(scrape(&server)).filter(cut_off));
    assert_contains(&page, "\ntender_offers_total{");
    assert_contains(&page, "\ntender_cluster_reported 0");
    assert!(!page.contains("tender_cluster_capacity"), "{page}");
}

/// Continues a stopped process when it is dropped.
struct Resume(Pid);

impl Drop for Resume {
    fn drop(&mut self) {
        kill(self.0, Signal::SIGCONT).unwrap();
    }
}
