//! The files that are built into the binary. They hold nothing about any cluster.

use axum::extract::Path;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse, Response};

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../assets/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = files![
    "agent.js",
    "api.js",
    "chart.js",
    "dom.js",
    "format.js",
    "frameworks.js",
    "history.js",
    "icon.svg",
    "jobs.js",
    "login.js",
    "logs.js",
    "main.js",
    "overview.js",
    "parts.js",
    "style.css",
    "tiles.js",
    "usage.js",
];

/// Every page is this one, and its script reads the address.
pub async fn page() -> Html<&'static str> {
    Html(include_str!("../../assets/index.html"))
}

pub async fn file(Path(name): Path<String>) -> Response {
    let Some(&(_, text)) = FILES.iter().find(|file| file.0 == name) else {
        return not_found().await;
    };
    let kind = match name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    ([(header::CONTENT_TYPE, kind)], text).into_response()
}

pub async fn not_found() -> Response {
    (StatusCode::NOT_FOUND, "there is no such page: the dashboard is at /\n").into_response()
}
