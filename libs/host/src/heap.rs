//! The memory allocator of the `tender` program.
//!
//! A server with tens of thousands of agents gets about a third more done with mimalloc and its huge
//! pages. They would cost every other command memory, and make the launcher slow to fork.

#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::OnceLock;

use mimalloc::MiMalloc;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

/// mimalloc in `tender server`, and the C library's allocator in any other command.
pub struct Heap;

/// Decided at the first allocation, and so without making one.
#[inline]
fn is_server() -> bool {
    static IS_SERVER: OnceLock<bool> = OnceLock::new();
    *IS_SERVER.get_or_init(|| {
        let mut line = [0; 512];
        let file = open(c"/proc/self/cmdline", OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty());
        // Either allocator serves, so a failure here costs only speed.
        let length = file.and_then(|file| nix::unistd::read(file, &mut line)).unwrap_or(0);
        line[..length].split(|&byte| byte == 0).nth(1) == Some(b"server")
    })
}

macro_rules! chosen {
    ($($call:tt)*) => {
        // SAFETY: the caller's promises are passed on as they were made.
        unsafe { if is_server() { MiMalloc.$($call)* } else { System.$($call)* } }
    };
}

// SAFETY: the choice never changes, so each block goes back to the allocator that it came from.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        chosen!(alloc(layout))
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        chosen!(alloc_zeroed(layout))
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        chosen!(realloc(block, layout, size))
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        chosen!(dealloc(block, layout))
    }
}
