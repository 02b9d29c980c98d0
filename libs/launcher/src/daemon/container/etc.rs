//! What programs expect of a system and an image lacks: the host's names, the user's account, a home.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::net::Ipv4Addr;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tender_host::HostError;
use tender_host::error::{Action, Concern, During, if_present};

use crate::Container;
use crate::daemon::hosts;

/// The container is on the host's network.
const FROM_HOST: [&str; 2] = [hosts::PATH, "/etc/resolv.conf"];
const MAX_TABLE_BYTES: u64 = 1 << 20;
const ACTION: Action = Concern::Container.action("prepare the container's files");

pub(super) type Settings = Vec<(&'static str, Vec<u8>)>;

pub(super) fn read_host(address: Option<Ipv4Addr>) -> Result<Settings, HostError> {
    let mut settings = Vec::new();
    for path in FROM_HOST {
        let Some(text) = if_present(fs::read(path).during_at(ACTION, path))? else { continue };
        let mended =
            address.filter(|_| path == hosts::PATH).map(|it| hosts::with_address(&text, it));
        settings.push((path, mended.unwrap_or(text)));
    }
    Ok(settings)
}

/// Call it inside the container, as the user, and before any volume could receive what it writes.
pub(super) fn furnish(container: &Container, settings: &Settings) -> Result<(), HostError> {
    fs::create_dir_all("/etc").during_at(ACTION, "/etc")?;
    for (path, text) in settings {
        replace(path.as_ref(), text).during_at(ACTION, path)?;
    }
    for (path, line) in
        [("/etc/passwd", &container.passwd_line), ("/etc/group", &container.group_line)]
    {
        enrol(path.as_ref(), line).during_at(ACTION, path)?;
    }
    for folder in &container.folders {
        // Some accounts have a home such as /dev/null, and most programs do without one.
        if let Err(error) = fs::create_dir_all(folder) {
            writeln!(io::stderr(), "tender: cannot make {folder:?}: {error}").during(ACTION)?;
        }
    }
    Ok(())
}

/// In images these are often links to nowhere.
fn replace(path: &Path, text: &[u8]) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let mut file = File::create_new(path)?;
    file.write_all(text)?;
    // So that a change shows in its time, however soon that comes and however coarse the clock is.
    file.set_modified(SystemTime::now() - Duration::from_secs(2))
}

fn enrol(path: &Path, line: &str) -> io::Result<()> {
    let mut table = Vec::new();
    if path.is_file() {
        File::open(path)?.take(MAX_TABLE_BYTES).read_to_end(&mut table)?;
    }
    let is_rival = |other: &str| {
        [0, 2].iter().any(|&field| other.split(':').nth(field) == line.split(':').nth(field))
    };
    let table = String::from_utf8_lossy(&table);
    let lines: Vec<_> = table.lines().filter(|other| !is_rival(other)).chain([line, ""]).collect();
    replace(path, lines.join("\n").as_bytes())
}
