//! What a server serves over HTTP: the dashboard, and `/healthz` and `/metrics`, which need no login.

pub mod listener;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use tender_client::Connection;
use tender_dashboard::view::View;
use tender_runtime::Bus;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tracing::error;

use super::metrics;
use super::metrics::server::Leases;

/// Returns at once. A thread of its own serves, so that no page holds up an actor.
pub async fn serve(
    socket: TcpListener,
    bus: Bus,
    connection: Connection,
    leases: watch::Receiver<Leases>,
) {
    let socket = socket.into_std();
    actix::Arbiter::new().spawn(async move {
        let serving = async {
            let socket = TcpListener::from_std(socket?)?;
            let view = View::start(connection);
            let metrics = metrics::server::routes(bus.clone(), view.clone(), leases);
            let dashboard = tender_dashboard::router(view, socket.local_addr()?);
            listener::serve(socket, healthz(bus).merge(metrics).merge(dashboard)).await;
            std::io::Result::Ok(())
        };
        if let Err(error) = serving.await {
            error!(%error, "cannot serve /healthz, /metrics or the dashboard");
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
