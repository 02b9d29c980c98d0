//! Keeps a machine's file of credentials as the keeper has them, through rotations and new NATS hosts.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use async_nats::{Client, Subscriber};
use bus_schema::internal::without_generation;
use futures_util::StreamExt;
use tender_client::Connection;
use tracing::{info, warn};

use super::wire::{Asker, Question, fingerprint, nudges};
use crate::cluster::setup::write_private;

/// All machines ask at once, and are served one after another.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Renewal {
    /// None with a login that Tender did not make for a machine.
    nudges: Option<Subscriber>,
    connection: Connection,
    shown: Vec<u8>,
    complaint: String,
}

/// The name of a machine's login, if Tender made it.
pub fn machine_login(connection: &Connection) -> Option<&str> {
    connection.nats_user.as_deref().map(without_generation).filter(|it| it.starts_with("_tender-"))
}

impl Renewal {
    pub async fn start(nats: &Client, connection: &Connection) -> Result<Self> {
        let nudges = match machine_login(connection) {
            Some(login) => Some(nats.subscribe(nudges(login)).await?),
            None => None,
        };
        Ok(Self {
            nudges,
            connection: connection.clone(),
            shown: Vec::new(),
            complaint: String::new(),
        })
    }

    /// Returns the settings each time that they have been renewed. Connections follow the file by themselves.
    pub async fn next(&mut self) -> Connection {
        while let Some(nudges) = &mut self.nudges
            && let Some(nudge) = nudges.next().await
        {
            if nudge.payload == self.shown {
                continue;
            }
            match self.renew().await {
                Ok(now) => {
                    info!("this machine has its newest credentials");
                    return now;
                }
                Err(error) if self.complaint == format!("{error:#}") => {}
                Err(error) => {
                    self.complaint = format!("{error:#}");
                    warn!("cannot renew this machine's credentials: {}", self.complaint);
                }
            }
        }
        std::future::pending().await
    }

    async fn renew(&mut self) -> Result<Connection> {
        let file = self.connection.file();
        let file = file.context("they come from variables: name their file in TENDER_ENV_FILE")?;
        // First to fetch them, and then to show that they work.
        for _ in 0..2 {
            let (held, now) = (Connection::from_env_file(file)?, self.connection.current()?);
            let ca_file = held.ca.clone().filter(|it| it.exists());
            let question = Question::Renew { held: fingerprint(&held), ca_file };
            let answer = Asker::connect(&now).await??.ask(&question, PATIENCE).await?;
            let text = answer.map_err(|refusal| anyhow!(refusal))?;
            if text.is_empty() {
                self.shown = fingerprint(&held);
                return Ok(now);
            }
            replace(file, &text, (now.url != held.url).then_some(now.url)).await?;
        }
        bail!("they keep changing")
    }
}

/// Only by credentials that work from here. `own_url` is that of a variable.
async fn replace(file: &Path, text: &str, own_url: Option<String>) -> Result<()> {
    let mut new = Connection::from_env_text(text, file)?;
    let ca_file = new.ca.take();
    let url = own_url.unwrap_or_else(|| new.url.clone());
    let mut trial = Connection::new(&url);
    (trial.nats_user, trial.password) = (new.nats_user, new.password);
    trial.inline_ca.clone_from(&new.inline_ca);
    Asker::connect(&trial).await?.with_context(|| format!("the new ones do not work at {url}"))?;
    if let Some((ca_file, inline)) = ca_file.zip(new.inline_ca) {
        write_private(&ca_file, &String::from_iter(inline.split(',').map(pem)))?;
    }
    write_private(file, text)
}

fn pem(base64: &str) -> String {
    let lines = base64.as_bytes().chunks(64).map(|line| String::from_utf8_lossy(line) + "\n");
    format!("-----BEGIN CERTIFICATE-----\n{}-----END CERTIFICATE-----\n", String::from_iter(lines))
}
