//! Why a request failed.

use bus_schema::UserName;
use bus_schema::codec::CodecError;
use bus_schema::v1::{Code, Problem};

use crate::SettingsError;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Settings(#[from] SettingsError),
    #[error("cannot connect to NATS at {address}: {cause}; {remedy}")]
    Connect {
        address: String,
        cause: String,
        remedy: &'static str,
        /// NATS was reached, and did not accept the credentials.
        login_refused: bool,
    },
    /// Tender turned the request down.
    #[error("{}: {}", .0.code, .0.message)]
    Refused(Problem),
    /// NATS turned it down, so it never reached Tender.
    #[error("not_permitted: {user} is not permitted to do that; NATS says: {cause}")]
    NotPermitted { user: UserName, cause: String },
    /// The request may or may not have been carried out.
    #[error("{who} is not answering ({cause}): check that it is running")]
    NoAnswer { who: String, cause: String },
    #[error("a message cannot be read or written: {0}")]
    Codec(CodecError),
    #[error("cannot {action}: {cause}")]
    Nats { action: String, cause: String },
}

// Not `#[from]`, which would make each a source as well, and so have it printed twice.
impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self::Refused(problem)
    }
}

impl From<CodecError> for Error {
    fn from(error: CodecError) -> Self {
        Self::Codec(error)
    }
}

impl Error {
    /// The word for a refusal, whether by Tender or by NATS.
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused(problem) => Some(problem.code.clone()),
            Self::NotPermitted { .. } => Some(Code::NotPermitted),
            _ => None,
        }
    }

    /// Whether the same request may work a little later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::NoAnswer { .. })
            || matches!(self.code(), Some(Code::Unavailable | Code::TooFast))
    }
}
