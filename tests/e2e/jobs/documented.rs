//! The commands in the README and the quick start, read from those files.

use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::*;
use crate::support::{Process, assert_contains, repository, scratch, tender};

pub fn page(name: &str) -> String {
    fs::read_to_string(repository().join(name)).unwrap()
}

pub fn section<'a>(page: &'a str, title: &str) -> &'a str {
    page.split("\n## ").find(|section| section.starts_with(&format!("{title}\n"))).unwrap()
}

pub fn shell_blocks(text: &str) -> Vec<&str> {
    text.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect()
}

/// Somebody who has installed `tender`, and has never started it.
struct Reader(TempDir);

impl Reader {
    fn terminal(&self, script: &str) -> Command {
        let bin = Path::new(env!("CARGO_BIN_EXE_tender")).parent().unwrap();
        let mut bash = Command::new("bash");
        for (name, _) in tender(&[]).get_envs() {
            bash.env_remove(name);
        }
        bash.args(["-euxo", "pipefail", "-c", &script.replace("cargo run --", "tender")])
            .env("PATH", format!("{}:{}", bin.display(), std::env::var("PATH").unwrap()))
            .env("XDG_STATE_HOME", self.0.path())
            .current_dir(self.0.path());
        bash
    }

    fn types(&self, blocks: &[&str]) -> String {
        Output::of(&mut self.terminal(&blocks.concat())).success()
    }

    fn starts(&self, dev: &str) -> Process {
        let mut dev = Process::spawn(&mut self.terminal(&format!("exec {dev}")));
        wait_until("tender dev to be ready", || {
            assert!(dev.is_running(), "tender dev has ended");
            self.0.path().join("tender/dev/env").exists()
        });
        dev
    }
}

#[test]
fn the_readme_and_the_quick_start_work_as_written() {
    let (reader, readme) = (Reader(scratch()), page("README.md"));
    let printed = reader.types(&shell_blocks(section(&readme, "Run a job")));
    assert_eq!(sorted_lines(&printed), (1..=8).map(|n| format!("task {n}")).collect::<Vec<_>>());

    let quick_start = page("docs/quick-start.md");
    let blocks = shell_blocks(&quick_start);
    let mut dev = reader.starts(blocks[0]);
    let printed = reader.types(&blocks[1..]);
    for shown in quick_start.split("```text\n").skip(1) {
        shown.split_once("```").unwrap().0.lines().for_each(|line| assert_contains(&printed, line));
    }
    let printed = reader.types(&shell_blocks(section(&readme, "Run a cluster")));
    assert_eq!(printed.matches("hello from dev-1").count(), 4);
    dev.stop(Signal::SIGINT).success();
}
