//! Tasks in container images.

mod archives;
mod building;
mod gpus;
mod process;
mod pulls;
mod registry;
mod rights;
mod unsteady;

use std::path::PathBuf;

pub use self::building::Image;
use self::building::shell;
pub use self::registry::Registry;
use crate::support::*;

fn tool(path: &str) -> PathBuf {
    repository().join("target/test-tools/images").join(path)
}

/// Whether containers can run here. If not, it has said so.
#[track_caller]
pub fn can_run_images() -> bool {
    let missing = tender_launcher::container_runtime()
        .err()
        .or_else(|| (!tool("bin/busybox").exists()).then(|| "run tests/tools/images first".into()));
    missing.as_deref().map(cannot_run).is_none() && can_isolate()
}

/// `tender run` of a script in an image.
#[track_caller]
fn run_in(cluster: &Cluster, image: &str, options: &[&str], script: &str) -> Output {
    let args = [&["run", "--mem", "256M", "--image", image], options, &["--", "sh", "-c", script]];
    cluster.run(&args.concat())
}

#[track_caller]
fn assert_fails(output: &Output, reason: &str, words: &str) {
    assert_eq!(output.code, 125, "{output:?}");
    assert_contains(&output.stderr, reason);
    assert_contains(&output.stderr, words);
}

#[test]
fn doctor_creates_a_container_or_says_why_it_cannot() {
    if !can_run_images() {
        return;
    }
    let report = |runc: &str| {
        let report = Output::of(tender(&["doctor"]).env("TENDER_RUNC", runc)).stdout;
        report.lines().find(|line| line.contains("container images")).unwrap().to_owned()
    };
    let runc = tender_launcher::container_runtime().unwrap();
    for (runc, verdict) in [(runc.to_str().unwrap(), "ok"), ("/bin/false", "FAIL")] {
        let line = report(runc);
        assert!(line.starts_with(verdict), "{line}");
    }
}
