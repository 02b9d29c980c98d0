//! What each service tells `tender doctor` of its machine. NATS proves who speaks, by the subject.

use std::path::PathBuf;

use anyhow::{Result, bail};
use async_nats::Client;
use bus_schema::UserName;
use futures_util::StreamExt;
use nix::sys::statvfs::statvfs;
use serde::{Deserialize, Serialize};
use tender_cli::moments::now_ms;
use tender_client::Connection;
use tender_runtime::Bus;
use tracing::warn;

use crate::cluster::keeper::renewal::machine_login;
use crate::cluster::setup::machine_name;

pub const CALL: &str = "tender.keeper.checkup";

/// It is long, since agents are denied Tender's short subjects.
pub fn reports(login: &str) -> String {
    format!("tender.keeper.report.from.{login}")
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    #[default]
    Agent,
    Server,
    Keeper,
    LoginNode,
    NatsHost,
}

/// What a service has to look after.
#[derive(Default)]
pub struct Post {
    pub role: Role,
    /// A folder that it writes to.
    pub disk: Option<PathBuf>,
    /// That of `--tls-cert`, in seconds since 1970.
    pub certificate_ends: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub role: Role,
    pub machine: UserName,
    pub version: String,
    pub now_ms: u64,
    /// In bytes: what is free, and the whole.
    pub disk: Option<(u64, u64)>,
    pub certificate_ends: Option<u64>,
}

pub fn start(bus: &Bus, connection: &Connection, post: Post) {
    let (nats, connection) = (bus.client().clone(), connection.clone());
    actix::spawn(async move {
        if let Err(error) = answer(&nats, &connection, post).await {
            warn!("`tender doctor` will not hear of this machine: {error:#}");
        }
    });
}

pub async fn answer(nats: &Client, connection: &Connection, post: Post) -> Result<()> {
    let Some(login) = machine_login(connection) else { return Ok(()) };
    let mut calls = nats.subscribe(CALL).await?;
    while calls.next().await.is_some() {
        let Post { role, certificate_ends, .. } = post;
        // The keeper's folder may be on a machine that has no NATS, and so no such disk.
        let disk = post.disk.as_ref().and_then(|folder| statvfs(folder).ok()).map(|it| {
            [it.blocks_available(), it.blocks()]
                .map(|n| n.saturating_mul(it.fragment_size()))
                .into()
        });
        let (machine, version) = (machine_name()?, env!("CARGO_PKG_VERSION").into());
        let report = Report { role, machine, version, now_ms: now_ms(), disk, certificate_ends };
        nats.publish(reports(login), serde_json::to_vec(&report)?.into()).await?;
    }
    bail!("NATS has ended the subscription")
}
