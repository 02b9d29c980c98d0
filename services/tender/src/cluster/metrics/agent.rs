//! What an agent serves over HTTP. It asks nobody, so it answers while the cluster is down.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tender_agent::{Probe, Vitals};
use tokio::net::TcpListener;
use tracing::{error, info};

use super::quantities::Kinds;
use super::{gpus, new_page, respond};
use crate::cluster::health::listener;

/// Empty until the agent runs.
pub type Slot = Arc<OnceLock<Probe>>;

/// Returns at once. A thread of its own serves, so that no client holds up the agent.
pub fn serve(address: SocketAddr) -> Result<Slot> {
    let socket = std::net::TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address} for --http"))?;
    socket.set_nonblocking(true)?;
    info!("/metrics and /healthz are at http://{}", socket.local_addr()?);
    let slot = Slot::default();
    let routes = Router::new().route("/metrics", get(scrape)).route("/healthz", get(health));
    let routes = routes.with_state(slot.clone());
    actix::Arbiter::new().spawn(async move {
        match TcpListener::from_std(socket) {
            Ok(socket) => listener::serve(socket, None, routes).await,
            Err(error) => error!(%error, "cannot serve /metrics or /healthz"),
        }
    });
    Ok(slot)
}

async fn health(State(slot): State<Slot>) -> Response {
    let unwell = |why| (StatusCode::SERVICE_UNAVAILABLE, why);
    let (status, body) = match slot.get().map(Probe::vitals) {
        None => unwell("starting\n"),
        Some(Vitals { is_connected: false, .. }) => unwell("not connected to NATS\n"),
        Some(Vitals { is_registered: false, .. }) => unwell("not registered: no server answers\n"),
        Some(_) => (StatusCode::OK, "ok\n"),
    };
    // The simplest probes read until the connection ends.
    (status, [(header::CONNECTION, "close")], body).into_response()
}

async fn scrape(State(slot): State<Slot>) -> Response {
    let vitals = slot.get().map(Probe::vitals);
    let mut page = new_page("agent", vitals.as_ref().is_some_and(|it| it.is_connected));
    let is_registered = vitals.as_ref().is_some_and(|it| it.is_connected && it.is_registered);
    page.gauge("agent_registered", "Whether an allocator answers this agent", is_registered);
    if let Some(Vitals { name, total, used, tasks, gpus, .. }) = &vitals {
        let kinds = Kinds::of(total);
        page.gauge("agent_capacity", "What this agent has", kinds.samples(total));
        page.gauge("agent_allocated", "What this agent's tasks hold", kinds.samples(used));
        page.gauge("agent_tasks", "This agent's tasks that have not ended", *tasks as f64);
        gpus::write(&mut page, "agent_gpu", gpus.iter().map(|gpu| (name.as_str(), gpu)));
    }
    respond(&page)
}
