//! Tender's names, quantities, subjects, messages and codecs. Nothing here does I/O.
//!
//! [`v1`] is the public protocol. Its types are `#[non_exhaustive]`: make one with `new` or
//! `default`, then set its fields.

#[macro_use]
mod macros;
#[doc(hidden)]
#[macro_use]
pub mod task;

#[cfg(test)]
mod asyncapi;
pub mod codec;
mod constraint;
mod indexes;
#[doc(hidden)]
pub mod internal;
pub mod limits;
mod names;
mod ports;
mod quantity;
mod resources;
mod spec;
pub mod subject;
pub mod v1;

pub use constraint::Constraint;
pub use indexes::{Array, Indexes};
pub use names::{AgentName, FrameworkId, FrameworkName, RoleName, TaskId, UserName, WantId};
pub use ports::PortSet;
pub use quantity::{Milli, Seconds, format_mib, parse_mib};
pub use resources::{Kind, Resources};
pub use spec::ResourceSpec;

/// Text that does not spell the value that was expected. The message says why.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(String);

/// Quotes outside text for a message: escaped, and short however long the text is.
pub fn quote(text: &str) -> String {
    const SHOWN: usize = 80;
    match text.char_indices().nth(SHOWN) {
        Some((cut, _)) => format!("{:?}…", &text[..cut]),
        None => format!("{text:?}"),
    }
}
