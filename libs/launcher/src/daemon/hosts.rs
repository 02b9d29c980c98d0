//! The `/etc/hosts` of a gang's member.
//!
//! Debian and Ubuntu let a machine's own name stand for 127.0.1.1. The scripts for torchrun and Ray look
//! that name up, and tell the other members what they found.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;

use nix::mount::{MsFlags, mount};
use tender_host::HostError;
use tender_host::error::{During, if_present};

use super::namespace::SHM;

pub(super) const PATH: &str = "/etc/hosts";
const ACTION: &str = "give the machine's name its address in the task's /etc/hosts";

pub(super) fn with_address(table: &[u8], address: Ipv4Addr) -> Vec<u8> {
    let mend = |line: &[u8]| match line.strip_prefix(b"127.0.1.1") {
        Some(names @ [b' ' | b'\t', ..]) => [address.to_string().as_bytes(), names].concat(),
        _ => line.into(),
    };
    table.split_inclusive(|&byte| byte == b'\n').flat_map(mend).collect()
}

/// Call it in the task's mount namespace, once that has its `/dev/shm`.
pub(super) fn cover(address: Ipv4Addr) -> Result<(), HostError> {
    let table = if_present(fs::read(PATH).during(ACTION))?.unwrap_or_default();
    let mended = with_address(&table, address);
    if mended == table {
        return Ok(());
    }
    let path = format!("{SHM}/.hosts-{}", std::process::id());
    let mut file = File::create_new(&path).during(ACTION)?;
    file.write_all(&mended)
        .and(file.set_permissions(Permissions::from_mode(0o644)))
        .during(ACTION)?;
    let (source, none) = (format!("/proc/self/fd/{}", file.as_raw_fd()), None::<&str>);
    mount(Some(&*source), PATH, none, MsFlags::MS_BIND, none).during(ACTION)?;
    fs::remove_file(path).during(ACTION)
}
