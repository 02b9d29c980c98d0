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
    let Waiting { mut launch, account, .. } = waited;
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

    launch.process.command =
        defaults.argv(launch.process.entrypoint.as_deref(), &launch.process.command);
    if launch.process.command.is_empty() {
        let message = "the command never ran: its image has no entrypoint or command; give one";
        return Err(Outcome::NotRun { reason: Reason::ExecFailed, message: message.into() });
    }
    let of_image = defaults.variables().map(|(name, value)| (name.to_owned(), value.to_owned()));
    launch.process.env = of_image.chain(std::mem::take(&mut launch.process.env)).collect();
    let gpus = launch.allocation.gpus.join(",");

    let mut spec = super::spec::build(launch, config, account.clone())?;
    let sandbox = config.launcher.files(&spec.allocation.id).sandbox;
    let volumes = volumes(&spec.process, sandbox);
    let mut folders = vec!["/tmp".into()];
    folders.extend(spec.process.env.get("HOME").map(PathBuf::from));
    if spec.process.workdir.is_none() {
        let own = defaults.working_dir.as_deref().filter(|dir| !dir.is_empty());
        spec.process.workdir = own.map(|dir| Path::new("/").join(dir).display().to_string());
        folders.extend(spec.process.workdir.iter().map(PathBuf::from));
    }
    if let Some(driver) = &driver {
        add_driver(&mut spec.process.env, driver);
    }
    // Nothing here obeys it, but CUDA's images set it to `all`, and programs read it.
    spec.process.env.insert(
        "NVIDIA_VISIBLE_DEVICES".into(),
        if gpus.is_empty() { "void".into() } else { gpus },
    );
    let (Account { name, uid, gid, .. }, rootfs) = (&account, parts.image.rootfs());
    spec.allocation.container = Some(Box::new(launcher::Container {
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

fn volumes(asked: &ProcessSpec, sandbox: PathBuf) -> Vec<Volume> {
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
