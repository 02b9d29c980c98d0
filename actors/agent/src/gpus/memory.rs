//! What an agent remembers of its GPUs until the machine restarts.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tender_host::gpu::Gpu;

use super::health::Xids;

const FORMAT: u32 = 1;
pub(crate) const FILE: &str = "gpus.json";
const MAX_BYTES: u64 = 1 << 20;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Memory {
    format: u32,
    boot_id: String,
    /// So that one which NVML can no longer describe is still listed, with its fault.
    pub(crate) gpus: Vec<Gpu>,
    /// By UUID.
    pub(super) xids: BTreeMap<String, Xids>,
}

impl Memory {
    /// Of an earlier boot nothing is kept: a restart resets the GPUs, and may renumber them.
    pub(crate) fn read(dir: &Path, boot_id: &str) -> io::Result<Self> {
        let blank = Self { format: FORMAT, boot_id: boot_id.to_owned(), ..Self::default() };
        let mut text = Vec::new();
        match File::open(dir.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(blank),
            file => file?.take(MAX_BYTES).read_to_end(&mut text)?,
        };
        let unusable = |problem: String| {
            io::Error::other(format!("{problem:.200}; remove the file to forget the GPUs' faults"))
        };
        let kept: Self = serde_json::from_slice(&text).map_err(|it| unusable(it.to_string()))?;
        if kept.format > FORMAT {
            return Err(unusable(format!("a newer release wrote it, in format {}", kept.format)));
        }
        Ok(if kept.boot_id == boot_id { kept } else { blank })
    }

    pub(super) fn write(&self, dir: &Path) -> io::Result<()> {
        let draft = dir.join("gpus.new");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.sync_data()?;
        fs::rename(draft, dir.join(FILE))
    }
}
