//! What a server serves over HTTP: the dashboard, and `/healthz` and `/metrics`, which need no login.

pub mod listener;

use axum::Router;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::map_request;
use axum::routing::get;
use bus_schema::internal::Directory;
use bus_schema::subject;
use bus_schema::v1::{Code, Empty, Problem};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use tender_client::Connection;
use tender_dashboard::view::View;
use tender_runtime::{Bus, Request, write_failures};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tracing::error;

use super::metrics;
use super::metrics::server::Leases;

pub const NEEDS_TLS: &str = "beyond loopback the dashboard takes passwords only over TLS: give \
    `tender server` --https, or --behind-proxy if a proxy adds TLS";

/// An address that is served.
pub struct Door {
    pub socket: TcpListener,
    pub tls: Option<TlsAcceptor>,
    /// Without that it has no dashboard.
    pub takes_passwords: bool,
}

/// Returns at once. A thread of its own serves, so that no page holds up an actor.
pub async fn serve(
    doors: Vec<Door>,
    bus: Bus,
    connection: Connection,
    leases: watch::Receiver<Leases>,
    trace_viewer: Option<String>,
) {
    let loose = |door: Door| (door.socket.into_std(), door.tls, door.takes_passwords);
    let doors: Vec<_> = doors.into_iter().map(loose).collect();
    actix::Arbiter::new().spawn(async move {
        let view = View::start(connection);
        let open = healthz(bus.clone()).merge(metrics::server::routes(bus, view.clone(), leases));
        let serving = doors.into_iter().map(|(socket, tls, takes_passwords)| {
            let (open, view, trace_viewer) = (open.clone(), view.clone(), trace_viewer.clone());
            async move {
                let socket = TcpListener::from_std(socket?)?;
                let mut routes = match takes_passwords {
                    true => open.merge(tender_dashboard::router(
                        view,
                        socket.local_addr()?,
                        trace_viewer,
                    )),
                    false => {
                        open.fallback(async || (StatusCode::FORBIDDEN, format!("{NEEDS_TLS}\n")))
                    }
                };
                if tls.is_some() {
                    routes = routes.layer(map_request(say_https));
                }
                listener::serve(socket, tls, routes).await;
                std::io::Result::Ok(())
            }
        });
        if let Err(error) = try_join_all(serving).await {
            error!(%error, "cannot serve /healthz, /metrics or the dashboard");
        }
    });
}

/// As a proxy would, so that the session's cookie is kept to TLS.
async fn say_https(mut request: axum::extract::Request) -> axum::extract::Request {
    request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static("https"));
    request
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
