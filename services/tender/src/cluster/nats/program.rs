//! Finds a nats-server program, or fetches the distribution's.

use std::path::{Path, PathBuf, absolute};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::{AccessFlags, access};

use crate::cluster::say;

const VARIABLE: &str = "TENDER_NATS_SERVER";
const PROGRAM: &str = "nats-server";
/// Where Debian puts it, which is on no ordinary user's PATH.
const SYSTEM_FOLDER: &str = "/usr/sbin";
pub const INSTALL: &str =
    "install it with `sudo sh -c 'apt-get update && apt-get install nats-server'`";

pub fn find() -> Result<Option<PathBuf>> {
    if let Some(named) = env::var_os(VARIABLE).filter(|named| !named.is_empty()) {
        let named = absolute(named)?;
        ensure!(is_program(&named), "{VARIABLE} names {}, which is no program", named.display());
        return Ok(Some(named));
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).filter(|folder| folder.is_absolute());
    let folders = folders.chain([SYSTEM_FOLDER.into()]).chain(cache());
    Ok(folders.map(|folder| folder.join(PROGRAM)).find(|path| is_program(path)))
}

pub fn find_or_fetch() -> Result<PathBuf> {
    if let Some(path) = find()? {
        return Ok(path);
    }
    say("no nats-server is installed, so the distribution's is being unpacked into the cache");
    let fetched = cache().context("HOME is not set").and_then(|cache| fetch(&cache));
    fetched.map_err(|error| {
        anyhow!("cannot fetch nats-server ({error:#}): {INSTALL}, or set {VARIABLE}")
    })
}

fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}

fn cache() -> Option<PathBuf> {
    let folder = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    Some(folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")))?.join("tender"))
}

/// Needs no root, and installs nothing. apt checks the package against the distribution's signature.
fn fetch(cache: &Path) -> Result<PathBuf> {
    fs::create_dir_all(cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let scratch = tempfile::tempdir_in(cache)?;
    let work = scratch.path();
    if run(work, "apt-get", &["download", PROGRAM]).is_err() {
        // A fresh system has no package lists, and only root may update the system's own.
        fs::create_dir_all(work.join("lists/partial"))?;
        let lists = format!("Dir::State::Lists={}", work.join("lists").display());
        let cache = format!("Dir::Cache={}", work.display());
        run(work, "apt-get", &["-o", &lists, "-o", &cache, "update"])?;
        run(work, "apt-get", &["-o", &lists, "-o", &cache, "download", PROGRAM])?;
    }
    let names =
        fs::read_dir(work)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
    let names = names.collect::<Result<Vec<_>>>()?;
    let package = names.iter().find(|name| name.ends_with(".deb")).context("no package came")?;
    run(work, "dpkg", &["-x", package, "unpacked"])?;
    let places = ["unpacked/usr/sbin", "unpacked/usr/bin"].map(|it| work.join(it).join(PROGRAM));
    let unpacked = places.iter().find(|path| is_program(path)).context("the package lacks it")?;
    // A rename, so that another Tender never finds half a program.
    fs::rename(unpacked, cache.join(PROGRAM))?;
    Ok(cache.join(PROGRAM))
}

fn run(folder: &Path, program: &str, args: &[&str]) -> Result<()> {
    let output = Command::new(program).args(args).current_dir(folder).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program}: {}", said.lines().last().unwrap_or("it failed"));
    Ok(())
}
