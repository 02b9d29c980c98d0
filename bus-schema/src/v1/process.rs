//! Settings of a task's process that tasks and jobs share.

mod image;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::logs::{from_base64, to_base64};
use crate::{ParseError, Seconds, quote};
pub use image::*;

message! {
    /// A signal to a task, once, shortly before its time limit. It goes only to the processes that
    /// handle it.
    pub struct Warning {
        signal: Signal,
        before_secs: Seconds,
        ;
        /// All of the task's processes if left out.
        to: Option<Recipients>,
    }
}

/// Which of a task's processes a signal is for: the one that runs its command, or those of its steps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Recipients {
    Command,
    Steps,
}

message! {
    /// A file that the command names, as it was when it was submitted. The task sees this in its
    /// place, or is given a copy if the file has gone.
    pub struct Script {
        /// As a word of the command has it.
        path: String,
        #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
        text: Vec<u8>,
        /// Its permissions, up to 0o777.
        mode: u32,
        ;
    }
}

message! {
    #[derive(Copy, Eq)]
    pub struct TerminalSize { rows: u16, columns: u16, ; }
}

message! {
    /// Soft limits as `ulimit -S` sets them, where 18446744073709551615 is no limit. One above
    /// the usual (1024 files, an 8 MiB stack, no core) is the task's, up to the agent's hard limit.
    /// Any other, and `processes`, only ever raises the task's own.
    #[derive(Copy, Default, Eq)]
    pub struct SoftLimits {
        ;
        open_files: Option<u64>,
        processes: Option<u64>,
        stack_bytes: Option<u64>,
        core_bytes: Option<u64>,
    }
}

/// Linux's signals on x86-64 and ARM, from 1 up.
const SIGNAL_NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

/// Read from `USR1`, `sigusr1` or `10`, and written as `USR1`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Signal(u8);

impl Signal {
    pub fn number(self) -> i32 {
        self.0.into()
    }
}

impl FromStr for Signal {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let upper = text.to_ascii_uppercase();
        let name = upper.strip_prefix("SIG").unwrap_or(&upper);
        let mut known = (1_u8..).zip(SIGNAL_NAMES);
        let found = known.find(|&(number, known)| known == name || text.parse() == Ok(number));
        found.map(|(number, _)| Self(number)).ok_or_else(|| {
            let forms = "give a name such as USR1 or TERM, or a number from 1 to 31";
            ParseError(format!("{} is not a signal: {forms}", quote(text)))
        })
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(SIGNAL_NAMES[usize::from(self.0) - 1])
    }
}

impl Serialize for Signal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Signal {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match deserializer.is_human_readable() {
            false => String::deserialize(deserializer)?,
            true => match serde_json::Value::deserialize(deserializer)? {
                serde_json::Value::String(name) => name,
                number => number.to_string(),
            },
        };
        text.parse().map_err(serde::de::Error::custom)
    }
}
