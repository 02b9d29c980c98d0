//! Follows the file or the login service that a connection's settings came from, since a rotation replaces them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use async_nats::{Auth, ConnectOptions, ReconnectToServer, Server};

use crate::site::{LOGIN_SOCKET, log_in};
use crate::{Connection, SettingsError};

/// Settings that are this new are not read again for a first try, which spares each command a second login.
const FRESH_FOR: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(crate) struct Origin(Option<Arc<Reading>>);

struct Reading {
    place: PathBuf,
    gave: Connection,
    at: Instant,
}

/// Settings are the same wherever they came from.
impl PartialEq for Origin {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Origin {}

impl Origin {
    /// Even one who has our own old password must not be given the new one.
    pub fn for_visitor(&self) -> Self {
        Self(self.0.as_deref().map(|Reading { place, gave, at }| {
            let gave = Connection { password: None, ..gave.clone() };
            Arc::new(Reading { place: place.clone(), gave, at: *at })
        }))
    }
}

impl Connection {
    pub(crate) fn coming_from(self, place: &Path) -> Self {
        let reading = Reading { place: place.into(), gave: self.clone(), at: Instant::now() };
        Self { origin: Origin(Some(Arc::new(reading))), ..self }
    }

    /// The `env` file that it follows.
    #[doc(hidden)]
    pub fn file(&self) -> Option<&Path> {
        self.origin.0.as_ref().map(|it| &*it.place).filter(|it| *it != Path::new(LOGIN_SOCKET))
    }

    /// The settings as they are now, which follow nothing. What a variable or the caller has replaced
    /// stays, and so does the user.
    #[doc(hidden)]
    pub fn current(&self) -> Result<Self, SettingsError> {
        let mut own = Self { origin: Origin::default(), ..self.clone() };
        let Some(Reading { gave, .. }) = self.origin.0.as_deref() else { return Ok(own) };
        let now = self.file().map_or_else(log_in, Self::from_env_file)?;
        let login = |it: &Self| (it.nats_user.clone(), it.password.clone());
        if login(&own) == login(gave) && now.user() == gave.user() {
            (own.nats_user, own.password) = login(&now);
            own.tender_user = now.tender_user;
        }
        if own.url == gave.url {
            own.url = now.url;
        }
        if own.inline_ca == gave.inline_ca {
            own.inline_ca = now.inline_ca;
        }
        Ok(own)
    }
}

/// The settings for a client's next try to connect.
#[derive(Clone, Debug)]
pub(crate) struct Latest {
    first: Arc<Connection>,
    now: Arc<Mutex<Connection>>,
}

impl Latest {
    pub fn of(connection: &Connection) -> Self {
        Self { first: Arc::new(connection.clone()), now: Arc::new(connection.clone().into()) }
    }

    pub fn get(&self) -> MutexGuard<'_, Connection> {
        self.now.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Options that keep this up to date, and log in with its password if that is the only credential.
    pub fn options(&self) -> ConnectOptions {
        let (Connection { password, token, creds, nkey, .. }, this) = (&*self.first, self.clone());
        let options = match (password, token, creds, nkey) {
            (Some(_), None, None, None) => ConnectOptions::with_auth_callback(move |_| {
                let mut auth = Auth::new();
                // The address was read whole before the first try.
                (auth.username, auth.password) = this.get().login().unwrap_or_default();
                std::future::ready(Ok(auth))
            }),
            _ => ConnectOptions::new(),
        };
        let this = self.clone();
        options.reconnect_to_server_callback(move |servers, _| this.clone().prepare(servers))
    }

    async fn prepare(self, servers: Vec<Server>) -> Option<ReconnectToServer> {
        let is_first = servers.iter().all(|it| !it.did_connect && it.failed_attempts == 0);
        let is_stale = |it: &Arc<Reading>| !is_first || it.at.elapsed() > FRESH_FOR;
        if self.first.origin.0.as_ref().is_some_and(is_stale) {
            let first = self.first.clone();
            // A file that has gone leaves the last settings, and NATS says whether those still hold.
            if let Ok(Ok(now)) = tokio::task::spawn_blocking(move || first.current()).await {
                *self.get() = now;
            }
        }
        // Left to choose, the library sleeps for a tick of its timer even before its first try.
        let [only] = &servers[..] else { return None };
        is_first.then(|| ReconnectToServer { addr: only.addr.clone(), delay: Some(Duration::ZERO) })
    }
}
