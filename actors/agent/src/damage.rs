//! What an agent reads from its disk, damaged. What is still taken must also be safe to act on.

use std::fs;

use bus_schema::Seconds;
use bus_schema::internal::{KillOrder, Status, Time};
use bus_schema::v1::{Reason, TaskState};
use tender_damage::Damage;

use crate::core::tests::{id, on_gpu, settings};
use crate::core::{Agent, Input, Outcome, Record};
use crate::gpus::memory::{self, Memory};
use crate::journal::{self, Journal};

#[test]
fn an_agent_starts_from_a_damaged_journal_or_says_why_not() {
    let dir = tempfile::tempdir().unwrap();
    let mut journal = Journal::open(dir.path(), "boot").unwrap().journal;
    let mut allocation = on_gpu(1, "a", 500);
    allocation.time_limit = Some(Seconds::new(60));
    let order = KillOrder { reason: Reason::TimeLimit, message: "late".into(), grace: None };
    for record in [
        Record::Intent {
            allocation: Box::new(allocation.clone()),
            at: Time(5),
            neighbours: None,
            traceparent: None,
            knows_its_part: false,
        },
        Record::Intent {
            allocation: Box::new(on_gpu(2, "a", 500)),
            at: Time(6),
            neighbours: None,
            traceparent: None,
            knows_its_part: false,
        },
        Record::Kill { launch: id(2), order },
        Record::Ended { status: Box::new(Status::new(on_gpu(3, "b", 1000), TaskState::Failed)) },
        Record::Acknowledged {
            launch: id(4),
            owner: allocation.owner,
            owner_since: Time(1),
            at: Time(9),
        },
        Record::Collected { launch: id(5), at: Time(10) },
    ] {
        journal.add(record);
    }
    journal.commit().unwrap();
    let written = fs::read_to_string(dir.path().join("journal")).unwrap();
    // Its own header is different on every run.
    let header = r#"{"format":2,"identity":7,"incarnation":1000,"boot_id":"boot"}"#;
    let sample = format!("{header}\n{}", written.split_once('\n').unwrap().1);
    Damage::default().seeds(3000).bytes(&[sample], |bytes| {
        let Ok((header, saved)) = journal::parse(bytes, "next boot") else { return false };
        let now = header.incarnation;
        let (mut agent, _) = Agent::start(now, settings(), saved);
        drop(agent.handle(now + Seconds::new(3600), Input::Tick));
        let end = |it: &bus_schema::internal::Allocation| {
            (it.launch, crate::core::Progress::Ended(Outcome::Exited(1).into()))
        };
        let ends = agent.allocations().map(end).collect();
        drop(agent.handle(now + Seconds::new(3601), Input::Launcher(ends)));
        assert_eq!((agent.allocations().len(), agent.gpus_held()), (0, vec![false, false]));
        true
    });
}

#[test]
fn the_record_of_gpus() {
    let dir = tempfile::tempdir().unwrap();
    let sample = r#"{"format":1,"boot_id":"b","xids":{"GPU-a":{"open":74,"strikes":2}},
        "gpus":[{"uuid":"GPU-a","index":0,"minor":3,"model":"H100","mem_mib":81559}]}"#;
    Damage::default().seeds(300).bytes(&[sample], |bytes| {
        fs::write(dir.path().join(memory::FILE), bytes).unwrap();
        Memory::read(dir.path(), "b").is_ok()
    });
}
