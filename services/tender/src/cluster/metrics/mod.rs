//! `GET /metrics`, in Prometheus' text format. Like `/healthz` it needs no login.

pub mod agent;
mod cluster;
mod gpus;
mod quantities;
pub mod server;
mod waiting;

use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use tender_runtime::metrics::{Page, Samples};

/// With what every process says of itself.
fn new_page(component: &str, is_connected: bool) -> Page {
    let (mut page, mut build) = (Page::default(), Samples::default());
    build.add(&[("component", component), ("version", env!("CARGO_PKG_VERSION"))], 1.0);
    page.gauge("build_info", "What this process is", build);
    page.gauge("nats_connected", "Whether this process is connected to NATS", is_connected);
    page
}

fn respond(page: &Page) -> Response {
    match page.render() {
        Ok(text) => ([(header::CONTENT_TYPE, Page::CONTENT_TYPE)], text).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}
