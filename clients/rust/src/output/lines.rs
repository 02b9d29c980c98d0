//! Cutting one task's output at line ends, so that it can be mixed with others'.

/// A longer line is passed on in parts rather than held in memory.
const MAX_LINE_BYTES: usize = 16 << 20;

#[derive(Debug, Default)]
pub struct Lines {
    partial: Vec<u8>,
}

impl Lines {
    /// The lines that `data` completes. A progress bar ends each drawing with a carriage return.
    pub fn push(&mut self, data: &[u8]) -> Vec<u8> {
        let cut = match data.iter().rposition(|&byte| byte == b'\n' || byte == b'\r') {
            Some(newline) => newline + 1,
            None if self.partial.len() >= MAX_LINE_BYTES => data.len(),
            None => {
                self.partial.extend(data);
                return Vec::new();
            }
        };
        self.partial.extend(&data[..cut]);
        std::mem::replace(&mut self.partial, data[cut..].to_vec())
    }

    /// An unfinished last line gets its newline, or the next task's first line would join it.
    pub fn finish(&mut self) -> Vec<u8> {
        if self.partial.is_empty() { Vec::new() } else { self.push(b"\n") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_lines_come_out_and_none_is_lost() {
        let mut lines = Lines::default();
        assert_eq!(lines.push(b"on"), b"");
        assert_eq!(lines.push(b"e\ntwo\nthr"), b"one\ntwo\n");
        assert_eq!(lines.push(b"ee"), b"");
        assert_eq!(lines.finish(), b"three\n");
        assert_eq!(lines.finish(), b"");
        assert_eq!(lines.push(b"10%\r20"), b"10%\r");
    }

    #[test]
    fn an_endless_line_is_not_held() {
        let mut lines = Lines::default();
        assert!(lines.push(&vec![b'x'; MAX_LINE_BYTES]).is_empty());
        assert_eq!(lines.push(b"x").len(), MAX_LINE_BYTES + 1);
    }
}
