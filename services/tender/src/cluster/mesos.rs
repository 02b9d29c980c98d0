//! `tender mesos-gateway`, and the one that `tender dev` can start.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tender_client::Connection;
use tender_mesos_gateway::Settings;
use tokio::net::TcpListener;
use tracing::{error, info, warn};

use super::signals::Stop;

#[derive(clap::Args)]
pub struct Options {
    /// Where frameworks find it, as they would a Mesos master
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:5050")]
    listen: SocketAddr,
    /// Let callers with no credentials run tasks, as the user whose NATS login the gateway has
    #[arg(long)]
    allow_anonymous: bool,
    #[command(flatten)]
    tls: super::tls::Options,
}

fn settings(connection: Connection, address: SocketAddr, allow_anonymous: bool) -> Settings {
    let is_local = address.ip().to_canonical().is_loopback();
    let answers_to: fn(&str) -> bool =
        if is_local { tender_dashboard::is_loopback } else { |_| true };
    Settings { connection, allow_anonymous, answers_to, tls: None, takes_passwords: is_local }
}

pub async fn run(options: Options) -> Result<()> {
    let (stop, connection) = (Stop::on_signals()?, Connection::from_env()?);
    connection.servers()?;
    let tls = options.tls.acceptor()?;
    let takes_passwords = tls.is_some() || options.tls.trusts_plain(options.listen);
    ensure!(
        takes_passwords || options.allow_anonymous,
        "beyond loopback the gateway takes passwords only over TLS: give --tls-cert and --tls-key, or \
         --behind-proxy if a proxy adds TLS"
    );
    // Each framework takes three sockets.
    getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))
        .context("cannot raise the limit on open files")?;
    let socket = TcpListener::bind(options.listen).await.with_context(|| {
        format!("cannot listen on {} (give --listen another address)", options.listen)
    })?;
    let address = socket.local_addr()?;
    if options.allow_anonymous {
        let user = connection.user().context("--allow-anonymous needs a login to lend")?;
        warn!("whoever can reach {address} may run tasks as {user}, without credentials");
    }
    info!("the Mesos gateway is ready at http{}://{address}", if tls.is_some() { "s" } else { "" });
    let settings =
        Settings { tls, takes_passwords, ..settings(connection, address, options.allow_anonymous) };
    stop.unless(tender_mesos_gateway::serve(socket, settings)).await;
    Ok(())
}

/// Needs no credentials. A thread of its own serves, so that no framework holds up an actor.
pub fn start_open(socket: TcpListener, connection: Connection) -> Result<SocketAddr> {
    let (address, socket) = (socket.local_addr()?, socket.into_std()?);
    actix::Arbiter::new().spawn(async move {
        match TcpListener::from_std(socket) {
            Ok(socket) => {
                tender_mesos_gateway::serve(socket, settings(connection, address, true)).await;
            }
            Err(error) => error!(%error, "cannot serve the Mesos gateway"),
        }
    });
    Ok(address)
}
