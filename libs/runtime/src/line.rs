//! A connection to NATS that can be hung up at any time.
//!
//! The client writes nothing until it has read all that has come, so under a flood it can neither
//! unsubscribe nor close. Only dropping its runtime ends that.

use async_nats::{Client, ConnectOptions, ServerAddr};
use tokio::sync::oneshot;

use crate::RuntimeError;

/// Dropping it closes the connection, whatever that is doing.
pub struct Line {
    pub client: Client,
    _hang_up: oneshot::Sender<()>,
}

fn failed(cause: impl std::fmt::Display) -> RuntimeError {
    RuntimeError::failed("open another connection to NATS", cause)
}

impl Line {
    pub(crate) async fn open(
        options: ConnectOptions,
        servers: Vec<ServerAddr>,
    ) -> Result<Self, RuntimeError> {
        let (hang_up, hung_up) = oneshot::channel::<()>();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(failed)?;
        let connecting = runtime.spawn(options.connect(servers));
        let thread = std::thread::Builder::new().name("nats-line".into());
        thread.spawn(move || drop(runtime.block_on(hung_up))).map_err(failed)?;
        let client = connecting.await.map_err(failed)?.map_err(failed)?;
        Ok(Self { client, _hang_up: hang_up })
    }
}
