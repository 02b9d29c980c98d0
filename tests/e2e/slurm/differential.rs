//! The cases of `cases.sh` give the same results on Tender as on Debian's Slurm, or the manual lists the
//! difference. `slurm.txt` has what Slurm gives, and `tender.txt` what Tender gives where it differs.

use std::collections::BTreeMap;
use std::fs;

use crate::libraries::complete;
use crate::support::{Lab, cannot_run, repository, wait_until};

type Results = BTreeMap<String, String>;

fn parse(text: &str) -> Results {
    let case = |text: &str| text.split_once('\n').map(|(name, rest)| (name.into(), rest.into()));
    text.split("=== ").filter_map(case).collect()
}

fn run_cases(lab: &Lab, setting: &str) -> Results {
    fs::write(lab.home("ann").join("cases.sh"), include_str!("cases.sh")).unwrap();
    parse(&complete(&mut lab.command("ann@head", &format!("{setting} bash cases.sh"))))
}

/// With `TENDER_REGENERATE` set, it first writes them to the file.
fn recorded(name: &str, results: &Results) -> Results {
    let path = repository().join("tests/e2e/slurm").join(name);
    if std::env::var_os("TENDER_REGENERATE").is_some() {
        let text = results.iter().map(|(name, result)| format!("=== {name}\n{result}"));
        fs::write(&path, text.collect::<String>()).unwrap();
    }
    parse(&fs::read_to_string(path).unwrap())
}

#[track_caller]
fn assert_same(results: &Results, expected: &Results) {
    assert!(results.keys().eq(expected.keys()), "other cases were recorded: see docs/testing.md");
    let wrong = results.iter().filter(|(name, result)| **result != expected[*name]);
    let report =
        wrong.map(|(name, result)| format!("=== {name}\n{result}and not\n{}", expected[name]));
    let report = report.collect::<String>();
    assert!(report.is_empty(), "{report}");
}

#[test]
fn tender_does_what_slurm_does_or_the_manual_lists_the_difference() {
    let Some(lab) = Lab::up("--gpus 2") else { return };
    // The cases tell ids from other numbers by their size.
    lab.run("admin@head", "seq 1100 | xargs -P3 -I{} sbatch -QH --wrap true").success();
    let results = run_cases(&lab, "");
    let mut differing = results.clone();
    differing.retain(|name, _| name.contains("(differs: "));
    let mut expected = parse(include_str!("slurm.txt"));
    let manual = fs::read_to_string(repository().join("docs/from-slurm.md")).unwrap();
    for (name, result) in recorded("tender.txt", &differing) {
        let words = name.split_once("(differs: ").unwrap().1.trim_end_matches(')');
        assert!(manual.replace('\n', " ").contains(words), "the manual does not list {name}");
        let slurms = expected.insert(name.clone(), result.clone());
        assert!(slurms.is_some_and(|it| it != result), "{name} does not differ");
    }
    assert_same(&results, &expected);
}

#[test]
#[ignore = "Slurm takes five minutes"]
fn slurm_does_what_is_recorded() {
    if !repository().join("target/test-tools/slurm/installed").exists() {
        return cannot_run("it needs the Slurm that tests/run-slurm fetches");
    }
    let Some(lab) = Lab::up("--gpus 2 --bare") else { return };
    let start = |host| lab.spawn(&format!("root@{host}"), include_str!("real.sh"));
    let _daemons = ["head", "n1", "n2", "n3"].map(start);
    let path = "PATH=/opt/slurm/usr/bin:$PATH";
    wait_until("Slurm's nodes to be idle", || {
        lab.run("ann@head", &format!("{path} sinfo -ho '%D %t'")).stdout == "3 idle\n"
    });
    lab.run("admin@head", &format!("{path} sbatch -H --wrap true")).success();
    let results = run_cases(&lab, path);
    assert_same(&results, &recorded("slurm.txt", &results));
}
