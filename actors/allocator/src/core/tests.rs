//! Keeps the layers apart.

use std::fs;
use std::path::Path;

const LAYERS: [&str; 6] = ["state", "policy", "index", "outbox", "scheduler", "events"];

/// Without tests and comments.
fn code_under(path: &Path) -> String {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        return entries.map(|entry| code_under(&entry.unwrap().path())).collect();
    }
    if path.ends_with("tests.rs") {
        return String::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

#[test]
fn each_layer_imports_only_those_before_it() {
    let core = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/core");
    for (at, layer) in LAYERS.iter().enumerate() {
        let folder = core.join(layer);
        let code = code_under(&if folder.is_dir() { folder } else { folder.with_extension("rs") });
        assert!(
            !code.contains("super::super"),
            "{layer} should name other layers from crate::core"
        );
        for path in code.split("crate::").skip(1) {
            let allowed = |other: &&str| path.starts_with(&format!("core::{other}::"));
            assert!(LAYERS[..=at].iter().any(allowed), "{layer} imports crate::{path:.40}");
        }
    }
}

#[test]
fn no_policy_can_change_the_state() {
    let policies = code_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/core/policy"));
    assert!(policies.contains("&State") && !policies.contains("&mut State"));
}
