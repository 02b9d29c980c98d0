//! Feeds a parser damaged copies of valid input, and fails if it panics or allocates out of proportion.
//!
//! `TENDER_DAMAGE_SEEDS=100000` tries more copies of each sample. Using this crate replaces the test
//! binary's allocator with one that counts.

use fastrand::Rng;

/// Of peak memory, for each byte of input. A `1,` in a list can become a struct.
const BYTES_PER_BYTE: u64 = 256;

#[rustfmt::skip]
const PIECES: &[&[u8]] = &[
    b"\xfd\xff\xff\xff\xff\xff\xff\xff\xff", b"\xfc\xff\xff\xff\x7f", b"\xfc\0\0\xf0\0", b"\0", b"\xff",
    "é".as_bytes(), "İ".as_bytes(), "\u{1F600}".as_bytes(), b"\\ud800", b"\\u0000", b"\\", b"\n", b" ", b"\"",
    b"[", b"{", b"null", b",", b":", b"-", b"=", b"%", b".", b"/", b"@", b"*", b"|",
];
#[rustfmt::skip]
const NUMBERS: &[&str] = &[
    "0", "1", "-1", "255", "65535", "65536", "999999", "2147483648", "4294967295", "4294967296",
    "1000000000000", "9223372036854775807", "18446744073709551615", "18446744073709551616", "1e308",
    "1e999", "1e-999", "0.0000000001", "NaN", "inf", "",
];

#[derive(Debug, Clone, Copy)]
pub struct Damage {
    /// Copies of each sample.
    pub seeds: u64,
    /// What a parser may have allocated at once, however short its input.
    pub allowance: u64,
}

impl Default for Damage {
    fn default() -> Self {
        Self { seeds: 1000, allowance: 64 << 10 }
    }
}

impl Damage {
    pub fn allowing(allowance: u64) -> Self {
        Self { allowance, ..Self::default() }
    }

    #[must_use]
    pub fn seeds(self, seeds: u64) -> Self {
        Self { seeds, ..self }
    }

    /// `read` tells whether it took the input, which it must for each sample as it is.
    #[track_caller]
    pub fn bytes(self, samples: &[impl AsRef<[u8]>], mut read: impl FnMut(&[u8]) -> bool) {
        let asked = std::env::var("TENDER_DAMAGE_SEEDS").ok().and_then(|it| it.parse().ok());
        for sample in samples.iter().map(AsRef::as_ref) {
            assert!(read(sample), "the sample is refused: {}", sample.escape_ascii());
            for seed in 0..asked.unwrap_or(self.seeds) {
                let case = Case { seed, input: damaged(sample, seed) };
                let peak = allocation_counter::measure(|| _ = read(&case.input)).bytes_max;
                let most = self.allowance + BYTES_PER_BYTE * case.input.len() as u64;
                assert!(
                    peak <= most,
                    "{peak} bytes were allocated at once, and the most is {most}"
                );
            }
        }
    }

    #[track_caller]
    pub fn text(self, samples: &[&str], mut read: impl FnMut(&str) -> bool) {
        self.bytes(samples, |bytes| read(&String::from_utf8_lossy(bytes)));
    }
}

/// Names itself if the test fails.
struct Case {
    seed: u64,
    input: Vec<u8>,
}

impl Drop for Case {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {} gave: {:.4000}", self.seed, self.input.escape_ascii().to_string());
        }
    }
}

fn damaged(sample: &[u8], seed: u64) -> Vec<u8> {
    let (mut rng, mut bytes) = (Rng::with_seed(seed), sample.to_vec());
    for _ in 0..rng.u8(1..4) {
        let start = rng.usize(..=bytes.len());
        let end = bytes.len().min(start + rng.usize(..12));
        let (span, patch) = match rng.u8(..32) {
            0..2 => (start..bytes.len(), Vec::new()),
            2..5 => (start..end, Vec::new()),
            5..9 => (start..end.min(start + 1), vec![rng.u8(..)]),
            9..15 => (start..end.min(start + 1), PIECES[rng.usize(..PIECES.len())].to_vec()),
            15 => (start..end, bytes[start..end].repeat(rng.usize(2..2000))),
            16 => (start..start, PIECES[rng.usize(..PIECES.len())].repeat(rng.usize(2..2000))),
            // Most of these still parse, and so reach the checks behind the syntax.
            _ => {
                let digits = |from: usize, wanted: bool| {
                    from + bytes[from..]
                        .iter()
                        .take_while(|it| it.is_ascii_digit() == wanted)
                        .count()
                };
                let first = digits(start, false);
                (first..digits(first, true), NUMBERS[rng.usize(..NUMBERS.len())].into())
            }
        };
        bytes.splice(span, patch);
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = "bytes were allocated at once")]
    fn a_parser_that_trusts_a_length_is_caught() {
        Damage::default().text(&["12"], |text| {
            let reserve =
                |count: u32| drop(std::hint::black_box(vec![0u8; count as usize % (1 << 24)]));
            text.parse().map(reserve).is_ok()
        });
    }

    #[test]
    #[should_panic(expected = "char boundary")]
    fn a_parser_that_cuts_a_letter_in_two_is_caught() {
        Damage::default().text(&["ab"], |text| text.is_empty() || !text[..1].is_empty());
    }
}
