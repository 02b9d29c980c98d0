//! The system calls that nix lacks, or wraps too narrowly.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fmt::Display;
use std::io::{IoSlice, IoSliceMut, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;
use std::{fs, io, mem, ptr};

use bus_schema::v1::TerminalSize;
use nix::NixPath;
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use tender_host::error::During;
use tender_host::{HostError, process};

use crate::{Outcome, Usage};

pub(super) const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub(super) enum Fork {
    Parent { child: u32 },
    Child { in_cgroup: bool },
}

/// Forks, straight into a v2 cgroup where the kernel and any seccomp filter allow it.
///
/// The launcher checks at start-up that it has one thread, so the child may run ordinary code.
pub(super) fn fork_into(cgroup: Option<BorrowedFd>) -> Result<Fork, Errno> {
    let side = |pid, in_cgroup| match pid {
        0 => Fork::Child { in_cgroup },
        child => Fork::Parent { child },
    };
    if let Some(cgroup) = cgroup {
        // `struct clone_args`, of which we need the flags, the exit signal and the cgroup.
        let (signal, cgroup) = (libc::SIGCHLD as u64, cgroup.as_raw_fd() as u64);
        let args = [CLONE_INTO_CGROUP, 0, 0, 0, signal, 0, 0, 0, 0, 0, cgroup];
        // SAFETY: the arguments hold no pointer, and without CLONE_VM this is a plain fork.
        let pid = unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of_val(&args)) };
        match Errno::result(pid) {
            Ok(pid) => return Ok(side(pid as u32, true)),
            Err(errno) if lacks_clone3(errno) => {}
            Err(errno) => return Err(errno),
        }
    }
    // SAFETY: there is no other thread whose locks the child could inherit.
    Errno::result(unsafe { libc::fork() }).map(|pid| side(pid as u32, false))
}

/// Forks a process of the launcher's own, which keeps only these descriptors and exits after `work`.
pub(super) fn fork_helper(
    name: &CStr,
    kept: Vec<RawFd>,
    work: impl FnOnce() -> Result<(), HostError>,
) -> Result<u32, Errno> {
    if let Fork::Parent { child } = fork_into(None)? {
        return Ok(child);
    }
    let run = || {
        close_all_but(kept).during("close the launcher's descriptors")?;
        // So that whoever kills the launcher by its name spares the tasks' output.
        process::rename(name).unwrap_or_else(log);
        work()
    };
    // Not even a panic may return into the launcher's code.
    let outcome = catch_unwind(AssertUnwindSafe(|| run().map_err(log)));
    exit_now(if matches!(outcome, Ok(Ok(()))) { 0 } else { 1 })
}

/// From a helper to the launcher's log.
pub(super) fn log(problem: impl Display) {
    let line = format!("process {}: {problem}\n", std::process::id());
    // A task depends on us, so a log that fails, with nowhere left to say so, must not end us.
    match io::stderr().write_all(line.as_bytes()) {
        Ok(()) | Err(_) => {}
    }
}

/// A kernel before 5.7, or a container's seccomp filter.
pub(super) fn lacks_clone3(errno: Errno) -> bool {
    matches!(errno, Errno::ENOSYS | Errno::E2BIG | Errno::EINVAL | Errno::EPERM)
}

/// Closes every descriptor but the standard three and these. Whatever owned the others must never
/// be used or dropped.
pub(super) fn close_all_but(mut kept: Vec<RawFd>) -> io::Result<()> {
    kept.sort_unstable();
    let firsts = [3].into_iter().chain(kept.iter().map(|fd| fd + 1));
    let lasts = kept.iter().map(|fd| fd - 1).chain([RawFd::MAX]);
    // SAFETY: this touches no memory, and every caller abandons the descriptors' owners.
    let close = |first: RawFd, last: RawFd| unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } == 0;
    if firsts.zip(lasts).all(|(first, last)| first > last || close(first, last)) {
        return Ok(());
    }
    // A kernel before 5.9, or a seccomp filter.
    let names = fs::read_dir("/proc/self/fd")?.map(|entry| Ok(entry?.file_name()));
    for name in names.collect::<io::Result<Vec<_>>>()? {
        let fd: RawFd = name.to_string_lossy().parse().map_err(io::Error::other)?;
        let unwanted = fd > 2 && !kept.contains(&fd);
        // SAFETY: as above. The listing's own descriptor is closed already, which gives EBADF.
        if unwanted && unsafe { libc::close(fd) } != 0 && Errno::last() != Errno::EBADF {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

/// Makes `target` a copy of `source` that stays open in an exec. Whatever owned `target` must never be
/// used or dropped.
pub(super) fn copy_over(source: BorrowedFd, target: RawFd) -> Result<(), Errno> {
    // SAFETY: this touches no memory, and the caller abandons the descriptor's owner.
    Errno::result(unsafe { libc::dup2(source.as_raw_fd(), target) }).map(drop)
}

/// Holds a descriptor of at least this number, for children to [`copy_over`].
pub(super) fn reserve_descriptor(least: RawFd) -> Result<OwnedFd, Errno> {
    // SAFETY: this returns a new descriptor, which nobody else owns.
    unsafe {
        let copy = libc::fcntl(libc::STDERR_FILENO, libc::F_DUPFD_CLOEXEC, least);
        Errno::result(copy).map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

/// Sends one message with copies of these descriptors, and never blocks. It is an error if a stream
/// takes only a part.
pub(super) fn send_with(socket: BorrowedFd, bytes: &[u8], fds: &[RawFd]) -> Result<(), Errno> {
    let (parts, rights) = ([IoSlice::new(bytes)], [ControlMessage::ScmRights(fds)]);
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    let sent = sendmsg::<()>(socket.as_raw_fd(), &parts, &rights, flags, None)?;
    if sent == bytes.len() { Ok(()) } else { Err(Errno::EMSGSIZE) }
}

/// Takes one message, and returns its length and up to eight descriptors.
pub(super) fn receive_with(
    socket: BorrowedFd,
    buffer: &mut [u8],
    flags: MsgFlags,
) -> Result<(usize, Vec<OwnedFd>), Errno> {
    let (mut bytes, mut rights) = ([IoSliceMut::new(buffer)], nix::cmsg_space!([RawFd; 8]));
    let flags = flags | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut bytes, Some(&mut rights), flags)?;
    let mut owned = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(fds) = control {
            // SAFETY: the kernel has just made these for us, so nobody else owns them.
            owned.extend(fds.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }));
        }
    }
    Ok((message.bytes, owned))
}

/// The kernel tells the terminal's foreground processes with SIGWINCH.
pub(super) fn resize_terminal(terminal: BorrowedFd, size: TerminalSize) -> Result<(), Errno> {
    let size =
        libc::winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this ioctl only reads a `winsize`, which outlives the call.
    Errno::result(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) }).map(drop)
}

/// Makes stdin the controlling terminal of the session that this process leads.
pub(super) fn take_terminal() -> Result<(), Errno> {
    // SAFETY: this ioctl takes only a number.
    Errno::result(unsafe { libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY, 0) }).map(drop)
}

/// Goes around libc, which will not touch the two signals that `posix_spawn` leaves ignored.
pub(super) fn default_signal_actions() -> Result<(), Errno> {
    let default_action = [0_u64; 4];
    for signal in (1..=64).filter(|&signal| signal != libc::SIGKILL && signal != libc::SIGSTOP) {
        let (new, old, mask_bytes) = (default_action.as_ptr(), ptr::null_mut::<u64>(), 8_usize);
        // SAFETY: all zeroes is SIG_DFL with no flags, and is as large as the kernel's struct.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, new, old, mask_bytes)
        })?;
    }
    Ok(())
}

pub(super) fn clear_ambient_capabilities() -> Result<(), Errno> {
    let clear = libc::PR_CAP_AMBIENT_CLEAR_ALL as libc::c_ulong;
    // SAFETY: this prctl takes only numbers.
    Errno::result(unsafe { libc::prctl(libc::PR_CAP_AMBIENT, clear, 0_u64, 0_u64, 0_u64) })
        .map(drop)
}

/// Whether it has an ACL, or any other extended attribute but a security module's label.
pub(super) fn has_attributes(path: &Path) -> Result<bool, Errno> {
    let mut names = [0_u8; 1024];
    // SAFETY: the path and the buffer outlive the call, which is told the buffer's length.
    let list = |path: &CStr| unsafe {
        libc::llistxattr(path.as_ptr(), names.as_mut_ptr().cast(), names.len())
    };
    let length = match Errno::result(path.with_nix_path(list)?) {
        Err(Errno::ENOTSUP) => 0,
        other => other? as usize,
    };
    let mut names = names[..length].split(|&byte| byte == 0);
    Ok(names.any(|name| !name.is_empty() && !name.starts_with(b"security.")))
}

/// Ends a child without running the launcher's destructors or exit handlers.
pub(super) fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(code) }
}

pub(super) struct Reaped {
    pub pid: u32,
    pub outcome: Outcome,
    /// Covers only the process and the children that it waited for.
    pub usage: Usage,
}

/// Whether this is a child of ours, alive or not, that we have yet to reap.
pub(super) fn is_unreaped(pid: u32) -> Result<bool, Errno> {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: all zeroes is a valid `siginfo_t`, and it outlives the call.
    match Errno::result(unsafe { libc::waitid(libc::P_PID, pid, &mut mem::zeroed(), flags) }) {
        Err(Errno::ECHILD) => Ok(false),
        other => other.map(|_| true),
    }
}

/// Reaps one child, if any has ended. nix would lose the status of a real-time signal.
pub(super) fn reap() -> Result<Option<Reaped>, Errno> {
    let mut status = 0;
    // SAFETY: all zeroes is a valid `rusage`.
    let mut used: libc::rusage = unsafe { mem::zeroed() };
    // SAFETY: both pointers are to live values of the right types.
    let pid = match Errno::result(unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut used) })
    {
        Ok(0) | Err(Errno::ECHILD) => return Ok(None),
        other => other? as u32,
    };
    let outcome = match libc::WIFEXITED(status) {
        true => Outcome::Exited { code: libc::WEXITSTATUS(status) },
        false => Outcome::Signaled { signal: libc::WTERMSIG(status) },
    };
    let time = |t: libc::timeval| Duration::new(t.tv_sec as u64, t.tv_usec as u32 * 1000);
    let usage = Usage {
        peak_memory_bytes: Some(used.ru_maxrss as u64 * 1024),
        cpu_time: Some(time(used.ru_utime) + time(used.ru_stime)),
        ..Usage::default()
    };
    Ok(Some(Reaped { pid, outcome, usage }))
}
