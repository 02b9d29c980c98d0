//! The cores' memory stays flat once their bounded histories are full.

#![allow(clippy::unwrap_used, clippy::panic, reason = "this is all test code")]

mod rig;

use bus_schema::FrameworkId;
use bus_schema::v1::Verb;
use serde_json::json;

use self::rig::Rig;

/// How much more is allocated after `work` than before.
fn growth(work: impl FnOnce()) -> i64 {
    allocation_counter::measure(work).bytes_current
}

#[test]
fn memory_is_flat_over_200_000_declines_and_revives() {
    let (mut rig, id) = (Rig::new(), "ann.picky".parse::<FrameworkId>().unwrap());
    rig.call(&id, Verb::Subscribe, &json!({})).unwrap();
    let mut call = |calls: u32| {
        for _ in 0..calls / 2 {
            rig.call(&id, Verb::Revive, &json!({})).unwrap();
            let offered = (0..1000).any(|_| {
                rig.pass(5);
                !rig.offers.is_empty()
            });
            assert!(offered, "`revive` brought no offer");
            let decline = json!({ "offers": std::mem::take(&mut rig.offers), "refuse_secs": 3600 });
            assert_eq!(rig.call(&id, Verb::Decline, &decline).unwrap(), json!({}));
        }
    };
    call(20_000);
    let grown = growth(|| call(200_000));
    assert!(grown < 100_000, "200,000 calls left {grown} more bytes allocated");
}

#[test]
fn memory_is_flat_over_100_000_finished_tasks() {
    let mut rig = Rig::new();
    rig.submit(125_000);
    let mut finish = |tasks: u64| {
        let finished = (0..100_000).any(|_| {
            rig.pass(1000);
            rig.finished >= tasks
        });
        assert!(finished, "only {} tasks have finished", rig.finished);
    };
    // An agent remembers its last 20,000 sandboxes, and its launches of the last 45 s, which are fewer.
    finish(24_000);
    let grown = growth(|| finish(124_000));
    assert!(grown < 400_000, "100,000 tasks left {grown} more bytes allocated");
}
