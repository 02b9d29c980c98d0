//! `GET /healthz`: 200 while the process is connected to NATS, and 503 while it is not.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tender_runtime::Bus;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tracing::{debug, warn};

const MAX_CLIENTS: usize = 64;
const MAX_REQUEST_BYTES: u64 = 16 * 1024;
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn serve(listener: TcpListener, bus: Bus, _: tender_client::Connection) {
    let clients = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(turn) = clients.clone().acquire_owned().await {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                warn!(%error, "cannot accept an HTTP client");
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        let healthy = bus.is_connected();
        tokio::spawn(async move {
            let answered = tokio::time::timeout(PATIENCE, answer(stream, healthy)).await;
            if let Err(error) = answered.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                debug!(%error, "an HTTP client was not answered");
            }
            drop(turn);
        });
    }
}

async fn answer(mut stream: TcpStream, healthy: bool) -> io::Result<()> {
    let mut lines = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    // Closing with headers unread would reset the connection before the client has our answer.
    while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
    let (status, body) = match (request.starts_with("GET /healthz "), healthy) {
        (true, true) => ("200 OK", "ok\n"),
        (true, false) => ("503 Service Unavailable", "not connected to NATS\n"),
        (false, _) => ("404 Not Found", "only GET /healthz is served here\n"),
    };
    let headers = format!("Content-Type: text/plain\r\nContent-Length: {}", body.len());
    let response = format!("HTTP/1.1 {status}\r\n{headers}\r\nConnection: close\r\n\r\n{body}");
    stream.write_all(response.as_bytes()).await
}
