//! Writing to stdout and stderr, which may be slow, closed or a terminal.

use std::io::ErrorKind;
use std::sync::OnceLock;

use anyhow::Result;
use bus_schema::v1::Stream;
use tokio::io::{AsyncWrite, AsyncWriteExt, stderr, stdout};

use crate::keyboard::needs_carriage_returns;
use crate::progress::Hidden;

#[derive(Debug, thiserror::Error)]
#[error("the output is no longer being read")]
pub struct PipeClosed;

#[derive(Debug, thiserror::Error)]
#[error("cannot write the output")]
pub struct Unwritable(#[source] std::io::Error);

/// It does not block the thread, so signals are heard while a pipe is full.
pub async fn write(stream: Stream, bytes: &[u8]) -> Result<()> {
    async fn write_to(mut out: impl AsyncWrite + Unpin, bytes: &[u8]) -> std::io::Result<()> {
        out.write_all(bytes).await?;
        out.flush().await
    }
    let _bar = Hidden::new();
    let written = match stream {
        Stream::Stdout => write_to(stdout(), bytes).await,
        _ => write_to(stderr(), bytes).await,
    };
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(PipeClosed.into()),
        written => Ok(written.map_err(Unwritable)?),
    }
}

/// Lines on stdout, made safe for a terminal.
pub async fn print(text: impl AsRef<str>) -> Result<()> {
    write(Stream::Stdout, printable_lines(text.as_ref()).as_bytes()).await
}

/// What [`say`] begins with, if that is not `tender`.
pub static SPEAKER: OnceLock<&str> = OnceLock::new();

/// A word from Tender itself, on stderr.
pub async fn say(text: impl AsRef<str>) {
    let mut text =
        format!("{}: {}", SPEAKER.get().unwrap_or(&"tender"), printable_lines(text.as_ref()));
    if needs_carriage_returns() {
        text = text.replace('\n', "\r\n");
    }
    // If stderr cannot be written, there is nowhere left to say so.
    drop(write(Stream::Stderr, text.as_bytes()).await);
}

/// Outside text on one line, with whatever could steer a terminal spelt out.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter {
            '\t' => safe.push(' '),
            _ if steers(letter) => safe.extend(letter.escape_default()),
            _ => safe.push(letter),
        }
    }
    safe
}

/// JSON that means the same, and is as safe. JSON itself escapes only the controls below a space.
pub fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for letter in json.chars() {
        if steers(letter) {
            safe += &format!("\\u{:04x}", u32::from(letter));
        } else {
            safe.push(letter);
        }
    }
    safe
}

fn steers(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn printable_lines(text: &str) -> String {
    text.lines().map(|line| printable(line) + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_spelt_out_and_other_text_is_kept() {
        assert_eq!(printable("é\x1b[2J\n\u{9b}\u{202e}"), r"é\u{1b}[2J\n\u{9b}\u{202e}");
        assert_eq!(printable_lines("a\r\nb\rc"), "a\nb\\rc\n");
    }
}
