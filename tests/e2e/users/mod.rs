//! A user acts only as that user.

mod agents;
mod init;
mod managing;
mod rights;
mod subjects;
mod tasks;
pub mod wire;

use serde_json::Value;

use crate::support::{Output, assert_contains};

#[track_caller]
fn assert_not_permitted(output: Output) {
    assert_ne!(output.code, 0, "{output:?}");
    assert_contains(&output.stderr, "not permitted");
}

#[track_caller]
fn assert_refused(reply: &Value) {
    assert_eq!(reply["error"]["code"], "not_permitted", "{reply}");
}
