//! Tells gzip and zstd by their first bytes, since media types are often wrong and archives have none.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

pub(crate) const BUFFER_BYTES: usize = 128 << 10;

fn is_gzip(start: &[u8]) -> bool {
    start.starts_with(&[0x1f, 0x8b, 8])
}

fn is_zstd(start: &[u8]) -> bool {
    matches!(start, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

pub(crate) fn is_compressed(start: &[u8]) -> bool {
    is_gzip(start) || is_zstd(start)
}

pub(crate) fn decompress<'a>(reader: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, reader);
    let start = reader.fill_buf()?;
    Ok(if is_gzip(start) {
        Box::new(MultiGzDecoder::new(reader))
    } else if is_zstd(start) {
        Box::new(Zstd { reader, frame: FrameDecoder::new(), is_in_frame: false })
    } else {
        Box::new(reader)
    })
}

/// Any number of frames, some of them skippable, as in a `zstd:chunked` layer.
struct Zstd<R> {
    reader: R,
    frame: FrameDecoder,
    is_in_frame: bool,
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if self.is_in_frame {
                if self.frame.can_collect() > 0 {
                    return self.frame.read(buffer);
                }
                self.is_in_frame = !self.frame.is_finished();
                if self.is_in_frame {
                    let one = BlockDecodingStrategy::UptoBlocks(1);
                    self.frame.decode_blocks(&mut self.reader, one).map_err(io::Error::other)?;
                }
            } else if self.reader.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.begin_frame()?;
            }
        }
    }
}

impl<R: BufRead> Zstd<R> {
    fn begin_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.reader) {
            Ok(()) => self.is_in_frame = true,
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => drop(io::copy(&mut (&mut self.reader).take(length.into()), &mut io::sink())?),
            Err(error) => return Err(io::Error::other(error)),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;

    #[test]
    fn zstd_is_read_across_frames_and_past_skippable_ones() {
        let long = "0123456789".repeat(40_000);
        let frame = |text: &str| compress_to_vec(text.as_bytes(), CompressionLevel::Fastest);
        let skippable = vec![0x50, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 7, 7];
        let stream = [frame(&long), skippable.clone(), frame("end"), skippable].concat();
        let mut text = String::new();
        decompress(&stream[..]).unwrap().read_to_string(&mut text).unwrap();
        assert!(text == long + "end");
        assert!(decompress(&stream[..20]).unwrap().read_to_end(&mut Vec::new()).is_err());
    }
}
