//! Connecting while NATS may be reloading, as it does for each change of logins.
//!
//! A reload turns away every client that is halfway in, as if its password were wrong.

use std::time::{Duration, Instant};

use async_nats::{Client, ConnectError, ConnectOptions, ServerAddr};

/// After this many refusals in a row, a login is really refused.
pub(crate) const TRIES: usize = 3;
/// A slower failure is of the network.
const AT_ONCE: Duration = Duration::from_secs(2);

pub async fn dial(options: ConnectOptions, servers: &[ServerAddr]) -> Result<Client, ConnectError> {
    let began = Instant::now();
    for _ in 1..TRIES {
        match options.clone().connect(servers).await {
            Err(_) if began.elapsed() < AT_ONCE => {}
            outcome => return outcome,
        }
    }
    options.connect(servers).await
}
