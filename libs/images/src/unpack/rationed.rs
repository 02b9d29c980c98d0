use std::cell::Cell;
use std::io::{self, Read, Seek, SeekFrom};
use std::rc::Rc;

const HEADER_BYTES: u64 = 1 << 20;

/// Limits what a tar reader takes between entries, since it keeps a header of any size in memory.
pub(crate) struct Rationed<R> {
    reader: R,
    left: Ration,
}

#[derive(Clone)]
pub(crate) struct Ration(Rc<Cell<u64>>);

impl Ration {
    /// So many bytes of content from here on, and the next entry's headers.
    pub fn allow(&self, bytes: u64) {
        self.0.set(bytes.saturating_add(HEADER_BYTES));
    }
}

impl<R> Rationed<R> {
    pub fn new(reader: R) -> (Self, Ration) {
        let left = Ration(Rc::new(Cell::new(HEADER_BYTES)));
        (Self { reader, left: left.clone() }, left)
    }
}

impl<R: Read> Read for Rationed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.reader.read(buffer)?;
        let left = self.left.0.get().checked_sub(count as u64);
        self.left.0.set(left.ok_or_else(|| io::Error::other("a header is over 1 MiB"))?);
        Ok(count)
    }
}

impl<R: Seek> Seek for Rationed<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.reader.seek(to)
    }
}
