//! Job files, and text that must not steer a terminal.

use std::fs;

use super::*;
use crate::support::{Dev, assert_contains, scratch, tender};

#[test]
fn a_job_file_gives_the_same_job_however_it_is_written() {
    let cluster = Dev::new().option("--resources", "cpus=4,mem=64G,gpus=0").start();
    let client = || async { tender_client::Client::connect(&cluster.connection()).await.unwrap() };
    let stored = |args: &[&str]| {
        let id = cluster.run(args).success().trim().parse().unwrap();
        let mut get = tender_client::schema::v1::GetJob::new(id);
        get.with_spec = true;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { client().await.status(&get).await.unwrap().spec.unwrap() })
    };
    let expected = stored(&shell("submit", "--mem 16G --time 5400s --env A=b", UNTIL_GO));
    for (mark, end, mem, time) in
        [("", "\r\n", "16g", "90m"), ("\u{feff}", "\n", "16 GiB", "1:30:00")]
    {
        let text = format!(
            "{mark}command = ['sh', '-c', '{UNTIL_GO}']\nmem = '{mem}'\ntime = '{time}'\n[env]\nA = 'b'\n"
        );
        fs::write(cluster.path("job.toml"), text.replace('\n', end)).unwrap();
        assert_eq!(stored(&["submit", "job.toml"]), expected);
    }
    let overridden = ["run", "job.toml", "--mem", "1G", "--env", "A=c", "--", "printenv", "A"];
    assert_eq!(cluster.run(&overridden).success(), "c\n");

    fs::write(cluster.path("job.toml"), "command = 'true'\ngpu = 1\n").unwrap();
    let refused = cluster.run(&["submit", "job.toml"]);
    assert_eq!((refused.code, &*refused.stdout), (1, ""));
    assert_contains(
        &refused.stderr,
        r#"job.toml: line 2: the key "gpu" is unknown: did you mean `gpus`?"#,
    );
    let unitless = cluster.run(&shell("submit", "--mem 16", "true")).stderr;
    assert!(unitless.contains("--mem") && unitless.contains("16G"), "{unitless}");
}

#[test]
fn names_and_output_put_no_escapes_into_tables_or_reports() {
    let cluster = Dev::new().start();
    let escapes = "\x1b]0;title\x07\u{9b}2J\u{202e}\r\n";
    let script = format!("printf '%s' '{escapes}' >&2; exit 1");
    cluster.run(&["submit", "--name", escapes, "--", "sh", "-c", &script]).success();
    cluster.run(&["submit", "--", escapes]).success();
    for line in ["wait 1", "wait 2", "why 1", "why 2", "jobs", "jobs --json", "tasks --all"] {
        let Output { stdout, stderr, .. } = cluster.run(&line.split(' ').collect::<Vec<_>>());
        let text = stdout + &stderr;
        let steers = |letter: char| (letter.is_control() && letter != '\n') || letter == '\u{202e}';
        assert!(!text.is_empty() && !text.contains(steers), "{line}: {text:?}");
    }
    assert_eq!(cluster.run(&["jobs"]).success().lines().count(), 3);
    assert_eq!(row(&cluster, "1")["name"], escapes);
}

#[test]
fn a_tilde_in_a_job_file_is_the_home_folder() {
    let cluster = Dev::new().start();
    let home = cluster.path("").canonicalize().unwrap().join("100%");
    fs::create_dir_all(home.join("work")).unwrap();
    let text = "command = ['pwd']\nworkdir = '~/work'\noutput = '~/%j.log'\n";
    fs::write(cluster.path("job.toml"), text).unwrap();
    Output::of(cluster.command(&["run", "job.toml"]).env("HOME", &home)).success();
    let written = fs::read_to_string(home.join("1.log")).unwrap();
    assert_eq!(written, format!("{}/work\n", home.display()));
}

#[test]
fn habits_from_slurm_are_told_the_fix() {
    let undivided = Output::of(&mut tender(&["run", "--gpus", "1", "python", "train.py"]));
    assert_eq!(undivided.code, 2);
    assert_contains(&undivided.stderr, "put `--` before it");

    let folder = scratch();
    fs::write(folder.path().join("job.toml"), "partition = 'a100'").unwrap();
    let refused = Output::of(tender(&["submit", "job.toml"]).current_dir(&folder));
    assert_contains(&refused.stderr, "did you mean `constraint`?");
}
