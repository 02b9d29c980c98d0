//! `tender init`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Result, anyhow, ensure};
use bus_schema::{UserName, quote};
use nix::unistd::Group;

use super::tls::Authority;
use super::{DEFAULT_DIR, Host, Kind, Setup, head, hostname, machine_name, nats_config};
use crate::cluster::say;

#[derive(clap::Args)]
pub struct Options {
    /// Where the configuration and the credentials go
    #[arg(long, value_name = "D", default_value = DEFAULT_DIR)]
    dir: PathBuf,
    /// The machines that run nats-server, as HOST[:PORT[:ROUTE_PORT]] [default: as last time, or this one]
    #[arg(long, value_name = "HOSTS", value_delimiter = ',')]
    nats: Vec<Host>,
    /// The Unix groups whose members need no credentials on a login node, or none [default: as last time]
    #[arg(long = "group", value_name = "GROUPS", value_delimiter = ',')]
    groups: Vec<String>,
    /// This is the head node and the first NATS host: start its services [default: if it is new and has no --nats]
    #[arg(long)]
    start: bool,
    /// Encrypt every connection [default: unless every host is loopback]
    #[arg(long)]
    tls: bool,
    /// Let passwords and jobs cross the network unencrypted
    #[arg(long, conflicts_with = "tls")]
    no_tls: bool,
    /// More names or addresses by which clients reach those machines, for their certificates
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    alias: Vec<Host>,
    /// Change the hosts although the new ones will not have the cluster's jobs and settings
    #[arg(long, requires = "nats")]
    abandon_data: bool,
    /// The first administrator [default: admin]
    #[arg(long, value_name = "NAME")]
    admin: Option<UserName>,
    /// Also make credentials for these agents
    #[arg(long = "agent", value_name = "NAMES", value_delimiter = ',')]
    agents: Vec<UserName>,
    /// Beneath this, each new nats-server keeps its data
    #[arg(long, value_name = "S", default_value = nats_config::DEFAULT_STORE)]
    store_dir: PathBuf,
}

pub async fn run(mut options: Options) -> Result<()> {
    let is_default = options.dir == Path::new(DEFAULT_DIR);
    ensure!(is_default || !options.start, "--start: the services look only in {DEFAULT_DIR}");
    for group in options.groups.iter().filter(|group| *group != "none") {
        ensure!(Group::from_name(group)?.is_some(), "--group: there is no group {}", quote(group));
    }
    let only_sets_groups = !options.groups.is_empty()
        && (options.nats.is_empty() && options.alias.is_empty() && options.agents.is_empty())
        && !options.tls;
    let mut setup = Setup::open_or_begin(&options.dir)?;
    let (state, dir) = (&mut setup.state, setup.dir.display().to_string());
    ensure!(state.dev_admin.is_none(), "{dir} belongs to `tender dev`: pass another --dir");
    let is_new = state.hosts.is_empty();
    if is_new && is_default && options.nats.is_empty() {
        options.nats.push(hostname()?.parse().map_err(|it| anyhow!("the hostname: {it}"))?);
        options.start = true;
    }
    if !options.groups.is_empty() {
        state.groups = options.groups.into_iter().filter(|group| group != "none").collect();
    }
    if !options.nats.is_empty() {
        ensure!(
            is_new || options.abandon_data || keeps_data(&state.hosts, &options.nats),
            "nothing was changed: the cluster's jobs, users and roles are stored on {}, and with \
             these hosts NATS would start without them. See \"Three NATS hosts\" and \"Changing the NATS hosts\" in \
             docs/deploy.md, or pass --abandon-data",
            state.hosts.iter().map(Host::to_string).collect::<Vec<_>>().join(", ")
        );
        state.hosts = options.nats;
        state.joining.clear();
    }
    ensure!(!state.hosts.is_empty(), "say where nats-server will run, as in --nats head-1");
    let mut taken = BTreeSet::new();
    for address in state.hosts.iter().flat_map(|host| [host.to_string(), host.route_address()]) {
        ensure!(taken.insert(address.clone()), "--nats: {address} would be used twice");
    }
    state.no_tls = (state.no_tls || options.no_tls) && !options.tls;
    let is_exposed = !state.hosts.iter().all(Host::is_loopback);
    if state.tls.is_some() {
        ensure!(!options.no_tls, "{dir} has TLS, which cannot be taken away");
    } else if options.tls || (is_exposed && !state.no_tls) {
        ensure!(
            is_new || options.tls,
            "nothing was changed: this cluster has no TLS, so its passwords cross the network in \
             clear. Pass --tls, copy every folder again and restart everything, or pass --no-tls"
        );
        state.tls = Some(Authority::new()?);
    }
    if let Some(authority) = &mut state.tls {
        options.alias.into_iter().for_each(|alias| authority.add_alias(alias.name));
    }
    if setup.logins(Kind::Admin).next().is_none() {
        setup.ensure_login(Kind::Admin, &options.admin.map_or_else(|| "admin".parse(), Ok)?)?;
    } else if let Some(name) = options.admin {
        ensure!(
            setup.logins(Kind::Admin).any(|admin| admin.name == name),
            "{dir} has its first administrator: add another with `tender user add {name} --admin`"
        );
    }
    if setup.logins(Kind::Server).next().is_none() {
        setup.ensure_login(Kind::Server, &"default".parse()?)?;
    }
    let agents = options.agents.iter().map(|name| setup.ensure_login(Kind::Agent, name));
    let agents = agents.collect::<Result<Vec<_>>>()?;
    if options.start {
        setup.ensure_login(Kind::LoginNode, &machine_name()?)?;
    }
    setup.save()?;

    let store = absolute(options.store_dir)?;
    for host in &setup.state.hosts {
        nats_config::begin_local(&setup.host_dir(host), &store.join(host.id()))?;
    }
    if setup.state.hosts.len() == 2 {
        say("two NATS servers stop when either does: use one, or three");
    }
    if is_exposed && setup.state.tls.is_none() {
        say("passwords and jobs will cross the network unencrypted, until you pass --tls");
    }
    if options.start {
        return head::start(setup).await;
    }
    if !is_new && only_sets_groups {
        say("the keeper now lets in the members of these groups, and no others");
        return Ok(());
    }
    say(format_args!("wrote {dir}; copy each folder below to the same path where it is used"));
    for host in &setup.state.hosts {
        let config = setup.host_dir(host).join(nats_config::MAIN_FILE);
        say(format_args!("on {}: tender nats-server -c {}", host.name, config.display()));
    }
    let firsts = [Kind::Server, Kind::Admin].map(|kind| setup.logins(kind).next());
    for login in firsts.into_iter().flatten().chain(&agents) {
        let command = match login.kind {
            Kind::Server => "server".into(),
            Kind::Agent => format!("agent --name {}", login.name),
            _ => "whoami".into(),
        };
        say(format_args!("TENDER_ENV_FILE={} tender {command}", setup.env_file(login).display()));
    }
    Ok(())
}

/// Whether all servers stay, and are still a majority. NATS goes on counting one that is taken away.
fn keeps_data(old: &[Host], new: &[Host]) -> bool {
    let stays = |host: &Host| new.iter().any(|it| it.id() == host.id());
    old.iter().all(stays) && 2 * old.len() > new.len()
}
