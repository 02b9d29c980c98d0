//! The comparison with other schedulers still runs. Nothing here is timed.

#![allow(clippy::unwrap_used, clippy::panic, reason = "this is all test code")]

use std::io::Write;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

const CANNOT_RUN_HERE: i32 = 77;

/// `None` if this machine cannot run it, which has been said.
fn benchmark(arguments: &str) -> Option<Value> {
    let (dir, bench) = (tempfile::tempdir().unwrap(), env!("CARGO_BIN_EXE_tender-bench"));
    let tender = bench.strip_suffix("-bench").unwrap();
    assert!(Path::new(tender).exists(), "{tender} is not built: run `cargo test --workspace`");
    let output = Command::new("python3")
        .arg("-B")
        .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers"))
        .args(arguments.split(' '))
        .args(["--runs", "1", "--json", "--tender", tender, "--bench", bench])
        .arg("--dir")
        .arg(dir.path())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    if output.status.code() == Some(CANNOT_RUN_HERE) {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "{said}");
        // The test harness would hide what `eprintln!` says in a test that passes.
        std::io::stderr().write_all(format!("NOT RUN: the comparison {said}").as_bytes()).unwrap();
        return None;
    }
    assert!(output.status.success(), "{said}");
    Some(serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn tender_and_bare_spawn_are_compared() {
    let sizes = "--tasks 20 --samples 1 --settle 0";
    let Some(report) = benchmark(&format!("compare --peers tender spawn {sizes}")) else { return };
    let Value::Object(tender) = &report["medians"]["tender"] else { panic!("{report}") };
    let rates = ["tasks_per_s.array", "tasks_per_s.laden", "tasks_per_s.image"];
    let others = ["task_cgroups", "idle_rss_mib", "p50_ms.library", "p50_ms.sync", "p50_ms.run"];
    for name in rates.into_iter().chain(others) {
        assert!(tender[name].as_f64().unwrap() > 0.0, "{report}");
    }
    assert!(report["medians"]["spawn"]["tasks_per_s.loop"].is_number(), "{report}");
}

#[test]
fn two_sizes_of_array_are_compared() {
    let Some(report) = benchmark("scale --tasks 3") else { return };
    assert!(report["medians"]["30"]["peak_mib.nats"].as_f64().unwrap() > 0.0, "{report}");
    let targets = report["targets"].as_array().unwrap();
    assert!(targets.len() == 2 && targets.iter().all(|it| it["ratio"].is_number()), "{report}");
}
