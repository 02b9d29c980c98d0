//! The cluster that this machine belongs to, for those who name none.

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crate::{Connection, SettingsError};

/// Where `tender init` and `tender join` keep a machine's credentials.
pub const CLUSTER_DIR: &str = "/etc/tender/cluster";
/// The login service writes the caller's credentials here, as in an `env` file, or else why there are none.
pub const LOGIN_SOCKET: &str = "/run/tender-login/socket";
/// A first login waits for every NATS host to take it.
const PATIENCE: Duration = Duration::from_secs(90);
const MAX_ANSWER_BYTES: u64 = 64 * 1024;

/// `None` on a machine that has nothing for this account.
pub(crate) fn connection() -> Option<Result<Connection, SettingsError>> {
    let servers = Path::new(CLUSTER_DIR).join("servers/default/env");
    if File::open(&servers).is_ok() {
        return Some(Connection::from_env_file(&servers));
    }
    Path::new(CLUSTER_DIR).join("login-nodes").exists().then(log_in)
}

pub(crate) fn log_in() -> Result<Connection, SettingsError> {
    let ask = || {
        let (socket, mut answer) = (UnixStream::connect(LOGIN_SOCKET)?, String::new());
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.take(MAX_ANSWER_BYTES).read_to_string(&mut answer).map(|_| answer)
    };
    let cause = match ask() {
        Ok(answer) if answer.starts_with("NATS_URL=") => {
            return Connection::from_env_text(&answer, Path::new(LOGIN_SOCKET));
        }
        Ok(answer) if !answer.is_empty() => return Err(SettingsError(answer)),
        Ok(_) => "it hung up".into(),
        Err(error) => error.to_string(),
    };
    Err(SettingsError(format!(
        "this machine's login service does not answer at {LOGIN_SOCKET} ({cause}): an \
         administrator should look at `systemctl status tender-login`"
    )))
}
