//! The container's `config.json`, as the OCI runtime specification has it.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};
use serde_json::{Value, json};
use tender_host::HostError;
use tender_host::error::{Action, Concern, During, if_present};
use tender_host::gpu::nodes::{self, CONTROL_MINOR, NVIDIA_MAJOR};

use super::ContainerPlan;
use crate::daemon::namespace::{SHM, SharedMemory, shm_size};

pub(super) const ACTION: Action = Concern::Container.action("describe the container");

pub(super) fn write(
    entrance: &ContainerPlan,
    shared_memory: &SharedMemory,
    bundle: &Path,
    is_terminal: bool,
) -> Result<(), HostError> {
    let special = |path: &str, kind: &str, options: &[&str]| json!({"destination": path, "type": kind, "source": kind, "options": options});
    let bind = |target: &Path, source: &Path| {
        let (target, source) = (target.to_string_lossy(), source.to_string_lossy());
        json!({"destination": target, "type": "bind", "source": source, "options": ["rbind", "ro", "nosuid"]})
    };
    let shm = match shared_memory {
        SharedMemory::Own { mem_mib } => {
            special(SHM, "tmpfs", &["nosuid", "nodev", "mode=1777", &shm_size(*mem_mib)])
        }
        SharedMemory::Neighbours(link) => {
            let source = fs::read_link(link).during_at(ACTION, link)?;
            json!({"destination": SHM, "type": "bind", "source": source.to_string_lossy(), "options": ["bind"]})
        }
    };
    let mut mounts = vec![
        special("/proc", "proc", &["nosuid", "nodev", "noexec"]),
        special("/dev", "tmpfs", &["nosuid", "mode=755", "size=1m"]),
        special(
            "/dev/pts",
            "devpts",
            &["nosuid", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"],
        ),
        shm,
        bind("/sys".as_ref(), "/sys".as_ref()),
    ];
    if is_terminal {
        // It is not in the container's /dev/pts, and `ttyname` looks in /dev next.
        let terminal = fs::read_link("/proc/self/fd/0").during(ACTION)?;
        mounts.push(bind("/dev/console".as_ref(), &terminal));
    }
    mounts
        .extend(entrance.container.host_files.iter().map(|(target, source)| bind(target, source)));

    let config = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        // It is never started, but must name a program that is there in any image.
        "process": {"args": ["/proc/self/exe"], "cwd": "/", "noNewPrivileges": true, "user": {"uid": 0, "gid": 0}},
        "mounts": mounts,
        "linux": {"namespaces": [{"type": "mount"}], "devices": devices(entrance)?},
    });
    let path = bundle.join("config.json");
    fs::write(&path, config.to_string()).during_at(ACTION, &path)
}

/// Nodes for what the cgroup allows, beside the usual ones that the runtime adds.
fn devices(entrance: &ContainerPlan) -> Result<Vec<Value>, HostError> {
    let mut devices = Vec::new();
    let mut add = |path: &Path, (major, minor): (u64, u64), (mode, uid, gid): (u32, u32, u32)| {
        devices.push(json!({
            "path": path.to_string_lossy(), "type": "c", "major": major, "minor": minor,
            "fileMode": mode & 0o777, "uid": uid, "gid": gid,
        }));
    };
    let access = |node: &fs::Metadata| (node.mode(), node.uid(), node.gid());
    for (major, minor) in nodes::needed_for(&entrance.gpu_minors)? {
        let path = PathBuf::from(match (major, minor) {
            (NVIDIA_MAJOR, CONTROL_MINOR) => "/dev/nvidiactl".into(),
            (NVIDIA_MAJOR, _) => format!("/dev/nvidia{minor}"),
            (_, 0) => "/dev/nvidia-uvm".into(),
            _ => "/dev/nvidia-uvm-tools".into(),
        });
        // The driver makes a missing node on first use, open to all.
        let node = if_present(fs::metadata(&path).during_at(ACTION, &path))?;
        add(&path, (major.into(), minor.into()), node.as_ref().map_or((0o666, 0, 0), access));
    }
    for extra in &entrance.extra_devices {
        let paths = match extra.is_dir() {
            true => fs::read_dir(extra).and_then(|all| all.map(|it| Ok(it?.path())).collect()),
            false => Ok(vec![extra.clone()]),
        };
        for path in paths.during_at(ACTION, extra)? {
            let node = if_present(fs::metadata(&path).during_at(ACTION, &path))?;
            if let Some(node) = node.filter(|node| node.file_type().is_char_device()) {
                add(&path, (major(node.rdev()), minor(node.rdev())), access(&node));
            }
        }
    }
    Ok(devices)
}
