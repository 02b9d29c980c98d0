//! Idle GPUs, standstills and too much of a shared GPU's memory.

use bus_schema::task::TaskResult;
use bus_schema::v1::{Posture, TaskState};
use tender_host::process::Signs;

use super::*;
use crate::GpuState;
use crate::core::{Record, Vitals};

/// Task 1 runs, with so much of GPU `a`, which has 1,000 MiB.
fn running(share: u64) -> Rig {
    let mut settings = settings();
    settings.machine.gpus[0].mem_mib = Some(1000);
    let (mut rig, _) = Rig::unwelcomed(settings);
    rig.welcome();
    rig.launch(on_gpu(1, "a", share));
    rig.progress(1, Progress::Started);
    rig
}

fn read(rig: &mut Rig, state: GpuState) -> Seen {
    rig.feed(Input::Gpus(vec![state, GpuState::default()]))
}

fn at(percent: u8) -> GpuState {
    GpuState { utilisation: Some(percent), ..GpuState::default() }
}

fn said(rig: &mut Rig) -> TaskResult {
    rig.query(1).status().result
}

#[test]
fn only_long_pauses_count_as_idle_and_each_counts_whole() {
    let mut rig = running(500);
    for (percent, seconds, idle, in_all) in [
        (0, 29, None, None),
        (90, 100, None, None),
        (4, 40, Some(40), Some(20)),
        (4, 60, Some(100), Some(50)),
        (5, 100, None, Some(50)),
        (0, 30, Some(30), Some(65)),
    ] {
        read(&mut rig, at(percent));
        rig.pass(seconds);
        let result = said(&mut rig);
        assert_eq!(
            [result.idle_secs, result.gpu_idle_secs],
            [idle, in_all].map(|it| it.map(Seconds::new))
        );
        assert_eq!(rig.agent.gpu_use_with_idleness()[0].idle_secs, idle.unwrap_or(0) as u32);
    }
    rig.launch(on_gpu(2, "a", 500));
    assert_eq!(rig.agent.gpu_use_with_idleness()[0].idle_secs, 0);
    let ended = rig.end(1, Outcome::Exited(0)).status().result;
    assert_eq!((ended.gpu_idle_secs, ended.idle_secs), (Some(Seconds::new(65)), None));
}

#[test]
fn staging_is_not_idleness() {
    let mut rig = running(500);
    rig.launch(on_gpu(2, "a", 500));
    read(&mut rig, at(0));
    rig.pass(1200);
    rig.progress(2, Progress::Started);
    rig.pass(40);
    assert_eq!(rig.query(2).status().result.idle_secs, Some(Seconds::new(40)));
}

#[test]
fn a_gpu_with_no_reading_is_never_idle_and_a_long_idleness_is_seldom_told() {
    let mut rig = running(1000);
    read(&mut rig, GpuState::default());
    assert!(rig.pass(3600).statuses().is_empty());
    read(&mut rig, at(0));
    let in_a_day: usize = (0..86_400 / 5).map(|_| rig.pass(5).statuses().len()).sum();
    assert!((144..200).contains(&in_a_day), "{in_a_day}");
}

/// After a minute in which each ten seconds bring so much CPU time, output and I/O.
fn posture(gpu: GpuState, (cpu_ms, output, io): (u64, u64, u64), signs: Signs) -> Option<Posture> {
    let mut rig = running(1000);
    read(&mut rig, gpu);
    for step in 0..6 {
        let (cpu_time, signs) =
            (Seconds::from_millis(step * cpu_ms), Signs { io_bytes: step * io, ..signs });
        let vitals = Vitals { cpu_time, output_bytes: step * output, signs };
        rig.feed(Input::Vitals(vec![(id(1), Some(vitals))]));
        rig.pass(10);
    }
    let standstill = said(&mut rig).standstill;
    rig.feed(Input::Vitals(vec![(id(1), None)]));
    rig.pass(10);
    assert_eq!(said(&mut rig).standstill, None);
    standstill.inspect(|it| assert_eq!(it.secs, Seconds::new(50))).map(|it| it.posture)
}

#[test]
fn any_sign_of_work_rules_a_standstill_out() {
    let (spinning, plain) = (GpuState { is_spinning: true, ..at(100) }, Signs::default());
    let (stopped, blocked) =
        (Signs { any_stopped: true, ..plain }, Signs { any_blocked: true, ..plain });
    let (housekeeping, busy_cpu) = ((100, 0, 5000), (10_000, 0, 0));
    assert_eq!(posture(at(0), housekeeping, plain), Some(Posture::Asleep));
    assert_eq!(posture(at(0), housekeeping, blocked), Some(Posture::Blocked));
    assert_eq!(posture(spinning.clone(), busy_cpu, plain), Some(Posture::Spinning));
    assert_eq!(posture(spinning.clone(), busy_cpu, stopped), Some(Posture::Stopped));
    let (printing, saving) = ((0, 1, 0), (0, 0, 1 << 20));
    for (gpu, rates) in [
        (at(100), housekeeping),
        (GpuState::default(), housekeeping),
        (at(0), busy_cpu),
        (spinning.clone(), printing),
        (spinning, saving),
    ] {
        assert_eq!(posture(gpu, rates, stopped), None);
    }
}

#[test]
fn a_sharer_that_stays_above_its_part_is_warned_and_then_ended() {
    let using = |mib| GpuState { memory_by_launch: [(id(1).to_string(), mib)].into(), ..at(50) };
    let is_killed = |seen: Seen| seen.0.iter().any(|it| matches!(it, Effect::Kill { .. }));
    let mut whole = running(1000);
    read(&mut whole, using(2000));
    assert!(!is_killed(whole.pass(60)));

    for knew in [true, false] {
        let mut rig = running(250);
        let mut intent = rig.saved.records().next().cloned().unwrap();
        if let Record::Intent { knows_its_part, .. } = &mut intent {
            *knows_its_part &= knew;
        }
        rig.saved.apply(intent);
        rig.restart();
        rig.agent.settings.machine.gpus[0].mem_mib = Some(1000);
        rig.welcome();
        rig.progress(1, Progress::Started);
        read(&mut rig, using(251));
        assert_eq!(is_killed(rig.pass(20)), knew);
    }

    let mut rig = running(250);
    let numbers = "it uses 251 MiB of its GPU's memory, where its part is 250 MiB";
    for _ in 0..2 {
        assert!(read(&mut rig, using(251)).status().result.message.starts_with(numbers));
        assert!(!is_killed(rig.pass(19)));
        assert_eq!(read(&mut rig, using(250)).status().result.message, "");
    }
    read(&mut rig, using(251));
    assert!(is_killed(rig.pass(20)));
    let ended = rig.end(1, Outcome::Signaled(15)).status().result;
    assert_eq!((ended.state, ended.reason), (TaskState::Failed, Some(Reason::GpuMemory)));
    assert!(ended.message.starts_with(numbers));
}
