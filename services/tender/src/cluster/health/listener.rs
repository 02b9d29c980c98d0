//! An HTTP server on which no client can hold memory or a connection for long.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::{debug, warn};

/// Further clients wait in the kernel's backlog.
const MAX_CLIENTS: usize = 256;
/// Cookies are not kept apart by port, so a browser may bring those of other local programs.
const MAX_HEADER_BYTES: usize = 32 * 1024;
/// For a request's headers, counted from the last response, so it also ends idle connections.
const HEADER_PATIENCE: Duration = Duration::from_secs(5);
/// After so long a connection takes no further request, and has as long again to finish its last.
const LIFETIME: Duration = Duration::from_secs(30);

pub async fn serve(socket: TcpListener, tls: Option<TlsAcceptor>, routes: Router) {
    let clients = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(turn) = clients.clone().acquire_owned().await {
        match socket.accept().await {
            Ok((stream, _)) => {
                let (routes, tls) = (routes.clone(), tls.clone());
                tokio::spawn(async move {
                    if let Err(error) = greet(stream, tls, routes).await {
                        debug!(%error, "an HTTP connection was cut short");
                    }
                    drop(turn);
                });
            }
            Err(error) => {
                warn!(%error, "cannot accept an HTTP client");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn greet(stream: TcpStream, tls: Option<TlsAcceptor>, routes: Router) -> anyhow::Result<()> {
    match tls {
        Some(tls) => converse(timeout(HEADER_PATIENCE, tls.accept(stream)).await??, routes).await,
        None => converse(stream, routes).await,
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
) -> anyhow::Result<()> {
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_PATIENCE)
        .max_buf_size(MAX_HEADER_BYTES)
        // As `nc` does, a probe may close its sending side and still wait for the answer.
        .half_close(true)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    let mut connection = pin!(connection);
    if let Ok(ended) = timeout(LIFETIME, connection.as_mut()).await {
        return Ok(ended?);
    }
    connection.as_mut().graceful_shutdown();
    Ok(timeout(LIFETIME, connection).await??)
}
