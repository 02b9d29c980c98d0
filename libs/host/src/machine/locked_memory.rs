//! The limit on locked memory, which RDMA needs high.

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::HostError;
use crate::error::{Action, Concern, During};

const ACTION: Action = Concern::Agent.action("set the limit on locked memory");

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LockedMemory {
    /// Unlimited with `CAP_SYS_RESOURCE`, and otherwise the hard limit that we were given.
    #[default]
    Highest,
    Unlimited,
    Bytes(u64),
}

impl LockedMemory {
    /// Proves that tasks can be given this limit, by raising our own to it if that is lower.
    pub fn check(self) -> Result<(), HostError> {
        let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).during(ACTION)?;
        match self {
            Self::Bytes(bytes) if bytes <= hard => Ok(()),
            _ => self.apply(),
        }
    }

    /// Sets this process's soft and hard limits.
    pub fn apply(self) -> Result<(), HostError> {
        let set = |bytes| setrlimit(Resource::RLIMIT_MEMLOCK, bytes, bytes);
        let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).during(ACTION)?;
        match set(if let Self::Bytes(bytes) = self { bytes } else { RLIM_INFINITY }) {
            Err(Errno::EPERM) if self == Self::Highest => set(hard).during(ACTION),
            Err(Errno::EPERM) => Err(HostError::new(
                ACTION,
                format!(
                    "Tender's own limit is {} KiB, and it lacks CAP_SYS_RESOURCE to raise that; \
                     start it with `LimitMEMLOCK=infinity` or `--ulimit memlock=-1`",
                    hard / 1024
                ),
            )),
            other => other.during(ACTION),
        }
    }
}
