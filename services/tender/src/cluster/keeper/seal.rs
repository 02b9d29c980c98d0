//! Encrypts what passes between a machine and the keeper, with that machine's password.
//!
//! Servers and administrators can hear and use every subject. They must learn no other login's password,
//! or revoking theirs would not be enough.

use anyhow::{Result, anyhow};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};

pub struct Seal(LessSafeKey);

impl Seal {
    /// Tender's passwords are 128 random bits, so they need no stretching.
    pub fn new(password: &str) -> Result<Self> {
        let secret = Salt::new(HKDF_SHA256, b"tender keeper").extract(password.as_bytes());
        let key =
            secret.expand(&[], &CHACHA20_POLY1305).map_err(|_| anyhow!("cannot make a key"))?;
        Ok(Self(LessSafeKey::new(UnboundKey::from(key))))
    }

    /// It opens only with the same `context`: an answer's is its question, so that no old one can be replayed.
    pub fn close(&self, mut bytes: Vec<u8>, context: &[u8]) -> Result<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        getrandom::fill(&mut nonce).map_err(|error| anyhow!("cannot make a nonce: {error}"))?;
        let once = Nonce::assume_unique_for_key(nonce);
        let sealed = self.0.seal_in_place_append_tag(once, Aad::from(context), &mut bytes);
        sealed.map_err(|_| anyhow!("cannot encrypt a message"))?;
        Ok([&nonce[..], &bytes].concat())
    }

    pub fn open(&self, sealed: &[u8], context: &[u8]) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk()?;
        let (once, mut bytes) = (Nonce::assume_unique_for_key(*nonce), rest.to_vec());
        Some(self.0.open_in_place(once, Aad::from(context), &mut bytes).ok()?.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_opens_only_whole_with_its_password_and_its_context() {
        let [ours, theirs] = ["a", "b"].map(|password| Seal::new(password).unwrap());
        let sealed = ours.close(b"secret".into(), b"question").unwrap();
        assert_eq!(ours.open(&sealed, b"question").unwrap(), b"secret");
        assert!(!sealed.windows(6).any(|it| it == b"secret"));
        assert_eq!(theirs.open(&sealed, b"question").or(ours.open(&sealed, b"another")), None);
        assert!((0..sealed.len()).all(|end| ours.open(&sealed[..end], b"question").is_none()));
    }
}
