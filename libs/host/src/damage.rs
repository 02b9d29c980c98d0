//! The kernel's files and our own records, damaged.

use std::fs;

use tender_damage::Damage;

use crate::cgroup::{DeviceControl, Layout, file, read_record};
use crate::gpu::{Claimant, nodes};
use crate::{machine, process};

#[test]
fn mounts_and_memberships() {
    let memberships = "4:cpu,cpuacct:/docker/a/job\n3:memory:/docker/a\n0::/a.scope/tender.self\n";
    let mounts = "1 0 0:1 /docker/a /cg/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n\
                  2 0 0:2 /docker/a /cg/my\\040memory rw - cgroup cgroup rw,memory\n\
                  3 0 0:3 / /cg/unified rw - cgroup2 cgroup2 rw,nsdelegate\n";
    let is_whole = |layout: Layout| layout.unified_base().is_some() && layout.v1.len() == 3;
    Damage::default().text(&[memberships], |text| is_whole(Layout::parse(text, mounts)));
    Damage::default().text(&[mounts], |text| is_whole(Layout::parse(memberships, text)));
}

#[test]
fn the_files_of_a_cgroup() {
    let dir = tempfile::tempdir().unwrap();
    let mount = format!("1 0 0:1 / {} rw - cgroup2 cgroup2 rw", dir.path().display());
    let (layout, stat) = (Layout::parse("0::/", &mount), dir.path().join("cpu.stat"));
    let check = |name: &str, sample: &str, read: &dyn Fn() -> bool| {
        Damage::default().seeds(300).bytes(&[sample], |bytes| {
            fs::write(dir.path().join(name), bytes).unwrap();
            read()
        });
    };
    check("cpu.max", "150000 100000\n", &|| layout.cpu_ceiling_millis() == Ok(Some(1500)));
    check("memory.max", "4096\n", &|| layout.memory_ceiling_bytes() == Ok(Some(4096)));
    check("cpu.stat", "usage_usec 12\nuser_usec 7\n", &|| {
        file::keyed("read", &stat, "user_usec") == Ok(Some(7))
    });
    let record = r#"[{"v2":true,"pids":"/cg/a","memory":"/cg/a","cpu":"/cg/a","unified":"/cg/a"}]"#;
    check("record", record, &|| read_record(&dir.path().join("record")).is_ok());
}

#[test]
fn the_files_of_proc() {
    let damage = Damage::default();
    let devices = "Character devices:\n195 nvidia\n508 nvidia-uvm\n\nBlock devices:\n  8 sd\n";
    damage.text(&[devices], |text| nodes::character_major(text, "nvidia-uvm") == Some(508));
    damage.text(&["MemTotal:   16384 kB\nSwapTotal: 0 kB\n"], |text| {
        machine::bytes_in_meminfo(text, "MemTotal") == Ok(16 << 20)
    });
    damage.bytes(&["7 (a) b) S 1 7 7 0 -1 4194560"], |it| process::fields_of_stat(it).len() == 7);
}

#[test]
fn a_claim_on_a_gpu_and_an_option() {
    let claim = r#"{"agent":"gpu-1","identity":7,
        "tasks":{"root":"/cg/a","launcher_pid":9,"launcher_start":"5","pid_namespace":4026531836}}"#;
    Damage::default().bytes(&[claim], |it| serde_json::from_slice::<Claimant>(it).is_ok());
    Damage::default().text(&["auto", "v2"], |text| text.parse::<DeviceControl>().is_ok());
}
