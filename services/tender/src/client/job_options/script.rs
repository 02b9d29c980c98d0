//! Sends a job's script along with it, so that an edit while it waits changes nothing.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use bus_schema::v1::{JobSpec, Script};

use crate::client::terminal::say;

/// With an environment beside it, this fits a job.
const MAX_BYTES: u64 = 128 << 10;
const INTERPRETERS: [&str; 12] = [
    "sh", "bash", "dash", "ksh", "zsh", "python", "torchrun", "perl", "ruby", "julia", "node",
    "Rscript",
];
/// What is installed there belongs to each machine.
const SYSTEM_FOLDERS: [&str; 2] = ["/usr", "/opt"];

pub async fn of(spec: &JobSpec) -> Result<Option<Script>> {
    let (Some(folder), Some((program, args))) = (&spec.workdir, spec.command.split_first()) else {
        return Ok(None);
    };
    let name = program.rsplit('/').next().unwrap_or_default();
    let is_interpreter =
        INTERPRETERS.contains(&name.trim_end_matches(|c| matches!(c, '0'..='9' | '.')));
    let is_ours = |word: &&String| {
        // In an image, an absolute path names a file of the image.
        let is_in_image = spec.image.is_some() && word.starts_with('/');
        let path = Path::new(folder).join(word).canonicalize();
        let is_own = |path: &Path| !SYSTEM_FOLDERS.iter().any(|it| path.starts_with(it));
        !is_in_image && path.is_ok_and(|it| it.is_file() && (is_own(&it) || it.starts_with(folder)))
    };
    let word = match is_interpreter {
        // After these options, the words are data.
        true => args.iter().take_while(|word| !is_code_option(word)).find(is_ours),
        false => Some(program).filter(|program| program.contains('/')).filter(is_ours),
    };
    let Some(word) = word else { return Ok(None) };
    let script = match read(&Path::new(folder).join(word), word) {
        // A program may be executable and not readable, or readable only to the job's account.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(None),
        other => other.with_context(|| format!("cannot read the script {word}"))?,
    };
    if !is_interpreter && !script.text.starts_with(b"#!") {
        return Ok(None);
    }
    if script.text.len() as u64 > MAX_BYTES {
        let most = MAX_BYTES >> 10;
        say(format!("{word} has over {most} KiB, so it is not sent with the job: do not edit it"))
            .await;
        return Ok(None);
    }
    Ok(Some(script))
}

/// Such as `-c`, `-ec` and `-m`.
fn is_code_option(word: &str) -> bool {
    let letters = word.strip_prefix('-').filter(|letters| !letters.starts_with('-'));
    letters.is_some_and(|letters| letters.ends_with(['c', 'm'])) || word == "--module"
}

fn read(path: &Path, word: &str) -> io::Result<Script> {
    let (file, mut text) = (File::open(path)?, Vec::new());
    let mode = file.metadata()?.permissions().mode() & 0o777;
    file.take(MAX_BYTES + 1).read_to_end(&mut text)?;
    Ok(Script::new(word.into(), text, mode))
}
