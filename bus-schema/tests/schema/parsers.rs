//! Every text parser of this crate, fed damaged text.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use bus_schema::internal::{LaunchId, OfferId, parse_proxy_subject};
use bus_schema::limits::MAX_ARRAY_TASKS;
use bus_schema::v1::{JobId, Reason, Signal};
use bus_schema::*;
use tender_damage::Damage;

/// What is taken must mean the same when it is written out again, and a refusal must be short.
#[track_caller]
fn check<T: FromStr<Err: Display> + Display + PartialEq + Debug>(damage: Damage, samples: &[&str]) {
    damage.text(samples, |text| match text.parse::<T>() {
        Ok(value) => {
            assert_eq!(value.to_string().parse::<T>().ok(), Some(value));
            true
        }
        Err(error) => {
            assert!(error.to_string().len() < 4096);
            false
        }
    });
}

#[test]
fn names_and_ids() {
    let damage = Damage::default();
    check::<AgentName>(damage, &["gpu-1"]);
    check::<UserName>(damage, &["ada_2"]);
    check::<FrameworkName>(damage, &["sweep-3"]);
    check::<FrameworkId>(damage, &["ada.sweep-3"]);
    check::<RoleName>(damage, &["lab/vision/2"]);
    check::<TaskId>(damage, &["job-4.17"]);
    check::<WantId>(damage, &["want 1"]);
    check::<JobId>(damage, &["42"]);
    check::<OfferId>(damage, &["19b-0-4"]);
    check::<LaunchId>(damage, &["19b-0-4-7"]);
    check::<Reason>(damage, &["exit_code"]);
}

#[test]
fn quantities_specs_constraints_and_signals() {
    let damage = Damage::default();
    check::<Milli>(damage, &["1.5", "12"]);
    check::<ResourceSpec>(damage, &["cpus=3.5,mem=64G,disk=1T,gpus=2,ports=9,custom.seat=4"]);
    check::<Constraint>(damage, &["rack==a1|b2", "gpu.model != h100"]);
    check::<Signal>(damage, &["SIGUSR1", "10"]);
    damage.text(&["64GiB", "1.5 T", "512m"], |text| parse_mib(text).map(format_mib).is_ok());
}

#[test]
fn indexes() {
    // Ranges that overlap are merged index by index, in a list that may double as it grows.
    let damage = Damage::allowing(16 * MAX_ARRAY_TASKS).seeds(300);
    check::<Indexes>(damage, &["1-100,7,200-300:10"]);
    check::<Array>(damage, &["0-30:10,44%5"]);
}

#[test]
fn subjects() {
    let (damage, ada) = (Damage::default(), "ada".parse().unwrap());
    damage.text(&["tender.v1.call.ada.sweep.accept"], |it| subject::parse_call(it).is_ok());
    damage.text(&["tender.v1.api.ada.job.list"], |it| subject::parse_caller(it).is_ok());
    damage.text(&["tender.v1.api.ada.attach.gpu-1.read"], |it| {
        subject::is_attach_request(it) & subject::parse_attach(it).is_ok()
    });
    damage.text(&["_INBOX_ada.x1.2"], |it| subject::is_inbox_of(it, &ada));
    damage.text(&["tender.internal.proxy.ada.sweep.other"], |it| parse_proxy_subject(it).is_some());
}
