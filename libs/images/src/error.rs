use std::fmt::Display;
use std::io;
use std::path::Path;

/// Registries and layers choose some of a message's words.
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    NotFound,
    AccessDenied,
    Corrupt,
    TooLarge,
    /// The registry could not be reached, failed or stalled.
    Unreachable,
    /// The registry went on saying that it is overloaded or out of order.
    Busy,
    /// The fault is this machine's.
    Local,
    Cancelled,
}

/// Why there is no image, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

impl Error {
    pub fn new(kind: Kind, message: impl Display) -> Self {
        let mut message = message.to_string().replace(char::is_control, " ");
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { kind, message }
    }

    pub(crate) fn corrupt(what: impl Display) -> Self {
        Self::new(Kind::Corrupt, format!("{what}; push or save the image again"))
    }

    pub(crate) fn local(action: &str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| {
            let kind = match cause.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Kind::TooLarge,
                _ => Kind::Local,
            };
            Self::new(kind, format!("could not {action} {}: {cause}", path.display()))
        }
    }
}
