//! Turns what would run on the host into the same in a container of its image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bus_schema::internal::ImageSupport;
use bus_schema::task::ProcessSpec;
use bus_schema::v1::Reason;
use tender_host::cgroup::Isolation;
use tender_host::machine::Account;
use tender_images::driver::{Driver, LIBRARY_DIR, PROGRAM_DIR};
use tender_launcher::{self as launcher, Connection, LaunchSpec, Volume};

use super::agent_error;
use super::pulls::{Parts, Waiting};
use crate::core::Outcome;
use crate::{Config, job_socket};

pub(crate) fn image_support(connection: &Connection) -> ImageSupport {
    match (launcher::container_runtime(), &connection.snapshot.isolation) {
        (Err(why), _) => ImageSupport::Unable(why),
        (_, Isolation::Unisolated { .. }) => {
            ImageSupport::Unable("it cannot isolate tasks; run `tender doctor` there".into())
        }
        _ => ImageSupport::Ready,
    }
}

pub(super) fn build(waited: Waiting, parts: Parts, config: &Config) -> Result<LaunchSpec, Outcome> {
    let Waiting { mut launch, account, .. } = waited;
    let (process, defaults) = (&mut launch.process, parts.image.defaults());
    process.command = defaults.argv(process.entrypoint.as_deref(), &process.command);
    if process.command.is_empty() {
        let message = "the command never ran: its image has no entrypoint or command; give one";
        return Err(Outcome::NotRun { reason: Reason::ExecFailed, message: message.into() });
    }
    process.env = variables(&parts).chain(std::mem::take(&mut process.env)).collect();
    let gpus = launch.allocation.gpus.clone();
    let mut spec = super::spec::build(launch, config, account.clone())?;
    let sandbox = config.launcher.files(&spec.allocation.id).sandbox;
    let container = furnish(&mut spec.process, parts, &account, &gpus, sandbox, config);
    let container = container.map_err(|cause| agent_error(&config.name, cause))?;
    spec.allocation.container = Some(Box::new(container));
    Ok(spec)
}

pub(super) fn variables(parts: &Parts) -> impl Iterator<Item = (String, String)> {
    parts.image.defaults().variables().map(|(name, value)| (name.to_owned(), value.to_owned()))
}

/// The container for a process, whose variables and working folder are completed to suit it.
pub(super) fn furnish(
    process: &mut ProcessSpec,
    parts: Parts,
    account: &Account,
    gpus: &[String],
    sandbox: PathBuf,
    config: &Config,
) -> Result<launcher::Container, String> {
    let (runtime, rootfs) = (launcher::container_runtime()?, parts.image.rootfs());
    let driver = (!gpus.is_empty()).then_some(parts.driver).transpose();
    let mut driver = driver.map_err(|error| error.to_string())?;
    if let Some((driver, branch)) = driver.as_mut().zip(config.gpus.upgradable_driver(gpus)) {
        driver.prefer_newer(rootfs, branch).map_err(|error| error.to_string())?;
    }
    let own_places = sandbox.ancestors().take(2).map(PathBuf::from).collect();
    let volumes = volumes(process, [sandbox, job_socket::folder(&config.launcher)]);
    let mut folders = vec!["/tmp".into()];
    folders.extend(process.env.get("HOME").map(PathBuf::from));
    if process.workdir.is_none() {
        let own = parts.image.defaults().working_dir.as_deref().filter(|dir| !dir.is_empty());
        process.workdir = own.map(|dir| Path::new("/").join(dir).display().to_string());
        folders.extend(process.workdir.iter().map(PathBuf::from));
    }
    if let Some(driver) = &driver {
        add_driver(&mut process.env, driver);
    }
    // Nothing here obeys it, but CUDA's images set it to `all`, and programs read it.
    let visible = if gpus.is_empty() { "void".into() } else { gpus.join(",") };
    process.env.insert("NVIDIA_VISIBLE_DEVICES".into(), visible);
    let Account { name, uid, gid, .. } = account;
    Ok(launcher::Container {
        runtime,
        host_files: driver.map(|driver| driver.mounts(rootfs)).unwrap_or_default(),
        rootfs: rootfs.into(),
        volumes,
        own_places,
        folders,
        passwd_line: format!("{name}:x:{uid}:{gid}::{}:/bin/sh", account.home.display()),
        group_line: format!("{name}:x:{gid}:"),
    })
}

fn volumes(asked: &ProcessSpec, ours: [PathBuf; 2]) -> Vec<Volume> {
    let named = asked.volumes.iter().map(|volume| Volume {
        source: volume.source.clone().into(),
        target: volume.target.as_ref().unwrap_or(&volume.source).into(),
        read_only: volume.read_only,
        optional: false,
    });
    let mut volumes: Vec<_> = named.collect();
    let is_there =
        |dir: &Path| dir.parent().is_none() || volumes.iter().any(|it| dir.starts_with(&it.target));
    let workdir = asked.workdir.as_deref().map(Path::new);
    let workdir =
        workdir.filter(|dir| !is_there(dir)).map(|dir| Volume::in_place(dir.into(), true));
    volumes.extend(workdir.into_iter().chain(ours.map(|dir| Volume::in_place(dir, false))));
    // Outer ones first, or they would hide those within.
    volumes.sort_by_key(|volume| volume.target.components().count());
    volumes
}

fn add_driver(env: &mut BTreeMap<String, String>, driver: &Driver) {
    for (name, value) in &driver.env {
        env.entry(name.clone()).or_insert_with(|| value.clone());
    }
    for (name, dir) in [("LD_LIBRARY_PATH", LIBRARY_DIR), ("PATH", PROGRAM_DIR)] {
        let list = env.entry(name.into()).or_default();
        if !list.split(':').any(|listed| listed == dir) {
            *list = if list.is_empty() { dir.into() } else { format!("{list}:{dir}") };
        }
    }
}
