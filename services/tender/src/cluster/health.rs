//! What a server serves over HTTP: the dashboard, and `GET /healthz`, which needs no login.

pub mod listener;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tender_client::Connection;
use tender_dashboard::view::View;
use tender_runtime::Bus;
use tokio::net::TcpListener;
use tracing::error;

/// Returns at once. A thread of its own serves, so that no page holds up an actor.
pub async fn serve(socket: TcpListener, bus: Bus, connection: Connection) {
    let socket = socket.into_std();
    actix::Arbiter::new().spawn(async move {
        let serving = async {
            let socket = TcpListener::from_std(socket?)?;
            let dashboard = tender_dashboard::router(View::start(connection), socket.local_addr()?);
            listener::serve(socket, healthz(bus).merge(dashboard)).await;
            std::io::Result::Ok(())
        };
        if let Err(error) = serving.await {
            error!(%error, "cannot serve /healthz or the dashboard");
        }
    });
}

/// 200 while the process is connected to NATS, and 503 while it is not.
pub fn healthz(bus: Bus) -> Router {
    let answer = move || {
        let (status, body) = match bus.is_connected() {
            true => (StatusCode::OK, "ok\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "not connected to NATS\n"),
        };
        // The simplest probes read until the connection ends.
        let headers = [(header::CONTENT_TYPE, "text/plain"), (header::CONNECTION, "close")];
        std::future::ready((status, headers, body))
    };
    Router::new().route("/healthz", get(answer))
}
