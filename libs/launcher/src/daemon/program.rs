//! Finds what is wrong with a program's file, since exec says only "no such file" of most flaws.

use std::ffi::OsStr;
use std::fs::OpenOptions;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use crate::Flaw;

const ELF: &[u8] = b"\x7fELF";
const PT_INTERP: usize = 3;
/// These pass over a CR among the arguments on the first line.
const TOLERANT_OF_CR: [&[u8]; 3] = [b"perl", b"ruby", b"env -S"];

/// The first bytes of a file that this user may execute. They are not on the heap, which a new
/// process may share with its relay.
pub(super) struct Head {
    bytes: [u8; 2048],
    length: usize,
}

impl Head {
    /// `None` also for a program that may be executed and not read.
    pub fn of(path: &Path) -> Option<Self> {
        access(path, AccessFlags::X_OK).ok()?;
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let mut file = OpenOptions::new().read(true).custom_flags(flags).open(path).ok()?;
        let mut bytes = [0; 2048];
        let length = file.read(&mut bytes).ok()?;
        Some(Self { bytes, length })
    }

    /// With `#!/usr/bin/env python` and a CR exec succeeds, and `env` then fails to find `python\r`.
    pub fn is_spoilt_by_cr(&self) -> bool {
        let has = |line: &[u8], word: &[u8]| line.windows(word.len()).any(|part| part == word);
        self.shebang().is_some_and(|line| {
            let is_tolerant = TOLERANT_OF_CR.iter().any(|word| has(line, word)) && has(line, b" -");
            line.ends_with(b"\r") && !is_tolerant
        })
    }

    /// Why exec failed in this way.
    pub fn flaw(&self, errno: Errno) -> Option<Flaw> {
        let bytes = &self.bytes[..self.length];
        let text = |name: &[u8]| OsStr::from_bytes(name).to_string_lossy().into_owned();
        let is_about_a_file = matches!(errno, Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES);
        match (self.shebang(), bytes.starts_with(ELF)) {
            (Some(line), _) if line.ends_with(b"\r") => Some(Flaw::CarriageReturn),
            (Some(line), _) if is_about_a_file || errno == Errno::ENOEXEC => {
                let first = line.split(u8::is_ascii_whitespace).find(|word| !word.is_empty());
                Some(first.map_or(Flaw::NoShebang, |it| Flaw::Interpreter { path: text(it) }))
            }
            (None, true) if is_about_a_file => Some(Flaw::Loader { path: loader(bytes).map(text) }),
            _ if errno != Errno::ENOEXEC => None,
            _ if [&b"\xef\xbb\xbf"[..], b"\xff\xfe", b"\xfe\xff"]
                .iter()
                .any(|mark| bytes.starts_with(mark)) =>
            {
                Some(Flaw::ByteOrderMark)
            }
            _ if bytes.contains(&0) => Some(Flaw::ForeignBinary),
            _ => Some(Flaw::NoShebang),
        }
    }

    fn shebang(&self) -> Option<&[u8]> {
        self.bytes[..self.length].strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()
    }
}

/// The dynamic loader that a 64-bit, little-endian ELF file names, if it does so this early.
fn loader(elf: &[u8]) -> Option<&[u8]> {
    let number = |at: usize, size: usize| {
        let bytes = elf.get(at..at.checked_add(size)?)?;
        Some(bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    };
    elf.get(4..6).filter(|format| *format == [2, 1])?;
    let (table, entry_size, entries) = (number(32, 8)?, number(54, 2)?, number(56, 2)?);
    let mut headers = (0..entries).map_while(|index| table.checked_add(index * entry_size));
    let header = headers.find(|&at| number(at, 4) == Some(PT_INTERP))?;
    elf.get(number(header + 8, 8)?..)?.split(|&byte| byte == 0).next()
}
