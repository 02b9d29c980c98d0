//! The store's records and the headers of messages, damaged.

use bus_schema::internal::RoleTable;
use tender_damage::Damage;

use crate::{lease, store, trace};

#[test]
fn stored_records() {
    let roles = r#"{"format": 1, "record": {"revision": 4, "roles": {"lab/a": {"weight": 2,
        "limit": {"gpus": 8, "mem_mib": 1024}, "guarantee": {"cpus": 1.5}}}}}"#;
    Damage::default().bytes(&[roles], |it| store::decode::<RoleTable>("roles", it).is_ok());
    let claim = r#"{"format": 1, "record": {"epoch": 3, "holder": 77, "released": false}}"#;
    Damage::default().bytes(&[claim], |it| store::decode::<lease::LeaseClaim>("lease", it).is_ok());
}

#[test]
fn a_traceparent() {
    let sample = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    Damage::default().text(&[sample], |text| {
        let passed_on = trace::Context::parse(text).map(|context| context.to_string());
        passed_on.inspect(|header| assert_eq!(header.len(), sample.len())).is_some()
    });
}
