//! GPU discovery, through the real loading code and the C stand-in for NVML.

use std::process::Command;

use tender_host::gpu::{self, Closeness, Discovery, Gpu};

use crate::roles;
use crate::support::repository;

/// The `discover` role, since the loader reads `LD_LIBRARY_PATH` only when a process starts.
pub fn print() {
    let inventory = match gpu::discover() {
        Discovery::NoGpus => return println!("none"),
        Discovery::Unusable { cause, remedy } => return println!("unusable: {cause}; {remedy}"),
        Discovery::Found(inventory) => inventory,
    };
    for (gpu, row) in inventory.gpus.iter().zip(&inventory.closeness) {
        let Gpu { uuid, index, minor, model, mem_mib, .. } = gpu;
        let letter = |closeness: &Closeness| ['S', 'N', 'P', 'L'][*closeness as usize];
        println!(
            "{index} {uuid} {minor} {model} {mem_mib:?} {}",
            String::from_iter(row.iter().map(letter))
        );
    }
    inventory.problems.iter().for_each(|problem| println!("{problem}"));
}

pub fn with_stand_in(role: &str, settings: &[(&str, &str)]) -> String {
    let folder = tempfile::tempdir().unwrap();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-Wall", "-Werror", "-o"])
        .arg(folder.path().join("libnvidia-ml.so.1"));
    assert!(cc.arg(repository().join("tests/nvml-stand-in/nvml.c")).status().unwrap().success());
    let settings = settings.iter().map(|(name, value)| (format!("NVML_STAND_IN_{name}"), value));
    let output =
        roles::process(role).env("LD_LIBRARY_PATH", folder.path()).envs(settings).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn matrix(settings: &[(&str, &str)]) -> Vec<String> {
    let found = with_stand_in("discover", settings);
    found.lines().map(|line| line.rsplit(' ').next().unwrap().into()).collect()
}

#[test]
fn gpus_are_found_with_minors_that_differ_from_their_indexes() {
    let settings = [
        ("MINORS", "5,2"),
        ("MODELS", "A100,GB10"),
        ("MEM_MIB", "40960,0"),
        ("UUID_PREFIX", "GPU-a"),
    ];
    let expected = "0 GPU-a-0 5 A100 Some(40960) LN\n1 GPU-a-1 2 GB10 None NL\n";
    assert_eq!(with_stand_in("discover", &settings), expected);
}

#[test]
fn closeness_follows_nvlink_then_pcie_then_numa() {
    let settings =
        [("GPUS", "5"), ("NVLINK", "1,1,0"), ("PCIE_SWITCH", "1,2,2,0"), ("NUMA", "0,0,0,0,1")];
    assert_eq!(matrix(&settings), ["LLNNS", "LLPNS", "NPLNS", "NNNLS", "SSSSL"]);
    let switched = [("GPUS", "4"), ("NVLINK", "1,2,1,2"), ("NVSWITCH", "1")];
    assert_eq!(matrix(&switched), ["LNLN", "NLNL", "LNLN", "NLNL"]);
}

#[test]
fn a_link_that_does_not_tell_where_it_leads_hides_no_other() {
    assert_eq!(
        matrix(&[("GPUS", "3"), ("NVLINK", "1,1,0"), ("BLIND_LINKS", "2")]),
        ["LLN", "LLN", "NNL"]
    );
}

#[test]
fn a_lost_gpu_is_reported_and_hides_no_other() {
    let found = with_stand_in("discover", &[("GPUS", "3"), ("LOST", "0,1,0")]);
    let lines: Vec<_> = found.lines().collect();
    assert!(lines[0].starts_with("0 ") && lines[1].starts_with("2 "), "{found}");
    assert!(lines[2].starts_with("GPU 1 is left out") && lines.len() == 3, "{found}");
}

#[test]
fn a_library_that_cannot_start_is_not_taken_for_a_cpu_machine() {
    let found = with_stand_in("discover", &[("INIT_ERROR", "18")]);
    assert!(
        found.starts_with("unusable: NVML did not start") && found.contains("reboot"),
        "{found}"
    );
    assert!(with_stand_in("discover", &[("LOST", "1")]).starts_with("unusable: GPU 0"));
}
