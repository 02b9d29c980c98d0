//! Reads the files and variables of a Container Device Interface spec.
//!
//! Its device nodes are not used, since a task gets those that its cgroup allows. Nor are its hooks,
//! which would run as root on an image's files: the links that they make are mounts here.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tracing::warn;

use super::Driver;
use super::search::{files_in, is_64_bit};
use crate::{Error, Kind};

const KIND: &str = "nvidia.com/gpu";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    kind: String,
    #[serde(default)]
    container_edits: Edits,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Edits {
    env: Vec<String>,
    mounts: Vec<Mount>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: PathBuf,
    container_path: PathBuf,
}

/// As in CDI, a later folder wins.
pub(super) fn read(dirs: &[PathBuf]) -> Result<Option<Driver>, Error> {
    for dir in dirs.iter().rev().filter(|dir| dir.is_dir()) {
        let mut files = files_in(dir)?;
        files.retain(|(name, _)| name.ends_with(".yaml") || name.ends_with(".json"));
        files.sort();
        for (_, path) in files {
            let text = fs::read(&path).map_err(Error::local("read the CDI spec", &path))?;
            // JSON is YAML too.
            match serde_yaml_ng::from_slice::<Spec>(&text) {
                Ok(spec) if spec.kind == KIND => {
                    return driver(spec.container_edits, &path).map(Some);
                }
                Ok(_) => {}
                Err(error) => warn!(%error, "the CDI spec {} is passed over", path.display()),
            }
        }
    }
    Ok(None)
}

fn driver(edits: Edits, spec: &Path) -> Result<Driver, Error> {
    let mut driver = Driver::default();
    let pairs = edits.env.iter().filter_map(|pair| pair.split_once('='));
    driver.env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    let mut neighbours = BTreeMap::new();
    for Mount { host_path, container_path } in edits.mounts {
        let name = container_path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let real = match host_path.canonicalize() {
            Ok(real) => real,
            // Such as the socket of a daemon that is not running.
            Err(_) if host_path.starts_with("/run") || host_path.starts_with("/var/run") => {
                continue;
            }
            Err(cause) => {
                let (spec, path) = (spec.display(), host_path.display());
                let remedy = "after an upgrade of the driver, run `nvidia-ctk cdi generate` again";
                let message = format!("the CDI spec {spec} names {path}: {cause}; {remedy}");
                return Err(Error::new(Kind::Local, message));
            }
        };
        if name.starts_with("lib") && name.contains(".so") && is_64_bit(&real) {
            // A spec names libcuda.so.550.54, and programs load libcuda.so.1.
            let dir = host_path.parent().unwrap_or(&host_path).to_owned();
            if !neighbours.contains_key(&dir) {
                neighbours.insert(dir.clone(), files_in(&dir)?);
            }
            let stem = name.split(".so").next().unwrap_or_default();
            let similar = neighbours[&dir].iter().filter(|(other, _)| other.starts_with(stem));
            let links = similar.filter(|(_, path)| path.canonicalize().is_ok_and(|it| it == real));
            let names = links.map(|(other, _)| other.clone()).chain([name.clone()]);
            driver.libraries.extend(names.map(|name| (name, real.clone())));
        } else if container_path.parent().is_some_and(|dir| dir.ends_with("bin")) {
            driver.programs.insert(name, real.clone());
        }
        driver.others.insert(container_path, real);
    }
    Ok(driver)
}
