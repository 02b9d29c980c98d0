//! Who is logged in. A session is a connection to NATS as that user, so the API decides what they see.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use axum::http::StatusCode;
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use tender_client::{Client, Connection, Error};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info};

use super::failure::Failure;
use crate::view::lock;

const MAX_SESSIONS: usize = 256;
const MAX_SESSIONS_PER_USER: usize = 8;
pub const LIFETIME: Duration = Duration::from_secs(12 * 3600);
/// A session that is in use has its password tried again this often, which ends a revoked user's.
const CHECK_EVERY: Duration = Duration::from_secs(5);
const CHECK_PATIENCE: Duration = Duration::from_secs(2);
/// While NATS cannot be asked, a session that is in use is trusted for so long.
const TRUSTED_FOR: Duration = Duration::from_secs(600);
const MAX_IDLE: Duration = Duration::from_secs(3600);
const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// With the delay, this bounds how fast passwords can be guessed.
const LOGINS_AT_ONCE: usize = 4;
const FAILURE_DELAY: Duration = Duration::from_secs(1);
const REQUEST_PATIENCE: Duration = Duration::from_secs(2);

struct Session {
    client: Client,
    connection: Connection,
    began: Instant,
    checked: Instant,
    /// Since when NATS could not be asked.
    doubted: Option<Instant>,
}

impl Session {
    fn is_over(&self) -> bool {
        self.began.elapsed() > LIFETIME
            || self.client.is_revoked()
            || self.checked.elapsed() > MAX_IDLE
            || self.doubted.is_some_and(|since| since.elapsed() > TRUSTED_FOR)
    }
}

pub struct Sessions {
    own: Connection,
    by_token: Mutex<HashMap<String, Session>>,
    logins: Arc<Semaphore>,
}

impl Sessions {
    pub fn start(own: &Connection) -> Arc<Self> {
        let logins = Arc::new(Semaphore::new(LOGINS_AT_ONCE));
        let sessions = Arc::new(Self { own: own.clone(), by_token: Mutex::default(), logins });
        tokio::spawn(keep_sweeping(Arc::downgrade(&sessions)));
        sessions
    }

    /// With none of our credentials but a client certificate.
    fn way_for(&self, login: &str, password: String) -> Connection {
        let mut way = self.own.for_visitor(login, password);
        (way.cert, way.key) = (self.own.cert.clone(), self.own.key.clone());
        way
    }

    /// Returns the new session's token.
    pub async fn begin(&self, login: &str, password: String) -> Result<String, Failure> {
        let turn = self.logins.clone().try_acquire_owned().map_err(|_| {
            Failure(StatusCode::TOO_MANY_REQUESTS, "too many logins at once: try again".into())
        })?;
        let connection = self.way_for(login, password);
        let client = match Client::connect(&connection).await {
            Err(Error::Connect { login_refused: true, .. }) => {
                // Its name is left out, since people type passwords there too.
                info!("a login to the dashboard was refused");
                // In a task, so that a caller who hangs up does not free its turn early.
                tokio::spawn(async move {
                    sleep(FAILURE_DELAY).await;
                    drop(turn)
                });
                let message = "NATS does not accept that name and password".into();
                return Err(Failure(StatusCode::UNAUTHORIZED, message));
            }
            other => other?.with_patience(REQUEST_PATIENCE),
        };
        self.require_password_checks().await?;
        let (token, now, user) = (random_text()?, Instant::now(), &client.user().clone());
        let mut sessions = lock(&self.by_token);
        let own = sessions.iter().filter(|(_, session)| session.client.user() == user);
        if own.clone().count() >= MAX_SESSIONS_PER_USER {
            let stalest = own.min_by_key(|(_, it)| it.checked).map(|(token, _)| token.clone());
            sessions.retain(|token, _| Some(token) != stalest.as_ref());
        }
        if sessions.len() >= MAX_SESSIONS {
            let message = format!("{MAX_SESSIONS} sessions are open: try later, or another server");
            return Err(Failure(StatusCode::SERVICE_UNAVAILABLE, message));
        }
        let session = Session { client, connection, began: now, checked: now, doubted: None };
        sessions.insert(token.clone(), session);
        info!(%user, "logged in to the dashboard");
        Ok(token)
    }

    pub fn end(&self, token: &str) {
        lock(&self.by_token).remove(token);
    }

    pub async fn client(&self, token: &str) -> Option<Client> {
        let (client, connection) = {
            let sessions = lock(&self.by_token);
            let session = sessions.get(token).filter(|session| !session.is_over())?;
            if session.checked.elapsed() < CHECK_EVERY {
                return Some(session.client.clone());
            }
            (session.client.clone(), session.connection.clone())
        };
        let outcome = timeout(CHECK_PATIENCE, Client::connect(&connection)).await;
        if matches!(&outcome, Ok(Err(Error::Connect { login_refused: true, .. }))) {
            info!(user = %client.user(), "NATS no longer accepts a user, whose session ends");
            self.end(token);
        }
        let mut sessions = lock(&self.by_token);
        let (session, now) = (sessions.get_mut(token)?, Instant::now());
        session.checked = now;
        session.doubted = match outcome {
            Ok(Ok(_)) => None,
            failed => {
                debug!(cause = ?failed.map(Result::err), "a session could not be checked");
                session.doubted.or(Some(now))
            }
        };
        Some(client)
    }

    /// A NATS with no users, or one that takes our client certificate for a name, accepts any
    /// password. Anybody could then log in as anybody.
    async fn require_password_checks(&self) -> Result<(), Failure> {
        let nobody = self.way_for("_tender-dashboard-probe", random_text()?);
        match Client::connect(&nobody).await {
            Err(Error::Connect { login_refused: true, .. }) => Ok(()),
            Err(error) => Err(error.into()),
            Ok(_) => {
                let message = "nobody can log in, since NATS accepts any password from this \
                    server: give NATS users with passwords, or use `tender logs`";
                Err(Failure(StatusCode::FORBIDDEN, message.into()))
            }
        }
    }
}

fn random_text() -> Result<String, Failure> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| {
        Failure(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot get random bytes: {error}"))
    })?;
    Ok(URL_SAFE_NO_PAD.encode(bytes))
}

async fn keep_sweeping(sessions: Weak<Sessions>) {
    loop {
        sleep(SWEEP_EVERY).await;
        let Some(sessions) = sessions.upgrade() else { return };
        lock(&sessions.by_token).retain(|_, session| !session.is_over());
    }
}
