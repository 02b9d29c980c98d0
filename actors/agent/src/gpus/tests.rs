use std::time::Duration;

use fastrand::Rng;
use tender_host::gpu::{Origin, Process, Reading};

use super::health::{CLEAN_READINGS, FORGIVEN_AFTER, Health, LINGER, PERIOD, Xids};
use super::memory::{FILE, Memory};
use super::{GpuPolicy, Strangers};

const PROBATION: u64 = 300;

fn clean() -> Reading {
    Reading { uncorrectable_errors: Some(0), processes: Some(Vec::new()), ..Reading::default() }
}

fn running(origin: Origin) -> Reading {
    Reading { processes: Some(vec![Process { pid: 42, name: None, origin }]), ..clean() }
}

fn with(strangers: Strangers) -> Health {
    let mut health = Health::new(GpuPolicy { strangers, ..GpuPolicy::default() }, Xids::default());
    health.on_reading(Ok(clean()), false);
    health
}

fn healthy() -> Health {
    with(Strangers::Avoid)
}

/// Whether it is in service after reading so, once a second.
fn after(health: &mut Health, seconds: u64, reading: &Reading, held: bool) -> bool {
    for _ in 0..seconds {
        health.on_reading(Ok(reading.clone()), held);
        health.pass(PERIOD, held);
    }
    health.fault().is_none()
}

#[test]
fn a_gpu_is_not_offered_before_its_first_reading() {
    assert!(Health::new(GpuPolicy::default(), Xids::default()).fault().is_some());
    assert_eq!(healthy().fault(), None);
}

#[test]
fn only_hardware_xids_take_a_gpu_out() {
    let spared = (0..1000).filter(|&xid| {
        let mut health = healthy();
        health.on_xid(xid);
        health.fault().is_none()
    });
    assert_eq!(spared.collect::<Vec<_>>(), [13, 31, 43, 45, 68, 109]);
}

#[test]
fn probation_counts_only_unbroken_idle_clean_time() {
    let mut health = healthy();
    health.on_xid(74);
    assert!(!after(&mut health, 2 * PROBATION, &clean(), true));
    assert!(!after(&mut health, PROBATION - 1, &clean(), false));
    health.on_xid(62);
    assert!(!after(&mut health, PROBATION - 1, &clean(), false));
    assert!(health.fault().unwrap().contains("Xid 74, an NVLink error"));
    assert!(after(&mut health, 1, &clean(), false));
}

#[test]
fn probation_doubles_until_a_day_has_gone_well() {
    let mut health = healthy();
    for (rest, factor) in [(0, 1), (60, 2), (60, 4), (FORGIVEN_AFTER.as_secs(), 1)] {
        assert!(after(&mut health, rest, &clean(), true));
        health.on_xid(74);
        assert!(!after(&mut health, factor * PROBATION - 1, &clean(), false));
        assert!(after(&mut health, 1, &clean(), false));
    }
}

#[test]
fn an_ecc_error_stands_until_the_counter_reads_zero() {
    let mut health = healthy();
    let counting = |uncorrectable_errors| Reading { uncorrectable_errors, ..clean() };
    assert!(after(&mut health, 1, &counting(None), false));
    assert!(!after(&mut health, 2 * PROBATION, &counting(Some(1)), false));
    assert!(!after(&mut health, 2 * PROBATION, &counting(None), false));
    assert!(after(&mut health, 1, &counting(Some(0)), false));
}

#[test]
fn a_gpu_that_vanished_or_hung_owes_good_readings_in_a_row() {
    let (mut health, owed) = (healthy(), u64::from(CLEAN_READINGS));
    let busy = Reading { utilisation: Some(90), ..clean() };
    for _ in 0..2 {
        health.on_reading(Err("gone".into()), false);
        assert!(!after(&mut health, owed - 1, &busy, false));
        assert_eq!(health.state("a").utilisation, None);
    }
    assert!(after(&mut health, 1, &busy, false));
    assert_eq!(health.state("a").utilisation, Some(90));
    (0..20).for_each(|_| health.pass(PERIOD, false));
    assert!(health.fault().unwrap().contains("did not answer for it within 20s"));
    assert!(!after(&mut health, owed - 1, &busy, false) && after(&mut health, 1, &busy, false));
}

#[test]
fn our_own_pause_is_neither_a_hang_nor_a_probation_served() {
    let mut health = healthy();
    health.pass(Duration::from_secs(3600), false);
    assert_eq!(health.fault(), None);
    health.on_xid(74);
    health.pass(Duration::from_secs(3600), false);
    assert!(health.fault().is_some());
}

#[test]
fn who_counts_as_a_stranger() {
    for (origin, when_held, when_idle) in [
        (Origin::Task, false, true),
        (Origin::Unknown, false, true),
        (Origin::Elsewhere, true, true),
        (Origin::MpsServer, false, false),
    ] {
        let is_stranger = |held| !after(&mut healthy(), 10, &running(origin), held);
        assert_eq!((is_stranger(true), is_stranger(false)), (when_held, when_idle), "{origin:?}");
    }
}

#[test]
fn a_process_that_is_exiting_is_no_stranger_but_one_from_the_start_is() {
    let (mut health, unknown) = (healthy(), running(Origin::Unknown));
    for _ in 0..3 {
        assert!(after(&mut health, 60, &unknown, true));
        assert!(after(&mut health, LINGER.as_secs() - 1, &unknown, false));
    }
    let mut health = Health::new(GpuPolicy::default(), Xids::default());
    health.on_reading(Ok(unknown), false);
    assert!(health.fault().unwrap().contains("process 42"));
    assert!(!after(&mut health, 5, &Reading { processes: None, ..clean() }, false));
    assert!(after(&mut health, 1, &clean(), false));
}

#[test]
fn strangers_can_be_warned_of_or_allowed() {
    for (strangers, warnings) in [(Strangers::Warn, 1), (Strangers::Allow, 0)] {
        let mut health = with(strangers);
        assert!(after(&mut health, 10, &running(Origin::Elsewhere), false));
        assert_eq!(health.warnings().len(), warnings);
    }
}

#[test]
fn whatever_happens_a_fault_shows_at_once_and_clean_readings_end_it() {
    for seed in 0..100 {
        let (mut rng, mut health) = (Rng::with_seed(seed), healthy());
        for _ in 0..200 {
            let held = rng.bool();
            let must_be_out = match rng.u8(..40) {
                0 => (health.on_xid(79), true),
                1 => (health.on_reading(Err("gone".into()), held), true),
                2 => {
                    let reading = Reading { uncorrectable_errors: Some(rng.u64(1..)), ..clean() };
                    (health.on_reading(Ok(reading), held), true)
                }
                3..10 => (health.on_reading(Ok(running(Origin::Unknown)), held), false),
                10..20 => (health.on_reading(Ok(clean()), held), false),
                _ => (health.pass(Duration::from_millis(rng.u64(..5000)), held), false),
            };
            assert!(!must_be_out.1 || health.fault().is_some(), "seed {seed}");
        }
        assert!(after(&mut health, PROBATION + 5, &clean(), false), "seed {seed}");
    }
}

#[test]
fn xids_are_remembered_until_the_machine_restarts() {
    let dir = tempfile::tempdir().unwrap();
    let text = r#"{"format":1,"boot_id":"b","xids":{"GPU-a":{"open":74,"strikes":2}},
        "gpus":[{"uuid":"GPU-a","index":0,"minor":3,"model":"H100","mem_mib":null}]}"#;
    std::fs::write(dir.path().join(FILE), text).unwrap();
    Memory::read(dir.path(), "b").unwrap().write(dir.path()).unwrap();
    let xids = Memory::read(dir.path(), "b").unwrap().xids["GPU-a"].clone();
    assert!(Health::new(GpuPolicy::default(), xids).fault().unwrap().ends_with("for 10m"));
    let rebooted = Memory::read(dir.path(), "c").unwrap();
    assert!(rebooted.xids.is_empty() && rebooted.gpus.is_empty());
    for unusable in [&text[..40], &text.replace(":1,", ":2,")] {
        std::fs::write(dir.path().join(FILE), unusable).unwrap();
        assert!(Memory::read(dir.path(), "b").unwrap_err().to_string().contains("remove the file"));
    }
}
