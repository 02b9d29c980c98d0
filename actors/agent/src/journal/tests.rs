use bus_schema::internal::{KillOrder, Status};
use bus_schema::v1::{Reason, TaskState};
use fastrand::Rng;

use super::*;
use crate::core::tests::{allocation, id};

/// A launch's records, in order.
fn life(seq: u64) -> [Record; 5] {
    let order = KillOrder { reason: Reason::TimeLimit, message: "late".into(), grace: None };
    [
        Record::Intent {
            allocation: Box::new(allocation(seq)),
            at: Time(5),
            neighbours: None,
            traceparent: None,
            knows_its_part: false,
        },
        Record::Kill { launch: id(seq), order },
        Record::Ended { status: Box::new(Status::new(allocation(seq), TaskState::Failed)) },
        Record::Acknowledged {
            launch: id(seq),
            owner: allocation(seq).owner,
            owner_since: Time(1),
            at: Time(9),
        },
        Record::Collected { launch: id(seq), at: Time(10) },
    ]
}

fn parse(bytes: &[u8]) -> Result<(Header, Saved), String> {
    super::parse(bytes, "boot")
}

fn open(dir: &Path) -> Journal {
    Journal::open(dir, "boot").unwrap().journal
}

/// Launches that have got to each stage of their lives.
fn write_sample(journal: &mut Journal) {
    for seq in 0..5 {
        life(seq).into_iter().take(seq as usize + 1).for_each(|record| journal.add(record));
    }
    journal.commit().unwrap();
}

fn sample_bytes() -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    write_sample(&mut open(dir.path()));
    fs::read(dir.path().join(FILE)).unwrap()
}

#[test]
fn a_new_life_has_the_same_identity_and_records_and_a_later_incarnation() {
    let dir = tempfile::tempdir().unwrap();
    let mut first = open(dir.path());
    write_sample(&mut first);
    assert!(matches!(Journal::open(dir.path(), "boot"), Err(AgentError::FolderInUse(_))));
    // As if the date had been set back since.
    first.header.incarnation = Time(u64::MAX / 2);
    first.rewrite().unwrap();
    let (header, saved) = (first.header.clone(), first.saved.clone());
    drop(first);
    let Opened { journal, rebooted, .. } = Journal::open(dir.path(), "another boot").unwrap();
    assert_eq!((journal.header.identity, &journal.saved), (header.identity, &saved));
    assert!(rebooted && journal.header.incarnation > header.incarnation);
}

#[test]
fn the_first_format_stays_readable() {
    let text = r#"{"format":1,"identity":7,"incarnation":1000,"boot_id":"b"}
{"intent":{"holding":{"launch":{"offer":{"shard":0,"started":1,"seq":1},"index":0},"framework":{"user":"ada","name":"sweep"},"task":"t1","owner":"ada","role":"ada","want":null,"resources":{"cpus":1,"mem_mib":1024},"gpus":[],"ports":[],"preemptible":false,"time_limit":null,"grace":10,"labels":{},"origin":{"proxy":0,"serial":0}},"at":5}}
{"kill":{"launch":{"offer":{"shard":0,"started":1,"seq":1},"index":0},"order":{"reason":"time_limit","message":"late","grace":null}}}
"#;
    let (_, saved) = parse(text.as_bytes()).unwrap();
    assert!(saved.records().eq(&life(1)[..2]));
    assert!(parse(&b"{\"format\":3}\n"[..]).unwrap_err().contains("newer release"));
}

#[test]
fn an_end_in_the_first_format_keeps_its_whole_result_through_the_migration() {
    let text = r#"{"format":1,"identity":7,"incarnation":1000,"boot_id":"boot"}
{"ended":{"status":{"holding":{"launch":{"offer":{"shard":0,"started":1,"seq":1},"index":0},"framework":{"user":"ada","name":"sweep"},"task":"t1","owner":"ada","role":"ada","want":null,"resources":{"cpus":1,"mem_mib":1024},"gpus":[],"ports":[],"preemptible":false,"time_limit":null,"grace":10,"labels":{},"origin":{"proxy":0,"serial":0}},"state":"failed","reason":"exit_code","message":"m","exit_code":3,"signal":null,"stderr_tail":"oh","stdout_bytes":4,"stderr_bytes":2,"used":{"peak_mem_mib":5,"cpu":1.5,"run":7}}}}
"#;
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join(FILE), text).unwrap();
    drop(open(dir.path()));
    assert!(fs::read_to_string(dir.path().join(FILE)).unwrap().starts_with(r#"{"format":2,"#));

    let journal = open(dir.path());
    let [Record::Ended { status }] = journal.saved().records().collect::<Vec<_>>()[..] else {
        panic!("{:?}", journal.saved())
    };
    assert_eq!(status.allocation, allocation(1));
    let result = serde_json::json!({
        "state": "failed", "reason": "exit_code", "message": "m", "exit_code": 3, "stderr_tail": "oh",
        "stdout_bytes": 4, "stderr_bytes": 2, "peak_mem_mib": 5, "cpu_secs": 1.5, "run_secs": 7,
    });
    assert_eq!(status.result, serde_json::from_value(result).unwrap());
}

#[test]
fn a_cut_anywhere_keeps_every_whole_record() {
    let bytes = sample_bytes();
    let header_end = bytes.iter().position(|&byte| byte == b'\n').unwrap();
    for cut in (header_end + 1..bytes.len()).step_by(7).filter(|&cut| bytes[cut] != b'\n') {
        let whole = bytes[..cut].iter().rposition(|&byte| byte == b'\n').unwrap();
        assert_eq!(parse(&bytes[..cut]), parse(&bytes[..=whole]), "cut at {cut}");
    }
}

#[test]
fn damage_before_the_last_record_is_refused_and_never_panics() {
    let bytes = sample_bytes();
    let damaged = String::from_utf8(bytes.clone()).unwrap().replacen("intent", "\0", 1);
    assert!(parse(damaged.as_bytes()).unwrap_err().contains("line 2 is damaged"));
    for seed in 0..500 {
        let (mut rng, mut bytes) = (Rng::with_seed(seed), bytes.clone());
        for _ in 0..rng.u8(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
        }
        assert!(parse(&bytes[..]).err().is_none_or(|problem| problem.len() < 400), "seed {seed}");
    }
}

#[test]
fn the_file_keeps_only_a_note_of_each_removed_launch() {
    let dir = tempfile::tempdir().unwrap();
    let mut journal = open(dir.path());
    write_sample(&mut journal);
    for round in 1..=30 {
        (round * 100..round * 100 + 100).flat_map(life).for_each(|record| journal.add(record));
        journal.commit().unwrap();
        let lines = fs::read_to_string(dir.path().join(FILE)).unwrap().lines().count();
        // Each has left a note of its removal.
        assert!(lines < SLACK_RECORDS + 20 + 200 * round as usize);
    }
    assert_eq!(read(&dir.path().join(FILE), "boot").unwrap().unwrap().1, journal.saved);
}

#[test]
fn what_a_full_disk_refused_is_written_by_the_next_commit() {
    let dir = tempfile::tempdir().unwrap();
    let mut journal = open(dir.path());
    journal.file = Some(OpenOptions::new().write(true).open("/dev/full").unwrap());
    journal.add(life(1)[0].clone());
    assert!(journal.commit().unwrap_err().to_string().contains("No space left"));
    journal.commit().unwrap();
    drop(journal);
    assert!(open(dir.path()).saved.is_live(id(1)));
}

#[test]
fn with_no_room_for_a_second_copy_records_are_still_appended() {
    let dir = tempfile::tempdir().unwrap();
    let mut journal = open(dir.path());
    std::os::unix::fs::symlink("/dev/full", dir.path().join(DRAFT)).unwrap();
    (1001..3000).flat_map(life).for_each(|record| journal.add(record));
    journal.add(life(1000)[0].clone());
    journal.commit().unwrap();
    assert!(!dir.path().join(DRAFT).exists());
    assert!(read(&dir.path().join(FILE), "boot").unwrap().unwrap().1.is_live(id(1000)));
    (3000..5000).flat_map(life).for_each(|record| journal.add(record));
    journal.commit().unwrap();
    assert_eq!(fs::read_to_string(dir.path().join(FILE)).unwrap().lines().count(), 2 + 3999);
}

#[test]
fn a_reboot_is_remembered_until_the_launches_that_it_ended_are_recorded() {
    let dir = tempfile::tempdir().unwrap();
    write_sample(&mut open(dir.path()));
    let reopen = || Journal::open(dir.path(), "next boot").unwrap();
    assert!(reopen().rebooted);
    let Opened { mut journal, rebooted, .. } = reopen();
    assert!(rebooted);
    [(0, 2), (1, 2), (9, 0)].into_iter().for_each(|(seq, at)| journal.add(life(seq)[at].clone()));
    journal.commit().unwrap();
    drop(journal);
    assert!(!reopen().rebooted);
}

#[test]
fn zeros_from_a_power_cut_are_passed_over_only_where_nothing_was_synced() {
    let line = |record: &Record| serde_json::to_string(record).unwrap() + "\n";
    let holed =
        |last: &Record| [sample_bytes(), b"\0\0\0\"}}\n".into(), line(last).into()].concat();
    let ended = holed(&life(0)[2]);
    assert!(!super::parse(&ended[..], "next boot").unwrap().1.is_live(id(0)));
    assert!(parse(&ended).unwrap_err().contains("is damaged"));
    assert!(super::parse(&holed(&life(9)[0])[..], "next boot").unwrap_err().contains("is damaged"));
}

#[test]
fn a_start_that_would_stop_the_clock_is_damage() {
    let header = format!(r#"{{"format":1,"identity":7,"incarnation":{},"boot_id":"b"}}"#, u64::MAX);
    assert!(parse(header.as_bytes()).unwrap_err().contains("line 1 is damaged"));
}
