use std::time::Duration;

use fastrand::Rng;
use tender_host::gpu::{Process, ProcessOwner, Reading, Recovery};

use super::health::{CLEAN_READINGS, FORGIVEN_AFTER, Health, LINGER, PERIOD, Xids};
use super::memory::{FILE, Memory};
use super::{GpuPolicy, Strangers};

const PROBATION: u64 = 300;

fn clean() -> Reading {
    Reading { uncorrectable_errors: Some(0), processes: Some(Vec::new()), ..Reading::default() }
}

fn running(origin: ProcessOwner) -> Reading {
    Reading { processes: Some(vec![Process { pid: 42, name: None, origin }]), ..clean() }
}

fn new(policy: GpuPolicy, xids: Xids) -> Health {
    Health::new("GPU-a", "/agent/clear-GPU-a".into(), policy, xids)
}

fn restarted(health: &Health) -> Health {
    let stored = serde_json::to_string(health.xids()).unwrap();
    new(GpuPolicy::default(), serde_json::from_str(&stored).unwrap())
}

fn asking(recovery: Recovery) -> Reading {
    Reading { recovery: Some(recovery), ..clean() }
}

fn counting(errors: u64) -> Reading {
    Reading { uncorrectable_errors: Some(errors), ..clean() }
}

fn with(strangers: Strangers) -> Health {
    let mut health = new(GpuPolicy { strangers, ..GpuPolicy::default() }, Xids::default());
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
    assert!(new(GpuPolicy::default(), Xids::default()).fault().is_some());
    assert_eq!(healthy().fault(), None);
}

#[test]
fn each_xid_is_handled_by_its_class() {
    let (mut spared, mut kept_out) = (Vec::new(), Vec::new());
    for xid in 0..1000 {
        let mut health = healthy();
        health.on_xid(xid);
        if health.fault().is_none() {
            spared.push(xid);
        } else if !after(&mut health, PROBATION, &asking(Recovery::Nothing), false) {
            kept_out.push(xid);
        }
    }
    let ignored =
        [37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161];
    let of_programs = [8, 11, 13, 25, 31, 32, 45, 60, 80, 88, 89, 94, 109, 139];
    let runs_of_programs = [39..=41, 68..=72, 75..=77, 82..=86, 96..=105, 126..=135];
    let mut expected = [&ignored[..], &of_programs].concat();
    expected.extend(runs_of_programs.into_iter().flatten());
    expected.sort_unstable();
    assert_eq!(spared, expected);
    assert_eq!(kept_out, [46, 48, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158]);
}

#[test]
fn a_gpu_that_needs_a_reset_stays_out_through_a_restart_until_it_is_cleared() {
    let mut health = healthy();
    [74, 119, 62, 74].into_iter().for_each(|xid| health.on_xid(xid));
    let mut health = restarted(&health);
    assert!(!after(&mut health, 2 * FORGIVEN_AFTER.as_secs(), &clean(), false));
    let fault = health.fault().unwrap();
    assert!(fault.contains("Xid 119") && fault.contains("touch /agent/clear-GPU-a"), "{fault}");
    health.clear();
    assert_eq!(health.fault(), None);
}

#[test]
fn a_reset_is_known_by_what_it_clears_and_does_not_do_for_a_reboot() {
    for (xid, mended) in [(74, true), (95, true), (79, false)] {
        for before in [asking(Recovery::Reset), counting(2)] {
            let mut health = healthy();
            health.on_xid(xid);
            assert!(!after(&mut health, 2 * PROBATION, &before, false));
            let mut health = restarted(&health);
            assert_eq!(after(&mut health, 1, &asking(Recovery::Nothing), false), mended, "{xid}");
        }
    }
    let mut health = healthy();
    health.on_xid(119);
    assert!(!after(&mut health, 1, &asking(Recovery::DrainPeers), false));
    assert!(!after(&mut health, 1, &asking(Recovery::Nothing), false));
}

#[test]
fn the_drivers_recovery_action_stands_for_as_long_as_it_is_asked_for() {
    for action in [Recovery::Reset, Recovery::Reboot, Recovery::DrainPeers, Recovery::Other(9)] {
        let mut health = healthy();
        assert!(after(&mut health, 1, &asking(Recovery::Nothing), false));
        health.on_xid(154);
        assert_eq!(health.fault(), None);
        assert!(!after(&mut health, 1, &asking(action), false));
        health.clear();
        assert!(!after(&mut health, 1, &clean(), false));
        assert!(after(&mut health, 1, &asking(Recovery::Nothing), false));
    }
}

#[test]
fn a_contained_or_cleared_ecc_error_is_excused_and_the_next_is_not() {
    let mut health = healthy();
    health.on_xid(94);
    assert!(after(&mut health, 1, &counting(0), true) && after(&mut health, 9, &counting(1), true));
    let mut health = restarted(&health);
    assert!(after(&mut health, 1, &counting(1), false));
    assert!(!after(&mut health, 1, &counting(2), false));
    health.clear();
    assert!(after(&mut health, 1, &counting(2), false) && after(&mut health, 1, &clean(), false));
    assert!(!after(&mut health, 1, &counting(1), false));
}

#[test]
fn probation_counts_only_unbroken_idle_clean_time() {
    let mut health = healthy();
    health.on_xid(74);
    assert!(!after(&mut health, 2 * PROBATION, &clean(), true));
    assert!(!after(&mut health, PROBATION - 1, &clean(), false));
    health.on_xid(145);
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
        assert_eq!(health.state().utilisation, None);
    }
    assert!(after(&mut health, 1, &busy, false));
    assert_eq!(health.state().utilisation, Some(90));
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
        (ProcessOwner::Task, false, true),
        (ProcessOwner::Unknown, false, true),
        (ProcessOwner::Elsewhere, true, true),
        (ProcessOwner::MpsServer, false, false),
    ] {
        let is_stranger = |held| !after(&mut healthy(), 10, &running(origin), held);
        assert_eq!((is_stranger(true), is_stranger(false)), (when_held, when_idle), "{origin:?}");
    }
}

#[test]
fn a_process_that_is_exiting_is_no_stranger_but_one_from_the_start_is() {
    let (mut health, unknown) = (healthy(), running(ProcessOwner::Unknown));
    for _ in 0..3 {
        assert!(after(&mut health, 60, &unknown, true));
        assert!(after(&mut health, LINGER.as_secs() - 1, &unknown, false));
    }
    let mut health = new(GpuPolicy::default(), Xids::default());
    health.on_reading(Ok(unknown), false);
    assert!(health.fault().unwrap().contains("process 42"));
    assert!(!after(&mut health, 5, &Reading { processes: None, ..clean() }, false));
    assert!(after(&mut health, 1, &clean(), false));
}

#[test]
fn strangers_can_be_warned_of_or_allowed() {
    for (strangers, warnings) in [(Strangers::Warn, 1), (Strangers::Allow, 0)] {
        let mut health = with(strangers);
        assert!(after(&mut health, 10, &running(ProcessOwner::Elsewhere), false));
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
                0 => (health.on_xid(74), true),
                1 => (health.on_reading(Err("gone".into()), held), true),
                2 => {
                    let reading = Reading { uncorrectable_errors: Some(rng.u64(1..)), ..clean() };
                    (health.on_reading(Ok(reading), held), true)
                }
                3..10 => (health.on_reading(Ok(running(ProcessOwner::Unknown)), held), false),
                10..20 => (health.on_reading(Ok(clean()), held), false),
                _ => (health.pass(Duration::from_millis(rng.u64(..5000)), held), false),
            };
            assert!(!must_be_out.1 || health.fault().is_some(), "seed {seed}");
        }
        // A count of ECC errors that falls is a reset, after which an Xid is a further strike.
        let longest = PROBATION << health.xids().strikes.min(8);
        assert!(after(&mut health, longest + 5, &clean(), false), "seed {seed}");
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
    assert!(new(GpuPolicy::default(), xids).fault().unwrap().ends_with("for 10m"));
    for (xid, is_out) in [("119", true), ("63", false)] {
        std::fs::write(dir.path().join(FILE), text.replace("74", xid)).unwrap();
        let xids = Memory::read(dir.path(), "b").unwrap().xids["GPU-a"].clone();
        let mut health = new(GpuPolicy::default(), xids);
        assert_eq!(!after(&mut health, 1, &clean(), false), is_out);
        assert_eq!(!after(&mut health, 4 * PROBATION, &clean(), false), is_out);
    }
    let rebooted = Memory::read(dir.path(), "c").unwrap();
    assert!(rebooted.xids.is_empty() && rebooted.gpus.is_empty());
    for unusable in [&text[..40], &text.replace(":1,", ":2,")] {
        std::fs::write(dir.path().join(FILE), unusable).unwrap();
        assert!(Memory::read(dir.path(), "b").unwrap_err().to_string().contains("remove the file"));
    }
}
