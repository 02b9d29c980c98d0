//! `tender run --local`, and what it must not leave behind.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::support::*;

/// Everything that a run starts inherits its `TMPDIR`, which is how the test knows them.
struct Run {
    temp: TempDir,
}

impl Run {
    fn new() -> Self {
        Self { temp: scratch() }
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = tender(&[&["run", "--local"], args].concat());
        command.env("TMPDIR", self.temp.path());
        command
    }

    /// Starts a job that runs until it is ended, and finds its cluster's cgroups.
    fn start(&self, script: &str) -> (Process, Vec<PathBuf>) {
        let process = Process::spawn(&mut self.command(&["--", "sh", "-c", script]));
        wait_until("the job to run", || process.stdout().contains("up"));
        let folder = fs::read_dir(&self.temp).unwrap().next().unwrap().unwrap().path();
        (process, cgroup_roots(&folder.join("agents/dev-1")))
    }

    fn remains(&self, cgroups: &[PathBuf]) -> Vec<String> {
        let mark = format!("TMPDIR={}\0", self.temp.path().display());
        let processes = fs::read_dir("/proc").unwrap().filter_map(|entry| {
            let folder = entry.ok()?.path();
            let read = |name| {
                fs::read(folder.join(name)).map(|it| String::from_utf8_lossy(&it).into_owned())
            };
            read("environ").ok()?.contains(&mark).then(|| read("cmdline").unwrap_or_default())
        });
        let files = fs::read_dir(&self.temp).unwrap().map(|entry| entry.unwrap().path());
        let paths = files.chain(cgroups.iter().filter(|cgroup| cgroup.exists()).cloned());
        paths.map(|path| path.display().to_string()).chain(processes).collect()
    }
}

#[test]
fn an_array_prints_eight_lines_and_leaves_nothing() {
    let run = Run::new();
    let args = ["--array", "1-8", "--", "sh", "-c", "echo task $TENDER_TASK_INDEX"];
    let stdout = Output::of(&mut run.command(&args)).success();
    let mut lines: Vec<_> = stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, (1..=8).map(|index| format!("task {index}")).collect::<Vec<_>>());
    assert_eq!(run.remains(&[]), [""; 0]);
}

#[test]
fn ctrl_c_cancels_the_job_with_its_grace_and_leaves_nothing() {
    let (run, notes) = (Run::new(), scratch());
    let saved = notes.path().join("saved");
    let script = format!("trap 'touch {}; exit' TERM; echo up; sleep 600 & wait", saved.display());
    let (mut process, cgroups) = run.start(&script);
    process.press_ctrl_c();
    assert_eq!(process.wait().code, 130);
    assert!(saved.exists(), "the task had no time to save its work");
    assert_eq!(run.remains(&cgroups), [""; 0]);
}

#[test]
fn nothing_outlives_a_sigkill() {
    let run = Run::new();
    let (mut process, cgroups) = run.start("setsid sleep 600 & echo up; wait");
    assert!(run.remains(&cgroups).iter().any(|it| it.contains("nats-server")));
    process.stop(Signal::SIGKILL);
    wait_until("the cluster to clean up after itself", || run.remains(&cgroups).is_empty());
}

#[test]
fn a_cluster_that_cannot_start_says_why_and_leaves_nothing() {
    let run = Run::new();
    for (program, words) in [("/nonexistent", "TENDER_NATS_SERVER"), ("/bin/false", "it failed")] {
        let output = Output::of(run.command(&["--", "true"]).env("TENDER_NATS_SERVER", program));
        assert_eq!(output.code, 125);
        assert_contains(&output.stderr, words);
        assert_eq!(run.remains(&[]), [""; 0]);
    }
}
