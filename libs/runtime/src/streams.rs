//! Making JetStream streams, with as many replicas as they should have.

use async_nats::jetstream::context::{CreateStreamErrorKind, GetStreamErrorKind};
use async_nats::jetstream::stream::{Config, Stream};
use async_nats::jetstream::{Context, ErrorCode};

use crate::RuntimeError;

const CLUSTER_REPLICAS: usize = 3;

/// How many NATS servers keep a copy of each stream.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Replicas {
    /// Three if JetStream is clustered, and otherwise one.
    #[default]
    Auto,
    Exactly(usize),
}

/// `None` if JetStream says that there is no such stream.
pub async fn find(jetstream: &Context, name: &str) -> Result<Option<Stream>, RuntimeError> {
    match jetstream.get_stream(name).await {
        Ok(stream) => Ok(Some(stream)),
        Err(error) => match error.kind() {
            GetStreamErrorKind::JetStream(it) if it.error_code() == ErrorCode::STREAM_NOT_FOUND => {
                Ok(None)
            }
            _ => Err(RuntimeError::failed(format!("open the stream {name}"), error)),
        },
    }
}

/// Opens the stream, making it if there is none.
pub async fn open(
    jetstream: &Context,
    mut config: Config,
    replicas: Replicas,
) -> Result<Stream, RuntimeError> {
    if let Some(stream) = find(jetstream, &config.name).await? {
        return Ok(stream);
    }
    config.num_replicas = replicas.on_a_cluster();
    let mut made = jetstream.create_stream(&config).await;
    // Asking is surer than guessing from the greeting, which a leaf node gives as if it were alone.
    if let Err(CreateStreamErrorKind::JetStream(error)) = made.as_ref().map_err(|it| it.kind())
        && error.error_code() == ErrorCode::STREAM_REPLICAS_NOT_SUPPORTED
        && replicas == Replicas::Auto
    {
        config.num_replicas = 1;
        made = jetstream.create_stream(&config).await;
    }
    let Config { name, num_replicas, .. } = config;
    let remedy = if num_replicas > 1 {
        " (start as many NATS servers, or pass `tender server --replicas 1`)"
    } else {
        ""
    };
    let action = format!("make the stream {name} with {num_replicas} replica(s){remedy}");
    made.map_err(|cause| RuntimeError::failed(action, cause))
}

/// Gives a stream that has too few replicas more, and tells how many it then has. It never takes any away.
pub async fn raise(
    jetstream: &Context,
    stream: &Stream,
    replicas: Replicas,
) -> Result<Option<usize>, RuntimeError> {
    let (info, wanted) = (stream.cached_info(), replicas.on_a_cluster());
    let clustered = info.cluster.as_ref().is_some_and(|cluster| cluster.name.is_some());
    if info.config.num_replicas >= wanted || (replicas == Replicas::Auto && !clustered) {
        return Ok(None);
    }
    let Config { name, num_replicas: had, .. } = &info.config;
    let action = format!("raise the stream {name} from {had} to {wanted} replicas");
    let raised = jetstream.update_stream(Config { num_replicas: wanted, ..info.config.clone() });
    raised.await.map(|_| Some(wanted)).map_err(|cause| RuntimeError::failed(action, cause))
}

impl Replicas {
    fn on_a_cluster(self) -> usize {
        match self {
            Self::Auto => CLUSTER_REPLICAS,
            Self::Exactly(count) => count,
        }
    }
}
