use clap::Parser;
use fastrand::Rng;

use super::*;

const FILE: &str = r#"# A sweep
name = "é sweep"
command = ["python", "train.py", "--lr", 1e-4]
cpus = 0.5
mem = "16G"
gpus = 2
gpu-model = "h100"
ports = 1
constraint = ["rack==a", "hostname!=b"]
array = "1-100%10"
role = "lab/vision"
priority = -3
time = "90m"
signal = "USR1@5m"
grace = 30
retries = 1_0
after = [4, "5"]
preemptible = true
pty = false
output = "out-%j-%a.log"
workdir = "/data"

[env]
PYTHON = 3.10
"#;

fn command_line(words: &[&str]) -> JobOptions {
    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        options: JobOptions,
    }
    Line::try_parse_from([&["submit"], words].concat()).unwrap().options
}

fn read(text: &str) -> JobOptions {
    parse(text.as_bytes()).unwrap_or_else(|error| panic!("{error:#} in\n{text}"))
}

#[test]
fn a_file_means_what_the_options_do() {
    let line = "--cpus 0.5 --mem 16G --gpus 2 --gpu-model h100 --ports 1 --constraint rack==a \
        --constraint hostname!=b --array 1-100%10 --role lab/vision --priority -3 --time 90m \
        --signal USR1@5m --grace 30 --retries 10 --after 4,5 --preemptible --pty=false \
        --output out-%j-%a.log --workdir /data --env PYTHON=3.10 -- python train.py --lr 1e-4";
    let words: Vec<_> = ["--name", "é sweep"].into_iter().chain(line.split_whitespace()).collect();
    assert_eq!(read(FILE), command_line(&words));
    assert_eq!(read("command = \"\"\"\na |\r\nb\"\"\"").command, ["/bin/sh", "-c", "a |\nb"]);
}

#[test]
fn the_command_line_overrides_the_file() {
    let own =
        ["--gang", "2", "--cpus", "3", "--env", "PYTHON=4", "--preemptible=false", "job.toml"];
    let (merged, file) = (command_line(&own).over(read(FILE)), read(FILE));
    assert_eq!((merged.gang, merged.array, merged.preemptible), (Some(2), None, Some(false)));
    assert_eq!((merged.cpus.unwrap().0, &*merged.env.last().unwrap().1), (3000, "4"));
    assert_eq!((merged.mem, merged.command), (file.mem, file.command));
}

#[test]
fn however_it_is_written_and_saved_it_is_the_same_job() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let mut pick = |forms: &[&'static str]| forms[rng.usize(..forms.len())];
        let text = FILE
            .replace("16G", pick(&["16g", "16 GiB", "16GB", "16384M", " 16 gib "]))
            .replace(
                "\"90m\"",
                pick(&["'1:30:00'", "01:30:00", "'1h 30m'", "'90 min'", "'0-1:30'"]),
            )
            .replace("gpu-model", pick(&["gpu_model", "'gpu-model'"]))
            .replace(" = ", pick(&["=", "\t=  "]))
            .replace('\n', pick(&["\n", "\r\n", "\r", "  # note\r\n\r\n"]));
        let marked = format!("\u{feff}{text}");
        let bytes = match rng.u8(..4) {
            0 => text.into_bytes(),
            1 => marked.into_bytes(),
            2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        };
        assert_eq!(parse(&bytes).unwrap(), read(FILE), "seed {seed}");
    }
}

#[test]
fn a_mistake_is_named_with_its_line_and_the_likely_fix() {
    let cases = [
        ("cpus = 1\ngpu = 1", r#"line 2: the key "gpu" is unknown: did you mean `gpus`?"#),
        ("memory = '1G'", "`mem`"),
        ("retrys = 1", "`retries`"),
        ("time_limit = '1h'", "`time`"),
        ("GPUS = 1", "`gpus`"),
        ("partition = 'a'", "`constraint`"),
        ("[job]\ncpus = 1", "outside any [section]"),
        ("mem = 16", r#"line 1: mem: "16" has no unit: write 16G"#),
        ("time = 90", "90m"),
        ("\nmem = 16g # plenty", r#"write mem = "16g""#),
        ("```toml\ncpus = 1\n```", "remove the lines of backticks"),
        ("name = “a”", "straight quotes"),
        ("[env]\nA = 1\ngpus = 2", "move it above [env]"),
        ("gpus = [1, 2]", "one value"),
        ("preemptible = 'yes'", "neither true nor false"),
        ("gpu-model = 'a'\ngpu_model = 'b'", "given twice"),
        ("array = '1-2'\ngang = 2", "not both"),
        ("#!/bin/bash\npython train.py", "put `--` before it"),
    ];
    for (text, expected) in cases {
        let message = format!("{:#}", parse(text.as_bytes()).unwrap_err());
        assert!(message.contains(expected), "{text}: {message}");
    }
}

#[test]
fn damage_never_causes_a_panic() {
    for seed in 0..500 {
        let (mut rng, mut bytes) = (Rng::with_seed(seed), FILE.as_bytes().to_vec());
        for _ in 0..rng.u8(1..4) {
            let at = rng.usize(..bytes.len());
            match rng.u8(..3) {
                0 => drop(bytes.remove(at)),
                1 => bytes[at] = rng.u8(..),
                _ => bytes.insert(at, *rng.choice(b"\"'[]{}=,.-%\n").unwrap()),
            }
        }
        drop(parse(&bytes));
    }
}
