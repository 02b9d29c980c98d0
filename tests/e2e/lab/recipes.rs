//! The commands of docs/recipes.md, read from that file.

use std::fs;

use crate::jobs::documented::{page, section, shell_blocks};
use crate::support::{Lab, assert_contains, cannot_run, repository};

fn lab_with(tool: &str) -> Option<Lab> {
    if !repository().join("target/test-tools").join(tool).exists() {
        cannot_run(&format!("it needs {tool}, which tests/run installs"));
        return None;
    }
    Lab::up("--agents n1 --gpus 2")
}

/// Returns the line that runs the recipe.
fn write(lab: &Lab, recipe: &str) -> &'static str {
    fs::write(lab.home("ann").join("recipe.sh"), shell_blocks(recipe).concat()).unwrap();
    "exec bash -e recipe.sh"
}

#[track_caller]
fn prints_what_it_says(lab: &Lab, title: &str) {
    let page = page("docs/recipes.md");
    let recipe = section(&page, title);
    let printed = lab.run("ann@head", write(lab, recipe)).success();
    let (shown, _) = recipe.split_once("```text\n").unwrap().1.split_once("```").unwrap();
    shown.lines().for_each(|line| assert_contains(&printed, line));
}

#[test]
fn a_sweep_is_retried_and_an_editor_logs_in() {
    let Some(lab) = lab_with("ssh/usr/sbin/sshd") else { return };
    prints_what_it_says(&lab, "A sweep");
    prints_what_it_says(&lab, "VS Code");
}

#[test]
fn pytorch_resumes_from_its_checkpoint() {
    let Some(lab) = lab_with("torch/env") else { return };
    prints_what_it_says(&lab, "PyTorch with checkpoints");
}

#[test]
fn a_notebook_answers_at_the_address_that_is_printed() {
    let Some(lab) = lab_with("torch/env/bin/jupyter-lab") else { return };
    let recipe = write(&lab, section(&page("docs/recipes.md"), "A notebook"));
    let mut notebook = lab.spawn("ann@head", recipe);
    notebook.await_saying("leads to port");
    let address = notebook.stdout().trim().replace("/lab?", "/api/contents?");
    let listing = lab.run("ann@head", &format!("curl -sSf --noproxy '*' '{address}'")).success();
    assert_contains(&listing, "recipe.sh");
    lab.run("ann@head", "tender cancel --me").success();
    notebook.wait().success();
}
