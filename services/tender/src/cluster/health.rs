//! What a server serves over HTTP: the dashboard, and `/healthz` and `/metrics`, which need no login.

pub mod listener;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use bus_schema::internal::Directory;
use bus_schema::subject;
use bus_schema::v1::{Code, Empty, Problem};
use futures_util::StreamExt;
use tender_client::Connection;
use tender_dashboard::view::View;
use tender_runtime::{Bus, Request, write_failures};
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
    trace_viewer: Option<String>,
) {
    let socket = socket.into_std();
    actix::Arbiter::new().spawn(async move {
        let serving = async {
            let socket = TcpListener::from_std(socket?)?;
            let view = View::start(connection);
            let metrics = metrics::server::routes(bus.clone(), view.clone(), leases);
            let dashboard = tender_dashboard::router(view, socket.local_addr()?, trace_viewer);
            listener::serve(socket, healthz(bus).merge(metrics).merge(dashboard)).await;
            std::io::Result::Ok(())
        };
        if let Err(error) = serving.await {
            error!(%error, "cannot serve /healthz, /metrics or the dashboard");
        }
    });
}

/// Answers `tender doctor`, which may have no route to `/healthz`.
pub async fn answer_requests(bus: &Bus) -> anyhow::Result<()> {
    let (mut requests, bus) =
        (bus.client().subscribe(subject::HEALTH_REQUESTS).await?, bus.clone());
    tokio::spawn(async move {
        let strangers = Directory { enforced: true, ..Directory::default() };
        while let Some(mut request) = requests.next().await.map(Request::from) {
            let trouble = write_failures::trouble().map(|it| Problem::new(Code::Unavailable, it));
            let outcome = request.screen(&strangers).and(trouble.map_or(Ok(Empty::new()), Err));
            bus.respond(&request.reply, outcome);
        }
    });
    Ok(())
}

/// 200 while the process is connected to NATS and its writes are taken, and otherwise 503.
pub fn healthz(bus: Bus) -> Router {
    let answer = move || {
        let trouble = match bus.is_connected() {
            true => write_failures::trouble(),
            false => Some("not connected to NATS".into()),
        };
        let (status, body) = match trouble {
            None => (StatusCode::OK, "ok\n".into()),
            Some(trouble) => (StatusCode::SERVICE_UNAVAILABLE, trouble + "\n"),
        };
        // The simplest probes read until the connection ends.
        let headers = [(header::CONTENT_TYPE, "text/plain"), (header::CONNECTION, "close")];
        std::future::ready((status, headers, body))
    };
    Router::new().route("/healthz", get(answer))
}
