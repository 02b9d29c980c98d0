//! How other machines speak with the keeper. NATS proves who asks, since the login is in the subject.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use async_nats::connection::State;
use async_nats::{ConnectError, Request};
use bus_schema::UserName;
use flate2::Compression;
use flate2::read::{GzDecoder, GzEncoder};
use serde::{Deserialize, Serialize};
use tender_client::{Connection, dial};
use tracing::warn;

use super::seal::Seal;

const MAX_ANSWER_BYTES: u64 = 64 << 20;
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Question {
    /// From a token, for a machine's credentials. `held` is the password that the machine has already.
    Join { name: UserName, held: Option<String> },
    /// From a login node, for the credentials of an account that its kernel vouches for.
    Admit { account: String, groups: Vec<String> },
    /// From a token, to make this machine a NATS host. The answer is its id and its files, in JSON.
    JoinNats { hostname: String },
    /// From a NATS host, for the files of its folder, in JSON. The answer is empty if it has this digest.
    HostFiles { id: String, dir: PathBuf, digest: Vec<u8> },
    /// From a machine, for its credentials. The answer is empty if they have this [`fingerprint`].
    Renew { held: Vec<u8>, ca_file: Option<PathBuf> },
}

/// A file's text, or a refusal.
pub type Answer = Result<String, String>;

/// It is long, since agents are denied Tender's short subjects.
pub fn questions(nats_user: &str) -> String {
    format!("tender.keeper.question.from.{nats_user}")
}

/// Where the keeper repeats the [`fingerprint`] that a machine has not shown yet.
pub fn nudges(login: &str) -> String {
    format!("tender.keeper.nudge.{login}")
}

/// Stands for all in a machine's credentials that the keeper may change.
pub fn fingerprint(it: &Connection) -> Vec<u8> {
    digest(&format!("{:?}", (&it.url, &it.nats_user, &it.password, &it.inline_ca)))
}

/// Unlike an inbox, it is closed to agents.
pub fn answers(nats_user: &str) -> String {
    format!("tender.keeper.answer.{nats_user}")
}

pub fn digest(text: &str) -> Vec<u8> {
    ring::digest::digest(&ring::digest::SHA256, text.as_bytes()).as_ref().into()
}

/// Compressed, since the users of thousands of agents would not fit a message.
pub fn encode(answer: &Answer) -> Result<Vec<u8>> {
    let (json, mut bytes) = (serde_json::to_vec(answer)?, Vec::new());
    GzEncoder::new(&json[..], Compression::default()).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub struct Asker {
    pub nats: async_nats::Client,
    subject: String,
    seal: Seal,
}

impl Asker {
    /// The outer error is of the settings, and the inner one of the connection.
    pub async fn connect(connection: &Connection) -> Result<Result<Self, ConnectError>> {
        // The subjects and the seal are of one login, so it must not change under them.
        let connection = &connection.current()?;
        let user = connection.nats_user.as_deref().context("NATS_USER is not set")?;
        let seal = Seal::new(connection.password.as_deref().unwrap_or_default())?;
        let options = connection.options()?.custom_inbox_prefix(answers(user));
        let options = options.ping_interval(Duration::from_secs(5)).max_reconnects(None);
        let options =
            options.reconnect_delay_callback(|tries| RECONNECT_PAUSE * u32::from(tries > 1));
        let nats = dial(options, &connection.servers()?).await;
        Ok(nats.map(|nats| Self { nats, subject: questions(user), seal }))
    }

    /// For a service, which may start long before NATS.
    pub async fn connect_patiently(connection: &Connection) -> Result<Self> {
        let mut last = None;
        loop {
            match Self::connect(connection).await? {
                Ok(asker) => return Ok(asker),
                Err(error) if last.replace(error.kind()) == Some(error.kind()) => {}
                Err(error) => warn!(address = connection.address(), "waiting for NATS: {error}"),
            }
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }

    /// An error means that the keeper was not heard.
    pub async fn ask(&self, question: &Question, patience: Duration) -> Result<Answer> {
        if self.nats.connection_state() != State::Connected {
            bail!("this machine is not connected to NATS: that is down, or has removed its login");
        }
        let question = self.seal.close(serde_json::to_vec(question)?, &[])?;
        let request = Request::new().payload(question.clone().into());
        let reply = self.nats.send_request(self.subject.clone(), request.timeout(Some(patience)));
        let reply = reply.await.map_err(|error| {
            anyhow!("the keeper does not answer ({error}): see `systemctl status tender-keeper` on the head node")
        })?;
        let answer = self.seal.open(&reply.payload, &question);
        let answer = answer.context("the keeper no longer knows this login")?;
        Ok(serde_json::from_reader(GzDecoder::new(&answer[..]).take(MAX_ANSWER_BYTES))?)
    }
}
