//! Debian's Prometheus and promtool, as tests/tools/metrics unpacks them.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use super::{address_after, get};
use crate::support::*;

fn tool(name: &str) -> PathBuf {
    repository().join("target/test-tools/metrics/usr/bin").join(name)
}

/// If they are missing, this says that the test cannot run.
pub fn has_tools() -> bool {
    let found = tool("prometheus").exists() && tool("promtool").exists();
    if !found {
        cannot_run("it needs the Prometheus from tests/tools/metrics");
    }
    found
}

/// Runs in deploy/prometheus, and must succeed.
#[track_caller]
pub fn promtool(args: &[&str]) -> String {
    let mut command = Command::new(tool("promtool"));
    Output::of(command.args(args).current_dir(repository().join("deploy/prometheus"))).success()
}

#[track_caller]
pub fn check_metrics(page: &str) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, page).unwrap();
    let mut command = Command::new(tool("promtool"));
    let stdin = File::open(&file).unwrap();
    Process::with_stdin(command.args(["check", "metrics"]), stdin).wait().success();
}

pub struct Prometheus {
    address: String,
    _process: Process,
    _folder: TempDir,
}

impl Prometheus {
    /// With the configuration in deploy/, but for its targets and its pace.
    pub fn start(servers: &[String], agent: &str) -> Self {
        let (folder, shipped) = (scratch(), repository().join("deploy/prometheus"));
        let mut targets = [format!("{servers:?}"), format!("[{agent:?}]")].into_iter();
        let line = |line: &str| match line.split_once("targets: ") {
            Some((indent, _)) => format!("{indent}targets: {}\n", targets.next().unwrap()),
            None => line.replace("15s", "1s") + "\n",
        };
        let config = fs::read_to_string(shipped.join("prometheus.yml")).unwrap();
        let config: String = config.lines().map(line).collect();
        fs::write(folder.path().join("prometheus.yml"), config).unwrap();
        fs::copy(shipped.join("alerts.yml"), folder.path().join("alerts.yml")).unwrap();

        let mut command = Command::new(tool("prometheus"));
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg("--web.listen-address=127.0.0.1:0").current_dir(&folder);
        let process = Process::spawn(&mut command);
        let address = address_after(&process, r#"msg="Listening on" address="#);
        wait_until("Prometheus", || get(&format!("http://{address}/-/ready"), &[]).0 == 200);
        Self { address, _process: process, _folder: folder }
    }

    /// One for each series that a query gives now.
    #[track_caller]
    pub fn values(&self, query: &str) -> Vec<f64> {
        let url = format!("http://{}/api/v1/query", self.address);
        let (status, body) = get(&url, &[&format!("query={query}")]);
        assert_eq!(status, 200, "{query}: {body}");
        let answer: Value = serde_json::from_str(&body).unwrap();
        let series = answer["data"]["result"].as_array().unwrap().iter();
        series.map(|it| it["value"][1].as_str().unwrap().parse().unwrap()).collect()
    }

    #[track_caller]
    pub fn await_value(&self, query: &str, expected: f64) {
        let deadline = Instant::now() + PATIENCE;
        while let values = self.values(query)
            && values != [expected]
        {
            assert!(Instant::now() < deadline, "{query} gives {values:?}, and not {expected}");
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}
