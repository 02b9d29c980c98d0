//! Creating a process without copying our memory, which is most of what a fork costs.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fs, ptr};

use nix::errno::Errno;

use super::sys::{CLONE_INTO_CGROUP, lacks_clone3};

/// Whether a child may share our memory. Once it has another user's id, only the kernel's refusal to
/// let it be traced keeps that user from our memory, and one setting for debugging lifts that.
pub(super) fn is_usable(switches_user: bool) -> bool {
    let is_untraceable =
        || matches!(fs::read("/proc/sys/fs/suid_dumpable").as_deref(), Ok(b"0\n" | b"2\n"));
    cfg!(target_arch = "x86_64") && (!switches_user || is_untraceable())
}

/// Runs `child` in a new child of our parent, and returns its pid once it has called exec or ended.
/// `child` is told whether it was born in `cgroup`, and must do one of those.
///
/// It runs in our memory. Unless it got as far as exec it may have been killed in the middle of
/// anything, and the caller must exit without touching the heap.
pub(super) fn sibling(cgroup: Option<BorrowedFd>, child: &dyn Fn(bool)) -> Result<u32, Errno> {
    let flags = (libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PARENT) as u64;
    if let Some(cgroup) = cgroup {
        // `struct clone_args`. A sibling takes our exit signal, and may not name one.
        let args =
            [flags | CLONE_INTO_CGROUP, 0, 0, 0, 0, 0, 0, 0, 0, 0, cgroup.as_raw_fd() as u64];
        let size = size_of_val(&args) as u64;
        // SAFETY: the flags are those required, and the arguments name no stack.
        match unsafe { clone(libc::SYS_clone3, args.as_ptr() as u64, size, &|| child(true)) } {
            Err(errno) if lacks_clone3(errno) => {}
            result => return result,
        }
    }
    // SAFETY: as above.
    unsafe { clone(libc::SYS_clone, flags | libc::SIGCHLD as u64, 0, &|| child(false)) }
}

/// # Safety
/// The system call must be a clone with `CLONE_VM` and `CLONE_VFORK`, and with no new stack.
#[cfg(target_arch = "x86_64")]
unsafe fn clone(call: i64, first: u64, second: u64, child: &dyn Fn()) -> Result<u32, Errno> {
    extern "C" fn enter(child: &&dyn Fn()) -> ! {
        child();
        super::sys::exit_now(126)
    }
    let result: i64;
    // SAFETY: we have one thread, and it sleeps while the child runs. The child never leaves this
    // block, so to our side it is a call: it uses only the stack beneath ours, which is aligned.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call r13",
            "2:",
            inlateout("rax") call => result,
            in("rdi") first,
            in("rsi") second,
            in("r12") &raw const child,
            in("r13") enter as extern "C" fn(&&dyn Fn()) -> !,
            clobber_abi("C"),
        );
    }
    u32::try_from(result).map_err(|_| Errno::from_raw(-result as i32))
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn clone(_: i64, _: u64, _: u64, _: &dyn Fn()) -> Result<u32, Errno> {
    Err(Errno::ENOSYS)
}

/// The arguments of exec, made beforehand, since what a child allocates and holds at exec is lost.
pub(super) struct ExecArguments<'a> {
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    strings: PhantomData<&'a CStr>,
}

impl<'a> ExecArguments<'a> {
    pub fn new(argv: &'a [CString], env: &'a [CString]) -> Self {
        let list =
            |all: &[CString]| all.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect();
        Self { argv: list(argv), env: list(env), strings: PhantomData }
    }

    /// Returns only if it fails.
    pub fn exec(&self, program: &CStr) -> Errno {
        // SAFETY: both lists end in null, and their strings outlive `self`.
        unsafe { libc::execve(program.as_ptr(), self.argv.as_ptr(), self.env.as_ptr()) };
        Errno::last()
    }
}
