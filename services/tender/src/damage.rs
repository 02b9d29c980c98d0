//! Command lines, job files, connection settings and frameworks' stored records, damaged.

use std::fs;

use bus_schema::internal::Time;
use bus_schema::limits::MAX_ARRAY_TASKS;
use clap::CommandFactory;
use tender_client::Connection;
use tender_damage::Damage;
use tender_framework_proxy::{Input, Proxy, Record};

use crate::client::job_options::file;

/// Each value parser that is ours, behind one of its options.
const VALUES: &[(&str, &str)] = &[
    ("init --nats", "head-1:4222:6222,127.0.0.1:4223"),
    ("run --time", "1h 30m"),
    ("run --time", "2-12:30:15"),
    ("run --time", "1.5h"),
    ("run --grace", "2.5"),
    ("run --signal", "USR1@5m"),
    ("run --gpu-model", "h100|a100"),
    ("run --env", "A=1"),
    ("run --after", "4,5"),
    ("run --image app --volume", "/data/set-1:/data:ro"),
    ("role set a --weight", "2.5"),
    ("role set a --max-time", "90m"),
    ("why --framework", "ada.sweep-1"),
    ("agent --attribute", "rack=r1"),
    ("agent --port-range", "31000-31999"),
    ("agent --gpu-probation", "5m 30s"),
    ("agent --log-cap", "1G"),
    ("agent --memlock", "64M"),
    ("agent --health-script x --health-interval", "1m 500ms"),
];

#[test]
fn the_values_of_options() {
    let mut parser = crate::Command::command();
    for &(words, sample) in VALUES {
        let rest = if words.starts_with("run") { &["--", "true"][..] } else { &[] };
        Damage::allowing(1 << 20).seeds(200).text(&[sample], |value| {
            let line = format!("tender {words}");
            let (before, option) = line.rsplit_once(' ').unwrap();
            let option = format!("{option}={value}");
            let line = before.split(' ').chain([option.as_str()]).chain(rest.iter().copied());
            parser.try_get_matches_from_mut(line).is_ok()
        });
    }
}

#[test]
fn job_files() {
    let text = "command = ['train', 1e-4]\nmem = '16G'\narray = '1-9%2'\ntime = '90m'\nafter = [4]\n\
                [env]\nPYTHON = 3.10\n";
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let damage = Damage::allowing(16 * MAX_ARRAY_TASKS).seeds(400);
    damage.bytes(&[text.as_bytes().to_vec(), utf16], |bytes| file::parse(bytes).is_ok());
}

#[test]
fn env_files_and_addresses() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("env");
    let sample =
        "NATS_URL=nats://ada:pw@127.0.0.1:4222,[::1]:4223\nNATS_USER=ada\nNATS_PASSWORD=x1\n";
    // Each comma becomes a whole address.
    Damage::allowing(1 << 20).bytes(&[sample], |bytes| {
        fs::write(&path, bytes).unwrap();
        Connection::from_env_file(&path)
            .is_ok_and(|it| !it.address().is_empty() & it.servers().is_ok() & it.user().is_ok())
    });
}

#[test]
fn a_frameworks_record_is_refused_or_can_be_restored() {
    let sample = r#"{"session": 3, "roles": ["lab/a"], "preemptible": false, "failover_secs": 60,
        "suppressed": false, "exceptions": [], "removal": null, "wants": [{"id": "w", "count": 4,
        "role": "lab/a", "resources": {"cpus": 1, "mem_mib": 64, "gpus": 0.5}}]}"#;
    Damage::default().bytes(&[sample], |bytes| {
        let Ok(record) = serde_json::from_slice::<Record>(bytes) else { return false };
        let mut proxy = Proxy::restore("ada.sweep".parse().unwrap(), 2, Time(1), record);
        drop(proxy.handle(Time(60_000), Input::Tick { connected: true }));
        true
    });
}
