//! Lets a relay create a task's process as the launcher's child, without copying its own memory.
//!
//! That copy, and the page faults after it, cost more than all that a brief command does.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nix::errno::Errno;

use super::sys::{self, CLONE_INTO_CGROUP};

/// A new process that shares our memory may be killed at any instruction, also inside the allocator. It
/// clears this only while it is sure to change nothing.
static IS_MEMORY_IN_USE: AtomicBool = AtomicBool::new(false);

/// With `fs.suid_dumpable` at 1, a user may trace a process that has just become theirs, and could so
/// write to our memory.
pub(super) fn is_safe() -> bool {
    std::fs::read("/proc/sys/fs/suid_dumpable").is_ok_and(|it| !it.starts_with(b"1"))
}

/// Is told whether it was born in the cgroup. It must end in [`exec`] or [`exit`].
type Body<'a> = &'a dyn Fn(bool);

/// Returns the new process's pid once that has executed its command or given up. If it is killed
/// before, this process ends too, since its memory can no longer be trusted.
pub(super) fn start(cgroup: Option<BorrowedFd>, body: Body) -> Result<u32, Errno> {
    let flags = (libc::CLONE_PARENT | libc::CLONE_VFORK) as u64;
    let run = |number, arguments, in_cgroup| {
        IS_MEMORY_IN_USE.store(cfg!(target_arch = "x86_64"), SeqCst);
        // SAFETY: the arguments are those of a `clone` with no stack of its own, and we have one thread.
        let created = unsafe { clone(number, arguments, &|| body(in_cgroup)) };
        if IS_MEMORY_IN_USE.swap(false, SeqCst) && created.is_ok() {
            sys::exit_now(0);
        }
        created
    };
    if let Some(cgroup) = cgroup {
        // `struct clone_args`, in which a sibling names no exit signal.
        let (flags, cgroup) = (flags | SHARED | CLONE_INTO_CGROUP, cgroup.as_raw_fd() as u64);
        let args = [flags, 0, 0, 0, 0, 0, 0, 0, 0, 0, cgroup];
        match run(libc::SYS_clone3, [&raw const args as u64, size_of_val(&args) as u64], true) {
            Err(errno) if sys::lacks_clone3(errno) => {}
            other => return other,
        }
    }
    run(libc::SYS_clone, [flags | SHARED | libc::SIGCHLD as u64, 0], false)
}

const SHARED: u64 = if cfg!(target_arch = "x86_64") { libc::CLONE_VM as u64 } else { 0 };

/// As in `vfork`, the child goes on beneath the frames of its parent, which the kernel holds still.
#[cfg(target_arch = "x86_64")]
unsafe fn clone(number: libc::c_long, arguments: [u64; 2], body: &dyn Fn()) -> Result<u32, Errno> {
    extern "C" fn enter(body: &&dyn Fn()) -> ! {
        body();
        exit(126)
    }
    let result: i64;
    // SAFETY: the child never leaves this block, so it changes no frame of the parent's. Without
    // `nostack`, the stack is aligned for a call, and nothing lives beneath its top.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call {enter}",
            "2:",
            enter = sym enter,
            inlateout("rax") number => result,
            in("rdi") arguments[0],
            in("rsi") arguments[1],
            in("r12") &raw const body,
            out("rcx") _,
            out("r11") _,
        );
    }
    u32::try_from(result).map_err(|_| Errno::from_raw(-result as i32))
}

/// Elsewhere the child gets a copy of the memory.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn clone(number: libc::c_long, arguments: [u64; 2], body: &dyn Fn()) -> Result<u32, Errno> {
    // SAFETY: without CLONE_VM this is a plain fork.
    let pid = Errno::result(unsafe { libc::syscall(number, arguments[0], arguments[1]) })?;
    if pid == 0 {
        body();
        exit(126)
    }
    Ok(pid as u32)
}

/// For any process of a task, however it was created. It returns only why it failed.
pub(super) fn exec(program: &CStr, argv: &[CString], env: &[CString]) -> Errno {
    let pointers = |texts: &[CString]| -> Vec<_> {
        texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect()
    };
    let (argv, env) = (pointers(argv), pointers(env));
    let was_in_use = IS_MEMORY_IN_USE.swap(false, SeqCst);
    // SAFETY: both lists end in a null, and point to strings that outlive the call.
    unsafe { libc::execve(program.as_ptr(), argv.as_ptr(), env.as_ptr()) };
    IS_MEMORY_IN_USE.store(was_in_use, SeqCst);
    Errno::last()
}

pub(super) fn exit(code: i32) -> ! {
    IS_MEMORY_IN_USE.store(false, SeqCst);
    sys::exit_now(code)
}
