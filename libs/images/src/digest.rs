use std::fmt;
use std::io::{self, Read};

use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::{Deserialize, Serialize};

use crate::Error;

/// `sha256:HEX` or `sha512:HEX`, so it is safe in a URL and a path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_hex = |hex: &str| hex.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':').map(|(name, hex)| (name, hex.len(), is_hex(hex))) {
            Some(("sha256", 64, true) | ("sha512", 128, true)) => Ok(Self(text)),
            _ => Err(format!("\"{text:.80}\" is not a SHA-256 or SHA-512 digest")),
        }
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", hex(ring::digest::digest(&SHA256, bytes).as_ref())))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }

    fn algorithm(&self) -> &'static Algorithm {
        if self.0.starts_with("sha256") { &SHA256 } else { &SHA512 }
    }

    pub fn hasher(&self) -> Context {
        Context::new(self.algorithm())
    }

    pub fn verify(&self, what: &str, hashed: Context) -> Result<(), Error> {
        let found = hex(hashed.finish().as_ref());
        if found == self.hex() {
            return Ok(());
        }
        Err(Error::corrupt(format!(
            "{what} is corrupt: its digest should be {self} and is {found:.12}…"
        )))
    }

    pub fn verify_bytes(&self, what: &str, bytes: &[u8]) -> Result<(), Error> {
        let mut hashed = self.hasher();
        hashed.update(bytes);
        self.verify(what, hashed)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) struct Hashing<R> {
    pub reader: R,
    pub hashed: Context,
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        self.hashed.update(&buffer[..count]);
        Ok(count)
    }
}
