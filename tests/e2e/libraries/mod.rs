//! The Rust and Python libraries, and their example frameworks.

mod driver;
mod examples;
mod python;

use std::path::Path;
use std::process::Command;

pub use python::python_with;

/// Cargo, without what the Cargo that runs this test has set: build scripts watch those variables.
pub fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if ["CARGO_PKG_", "CARGO_MANIFEST_", "OUT_DIR"].iter().any(|it| text.starts_with(it)) {
            command.env_remove(name);
        }
    }
    command
}

/// Where the binary under test and its dependencies were built.
pub fn target_dir() -> &'static Path {
    Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap()
}

/// The stdout of a command that must succeed, and may take as long as a build does.
#[track_caller]
pub fn complete(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}\n{stderr}");
    stdout.into_owned()
}
