//! The cgroup v2 device filter, over `bpf(2)`.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

use super::devices::Rule;

const BPF_PROG_LOAD: i32 = 5;
const BPF_PROG_ATTACH: i32 = 8;
const BPF_PROG_QUERY: i32 = 16;
const BPF_PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const BPF_CGROUP_DEVICE: u32 = 6;
/// A filter that a task's container runtime adds beneath ours can only deny more.
const BPF_F_ALLOW_MULTI: u32 = 2;
const BPF_DEVCG_DEV_CHAR: u32 = 2;

const LOAD_U32: u8 = 0x61;
const AND: u8 = 0x57;
const MOVE: u8 = 0xb7;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const KIND: u8 = 2;
const MAJOR: u8 = 3;
const MINOR: u8 = 4;

#[repr(C)]
struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: u32,
}

fn instruction(opcode: u8, target: u8, source: u8, offset: i16, immediate: u32) -> Instruction {
    let little = cfg!(target_endian = "little");
    let registers = if little { source << 4 | target } else { target << 4 | source };
    Instruction { opcode, registers, offset, immediate }
}

fn verdict(allow: bool) -> [Instruction; 2] {
    [instruction(MOVE, RESULT, 0, 0, allow.into()), instruction(EXIT, 0, 0, 0, 0)]
}

/// The context is a `bpf_cgroup_dev_ctx`: the access and kind of device, the major, the minor.
fn compile(rules: &[Rule]) -> Vec<Instruction> {
    let mut program = vec![
        instruction(LOAD_U32, KIND, CONTEXT, 0, 0),
        instruction(AND, KIND, 0, 0, 0xffff),
        instruction(LOAD_U32, MAJOR, CONTEXT, 4, 0),
        instruction(LOAD_U32, MINOR, CONTEXT, 8, 0),
        instruction(SKIP_IF_EQUAL, KIND, 0, 2, BPF_DEVCG_DEV_CHAR),
    ];
    program.extend(verdict(false));
    for rule in rules {
        let rest_of_rule = if rule.minor.is_some() { 3 } else { 2 };
        program.push(instruction(SKIP_UNLESS_EQUAL, MAJOR, 0, rest_of_rule, rule.major));
        program.extend(rule.minor.map(|minor| instruction(SKIP_UNLESS_EQUAL, MINOR, 0, 2, minor)));
        program.extend(verdict(true));
    }
    program.extend(verdict(false));
    program
}

pub(super) fn load(rules: &[Rule]) -> Result<OwnedFd, Errno> {
    #[repr(C)]
    struct Load {
        kind: u32,
        length: u32,
        instructions: u64,
        license: u64,
    }
    let program = compile(rules);
    let mut request = Load {
        kind: BPF_PROG_TYPE_CGROUP_DEVICE,
        length: program.len() as u32,
        instructions: program.as_ptr() as u64,
        license: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: both pointers outlive the call, which returns a new descriptor that nobody else owns.
    unsafe { bpf(BPF_PROG_LOAD, &mut request).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub(super) fn attach(cgroup: BorrowedFd, program: BorrowedFd) -> Result<(), Errno> {
    let (cgroup, program) = (cgroup.as_raw_fd() as u32, program.as_raw_fd() as u32);
    let mut request = [cgroup, program, BPF_CGROUP_DEVICE, BPF_F_ALLOW_MULTI];
    // SAFETY: the request holds no pointer, and the kernel only reads it.
    unsafe { bpf(BPF_PROG_ATTACH, &mut request) }.map(drop)
}

pub(super) fn count_attached(cgroup: BorrowedFd) -> Result<u32, Errno> {
    const COUNT_FIELD: usize = 6;
    // Newer kernels write to later fields whatever size they are given, so leave room.
    let mut request = [0; 32];
    request[..2].copy_from_slice(&[cgroup.as_raw_fd() as u32, BPF_CGROUP_DEVICE]);
    // SAFETY: every pointer in the request is null, and it is larger than the kernel's.
    unsafe { bpf(BPF_PROG_QUERY, &mut request) }?;
    Ok(request[COUNT_FIELD])
}

/// # Safety
/// `request` must be the `bpf_attr` that `command` expects, and any pointers in it valid.
unsafe fn bpf<T>(command: i32, request: &mut T) -> Result<i32, Errno> {
    // SAFETY: the caller's promise.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, request as *mut T, size_of::<T>()) };
    Errno::result(result).map(|result| result as i32)
}
