//! `/dev/nvidia-uvm`, without which CUDA cannot start. CUDA makes it on first use through a setuid
//! helper, which a confined task cannot run.

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::nodes;
use crate::HostError;
use crate::error::During;

/// By minor.
const NODES: [&str; 2] = ["/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"];
const HELPER: &str = "nvidia-modprobe";
const RETRY_DELAY: Duration = Duration::from_secs(5);

/// Why CUDA cannot start for the lack of it. A GPU that has no node of its own here is not judged.
pub(super) fn obstacle(gpu_minor: u32) -> Option<String> {
    if !Path::new(&nodes::path_of(gpu_minor)).exists() {
        return None;
    }
    let problem = match nodes::uvm_major() {
        Ok(Some(major)) => nodes::problem_with(NODES[0], major, 0)?,
        Ok(None) => "the nvidia-uvm module is not loaded".into(),
        Err(error) => error.to_string(),
    };
    Some(format!(
        "CUDA cannot start without nvidia-uvm ({problem}); run `{HELPER} -u -c 0` as root"
    ))
}

/// Makes it if it is missing. The threads of all GPUs share one attempt, and its outcome.
pub(super) fn provide(gpu_minor: u32) -> Result<(), HostError> {
    static LAST: Mutex<Option<(Instant, Result<(), HostError>)>> = Mutex::new(None);
    if obstacle(gpu_minor).is_none() {
        return Ok(());
    }
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    last.take_if(|(at, _)| at.elapsed() >= RETRY_DELAY);
    last.get_or_insert_with(|| (Instant::now(), make())).1.clone()
}

fn make() -> Result<(), HostError> {
    let helped = run_helper();
    // A container often has the module but not the helper.
    match nodes::uvm_major()? {
        // Open to all, as the driver makes them.
        Some(major) => (0..)
            .zip(NODES)
            .try_for_each(|(minor, path)| nodes::make(path.as_ref(), major, minor, 0o666)),
        None => helped,
    }
}

fn run_helper() -> Result<(), HostError> {
    let action = "run nvidia-modprobe";
    let mut helper = Command::new(HELPER);
    let output = helper.args(["-u", "-c", "0"]).stdin(Stdio::null()).output().during(action)?;
    if output.status.success() {
        return Ok(());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(HostError::new(action, format!("{} {:.200}", output.status, said.trim())))
}
