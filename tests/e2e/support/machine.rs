//! What the tests need from the machine that they run on.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use tempfile::TempDir;
use tender_host::cgroup::Isolation;
use tender_launcher as launcher;

use super::{Output, cannot_run};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// A temporary folder that tasks of other users can pass through.
pub fn scratch() -> TempDir {
    let folder = tempfile::Builder::new().prefix("tender-e2e-").tempdir().unwrap();
    fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    folder
}

/// A folder for `LD_LIBRARY_PATH` that holds the stand-in for NVML.
pub fn nvml_stand_in() -> &'static Path {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    FOLDER.get_or_init(|| {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("e2e-nvml");
        fs::create_dir_all(&folder).unwrap();
        // Another run of the tests may be loading the library just now.
        let draft = folder.join(format!("draft-{}", std::process::id()));
        let source = repository().join("tests/nvml-stand-in/nvml.c");
        Output::of(Command::new("cc").args(["-shared", "-fPIC", "-o"]).arg(&draft).arg(source))
            .success();
        fs::rename(draft, folder.join("libnvidia-ml.so.1")).unwrap();
        folder
    })
}

/// Whether tasks get cgroups here. If not, it has said that the test cannot run.
#[track_caller]
pub fn can_isolate() -> bool {
    // On pure cgroup v2 a cluster needs a cgroup to itself, which only systemd can give it.
    let shares_cgroup = Path::new("/sys/fs/cgroup/cgroup.controllers").exists()
        && !Path::new("/run/systemd/system").exists();
    let can = nix::unistd::geteuid().is_root() && !shares_cgroup;
    if !can {
        cannot_run("it needs root, and on pure cgroup v2 also systemd");
    }
    can
}

/// The cgroups that hold the tasks of the agent in this folder. There are none if it cannot isolate.
pub fn cgroup_roots(agent_dir: &Path) -> Vec<PathBuf> {
    match launcher::connect(agent_dir).unwrap().expect("no launcher runs").snapshot.isolation {
        Isolation::Enforced { roots, .. } => roots,
        Isolation::Unisolated { .. } => Vec::new(),
    }
}

/// A zombie is not: whether anything collects it is up to the machine's init.
pub fn is_alive(pid: impl std::fmt::Display) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit_once(") ").is_some_and(|(_, fields)| !fields.starts_with(['Z', 'X']))
}
