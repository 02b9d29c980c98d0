//! The Python library's own tests, which are in clients/python/tests.

use std::path::PathBuf;
use std::process::Command;

use super::complete;
use crate::support::{Dev, cannot_run, repository};

/// A Python that has these modules. If there is none, it has said that the test cannot run.
#[track_caller]
pub fn python_with(modules: &str) -> Option<Command> {
    let installed = Some(repository().join("target/test-tools/venv/bin/python"));
    let chosen = std::env::var_os("TENDER_TEST_PYTHON").map(PathBuf::from);
    let python = chosen.or(installed.filter(|path| path.exists())).unwrap_or("python3".into());
    let probe = Command::new(&python).args(["-c", &format!("import {modules}")]).output();
    if !probe.is_ok_and(|output| output.status.success()) {
        cannot_run(&format!("it needs Python with {modules}, which tests/run installs"));
        return None;
    }
    let mut command = Command::new(python);
    command.env("PYTHONPATH", repository().join("clients/python/src"));
    Some(command)
}

#[test]
fn the_python_library_passes_its_tests() {
    let Some(mut python) = python_with("cloudpickle, jsonschema, nats, pytest") else { return };
    let cluster = Dev::new().start();
    python.args(["-m", "pytest", "-q", "-p", "no:cacheprovider"]);
    python.env("TENDER_TEST_ENV_FILE", cluster.dir().join("env"));
    python.env("TENDER_TEST_BINARY", env!("CARGO_BIN_EXE_tender"));
    complete(python.current_dir(repository().join("clients/python")));
}
