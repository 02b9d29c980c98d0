//! Starts the head node's services from its folder.

use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};

use super::{Kind, Setup, machine_name};
use crate::cluster::{say, units};

pub async fn start(setup: Setup) -> Result<()> {
    let (name, host) = (machine_name()?, setup.state.hosts.first().context("there is no host")?);
    link_short_name(&setup.host_dir(host))?;
    setup.reload()?;
    for other in &setup.state.hosts[1..] {
        say(format_args!(
            "on {}, tender-nats must run from a copy of {}",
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

/// Makes a NATS host's folder this machine's, since the unit knows only its short name.
pub fn link_short_name(folder: &Path) -> Result<()> {
    let short = folder.with_file_name(machine_name()?.as_str());
    if let Some(name) = folder.file_name().filter(|_| !short.exists()) {
        symlink(name, &short).with_context(|| format!("cannot make {}", short.display()))?;
    }
    Ok(())
}
