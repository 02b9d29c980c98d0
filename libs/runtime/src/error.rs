//! Why the bus or the store failed.

use std::fmt::Display;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RuntimeError {
    #[error("cannot {action}: {cause}")]
    Failed { action: String, cause: String },
    /// Nothing answered, so waiting may help.
    #[error("cannot reach NATS: {0}")]
    Unreachable(String),
    #[error(
        "the stored record {key} has format {found}, and this release reads formats up to {known}: \
         run the newer release of Tender that wrote it"
    )]
    NewerFormat { key: String, found: u32, known: u32 },
}

impl RuntimeError {
    /// `action` completes "cannot …".
    pub fn failed(action: impl Into<String>, cause: impl Display) -> Self {
        Self::Failed { action: action.into(), cause: cause.to_string() }
    }
}
