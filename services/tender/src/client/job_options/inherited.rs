//! What a job takes from the process that submits it.

use std::collections::BTreeMap;

use nix::sys::stat::{self, Mode};

use crate::client::terminal::say;

pub async fn environment() -> BTreeMap<String, String> {
    let mut env = BTreeMap::new();
    for (name, value) in std::env::vars_os() {
        match (name.to_str(), value.to_str()) {
            (Some(name), _) if name.starts_with("NATS_") => {}
            (Some(name), Some(value)) => drop(env.insert(name.to_owned(), value.to_owned())),
            _ => {
                say(format!("the variable {name:?} is not UTF-8, so the job does not get it")).await
            }
        }
    }
    // Inside a job this is that job's default, which must not hold back a job with more CPUs.
    if env.get("OMP_NUM_THREADS") == env.get("TENDER_CPUS") {
        env.remove("OMP_NUM_THREADS");
    }
    env
}

/// If `path` starts with `~`, the home folder and the rest. No shell expands it in a job file, or
/// in `--output=~/log`.
pub fn split_home(path: &str) -> Option<(String, &str)> {
    let rest = path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'))?;
    Some((std::env::home_dir()?.into_os_string().into_string().ok()?, rest))
}

/// It can be read only by setting it.
pub fn umask() -> u32 {
    let own = stat::umask(Mode::S_IRWXG | Mode::S_IRWXO);
    stat::umask(own);
    own.bits()
}
