//! Starts the head node's services from its folder.

use std::fs;
use std::os::unix::fs::{lchown, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use nix::unistd::User;

use super::{Kind, Setup, machine_name};
use crate::cluster::{say, units};

pub async fn start(setup: Setup) -> Result<()> {
    let (name, host) = (machine_name()?, setup.state.hosts.first().context("there is no host")?);
    let folder = setup.host_dir(host);
    link_short_name(&setup)?;
    if units::can_start() {
        give_to_nats(&folder).with_context(|| format!("cannot hand over {}", folder.display()))?;
    }
    setup.reload()?;
    for other in &setup.state.hosts[1..] {
        say(format_args!(
            "on {}, a copy of {} must belong to nats, and tender-nats must run",
            other.name,
            setup.host_dir(other).display()
        ));
    }
    let mut services = vec!["nats", "server", "keeper", "login"];
    services.extend(setup.logins(Kind::Agent).any(|it| it.name == name).then_some("agent"));
    let (connection, groups) = (setup.connection()?, Vec::from_iter(setup.state.groups.clone()));
    // The keeper needs the folder.
    drop(setup);
    units::start(&services, &connection, &name).await?;
    match groups.is_empty() {
        true => say("`tender init --group GROUP` lets the members of a Unix group use the cluster"),
        false => say(format_args!("the members of {} may use the cluster", groups.join(", "))),
    }
    say("`tender invite` makes a token by which more machines join");
    Ok(())
}

/// Makes the first host's folder this machine's, since the unit knows only its short name.
pub(super) fn link_short_name(setup: &Setup) -> Result<()> {
    let Some(host) = setup.state.hosts.first() else { return Ok(()) };
    let short = setup.host_dir(host).with_file_name(machine_name()?.as_str());
    if !short.exists() {
        symlink(host.id(), &short).with_context(|| format!("cannot make {}", short.display()))?;
    }
    Ok(())
}

fn give_to_nats(folder: &Path) -> Result<()> {
    let nats = User::from_name("nats")?.context("there is no account nats: install nats-server")?;
    for file in
        fs::read_dir(folder)?.map(|entry| entry.map(|it| it.path())).chain([Ok(folder.into())])
    {
        lchown(file?, Some(nats.uid.as_raw()), None)?;
    }
    Ok(())
}
