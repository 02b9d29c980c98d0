//! Turns what would run on the host into the same in a container of its image.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bus_schema::internal::{Container, ImageSupport};
use bus_schema::v1::Reason;
use tender_host::cgroup::Isolation;
use tender_host::machine::Account;
use tender_images::driver::{Driver, LIBRARY_DIR, PROGRAM_DIR};
use tender_launcher::{self as launcher, Connection, LaunchSpec, Volume};

use super::agent_error;
use super::pulls::{Parts, Waiting};
use crate::Config;
use crate::core::Outcome;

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
    let Waiting { mut launch, container: asked, account, since, .. } = waited;
    let (agent, defaults) = (&config.name, parts.image.defaults());
    let runtime = launcher::container_runtime().map_err(|why| agent_error(agent, why))?;
    let mut driver = match launch.allocation.gpus.is_empty() {
        true => None,
        false => Some(parts.driver.map_err(|error| agent_error(agent, error))?),
    };
    if let Some((driver, branch)) =
        driver.as_mut().zip(config.gpus.upgradable_driver(&launch.allocation.gpus))
    {
        driver
            .prefer_newer(parts.image.rootfs(), branch)
            .map_err(|error| agent_error(agent, error))?;
    }

    launch.command = defaults.argv(asked.entrypoint.as_deref(), &launch.command);
    if launch.command.is_empty() {
        let message = "the command never ran: its image has no entrypoint or command; give one";
        return Err(Outcome::NotRun { reason: Reason::ExecFailed, message: message.into() });
    }
    let of_image = defaults.variables().map(|(name, value)| (name.to_owned(), value.to_owned()));
    launch.env = of_image.chain(std::mem::take(&mut launch.env)).collect();
    // The warning is timed from here, and the limit has been running since the pull began.
    let left = |limit| Duration::from(limit).saturating_sub(since.elapsed()).into();
    launch.allocation.time_limit = launch.allocation.time_limit.map(left);
    let gpus = launch.allocation.gpus.join(",");

    let mut spec = super::spec::build(launch, config, account.clone())?;
    let sandbox = config.launcher.files(&spec.id).sandbox;
    let volumes = volumes(&asked, spec.workdir.as_deref(), sandbox);
    let mut folders = vec!["/tmp".into()];
    folders.extend(spec.env.get("HOME").map(PathBuf::from));
    if spec.workdir.is_none() {
        let own = defaults.working_dir.as_deref().filter(|dir| !dir.is_empty());
        spec.workdir = own.map(|dir| Path::new("/").join(dir));
        folders.extend(spec.workdir.clone());
    }
    if let Some(driver) = &driver {
        add_driver(&mut spec.env, driver);
    }
    // Nothing here obeys it, but CUDA's images set it to `all`, and programs read it.
    spec.env.insert(
        "NVIDIA_VISIBLE_DEVICES".into(),
        if gpus.is_empty() { "void".into() } else { gpus },
    );
    let (Account { name, uid, gid, .. }, rootfs) = (&account, parts.image.rootfs());
    spec.options.container = Some(Box::new(launcher::Container {
        runtime,
        host_files: driver.map(|driver| driver.mounts(rootfs)).unwrap_or_default(),
        rootfs: rootfs.into(),
        volumes,
        folders,
        passwd_line: format!("{name}:x:{uid}:{gid}::{}:/bin/sh", account.home.display()),
        group_line: format!("{name}:x:{gid}:"),
    }));
    Ok(spec)
}

fn volumes(asked: &Container, workdir: Option<&Path>, sandbox: PathBuf) -> Vec<Volume> {
    let named = asked.volumes.iter().map(|volume| Volume {
        source: volume.source.clone().into(),
        target: volume.target.as_ref().unwrap_or(&volume.source).into(),
        read_only: volume.read_only,
        optional: false,
    });
    let mut volumes: Vec<_> = named.collect();
    let is_there =
        |dir: &Path| dir.parent().is_none() || volumes.iter().any(|it| dir.starts_with(&it.target));
    let workdir =
        workdir.filter(|dir| !is_there(dir)).map(|dir| Volume::in_place(dir.into(), true));
    volumes.extend(workdir.into_iter().chain([Volume::in_place(sandbox, false)]));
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
