//! JSON, the public and stored form, and bincode, for peers built from the same schema.

use std::fmt;
use std::marker::PhantomData;
use std::str::FromStr;

use serde::Serialize;
use serde::de::{self, DeserializeOwned, Visitor};

use crate::limits::MAX_MESSAGE_BYTES;

/// Equal in two builds only when their bincode is interchangeable.
pub const FINGERPRINT: &str = env!("SCHEMA_FINGERPRINT");

/// bincode counts decoded bytes against its limit, and a one-byte integer decodes to eight.
const DECODE_LIMIT: usize = 16 * MAX_MESSAGE_BYTES;

/// Enough for most messages, so that their buffers never grow.
const USUAL_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    Json,
    Bincode,
}

/// A value that could not be encoded, or bytes that could not be decoded. The message says why.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CodecError(String);

fn failed(cause: impl ToString) -> CodecError {
    // serde quotes the input in its errors, and that can be as long as a message.
    CodecError(cause.to_string().chars().take(400).collect())
}

impl Encoding {
    pub fn encode<T: Serialize>(self, value: &T) -> Result<Vec<u8>, CodecError> {
        let mut bytes = Vec::with_capacity(USUAL_BYTES);
        match self {
            Self::Json => serde_json::to_writer(&mut bytes, value).map_err(failed)?,
            Self::Bincode => {
                let config = bincode::config::standard();
                bincode::serde::encode_into_std_write(value, &mut bytes, config).map_err(failed)?;
            }
        }
        Ok(bytes)
    }

    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, CodecError> {
        match self {
            Self::Json => serde_json::from_slice(bytes).map_err(failed),
            Self::Bincode => {
                // Without a limit, a length prefix of a few bytes can ask for any amount of memory.
                let config = bincode::config::standard().with_limit::<DECODE_LIMIT>();
                match bincode::serde::borrow_decode_from_slice(bytes, config).map_err(failed)? {
                    (value, read) if read == bytes.len() => Ok(value),
                    (_, read) => {
                        Err(failed(format!("{} bytes follow the message", bytes.len() - read)))
                    }
                }
            }
        }
    }
}

/// Reads a string through `FromStr`, without copying it first.
pub(crate) struct Parsed<T>(pub(crate) PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> Visitor<'_> for Parsed<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

/// A request body, and the paths of the fields in it that mean nothing to this release.
#[derive(Debug)]
#[non_exhaustive]
pub struct Body<T> {
    pub value: T,
    pub unknown_fields: Vec<String>,
}

/// Reads a caller's JSON object. An empty body is `{}`, and an error names the field at fault.
pub fn read_body<T: DeserializeOwned>(bytes: &[u8]) -> Result<Body<T>, CodecError> {
    const UNKNOWN_FIELDS_KEPT: usize = 16;
    let bytes = match bytes.trim_ascii() {
        [] => b"{}",
        object @ [b'{', ..] => object,
        // serde would read an array as the fields in their order.
        _ => return Err(failed("expected a JSON object, which begins with `{`")),
    };
    let mut unknown_fields = Vec::new();
    let mut note = |path: serde_ignored::Path<'_>| {
        if unknown_fields.len() < UNKNOWN_FIELDS_KEPT {
            unknown_fields.push(path.to_string().replace(".?", ""));
        }
    };
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let value =
        serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&mut json, &mut note))
            .map_err(failed)?;
    json.end().map_err(failed)?;
    Ok(Body { value, unknown_fields })
}
