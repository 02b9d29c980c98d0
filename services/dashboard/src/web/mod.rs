//! The dashboard over HTTP. Its JSON routes serve its own pages, and are no public interface.

mod assets;
mod failure;
mod guard;
mod login;
mod private;
mod public;
mod sessions;

use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn_with_state;
use axum::routing::get;

pub use self::guard::is_loopback;
use self::sessions::Sessions;
use crate::view::View;

const MAX_BODY_BYTES: usize = 4096;
const PAGES: [&str; 7] =
    ["/", "/agents/{name}", "/jobs", "/jobs/{id}", "/frameworks", "/frameworks/{id}", "/usage"];

struct Site {
    view: Arc<View>,
    sessions: Arc<Sessions>,
    /// It listens on loopback, where the cluster is shown without a login.
    is_local: bool,
    cookie_name: String,
    /// An address with `{trace_id}` in it.
    trace_viewer: Option<String>,
}

/// For a listener that is bound to `address`. It takes every path, and routes that are merged with
/// it are not behind its login. It needs a Tokio runtime.
pub fn router(view: Arc<View>, address: SocketAddr, trace_viewer: Option<String>) -> Router {
    let site = Arc::new(Site {
        sessions: Sessions::start(view.connection()),
        view,
        trace_viewer,
        is_local: address.ip().to_canonical().is_loopback(),
        // Browsers do not keep the cookies of two ports apart.
        cookie_name: format!("tender-session-{}", address.port()),
    });
    (PAGES.into_iter().fold(Router::new(), |routes, path| routes.route(path, get(assets::page))))
        .route("/api/overview", get(public::overview))
        .route("/api/agents/{name}", get(public::agent))
        .route("/api/jobs", get(public::jobs))
        .route("/api/jobs/{id}", get(public::job))
        .route("/api/frameworks", get(public::frameworks))
        .route("/api/frameworks/{id}", get(public::framework))
        .route("/api/usage", get(public::usage))
        .route("/api/use/{agent}/{launch}", get(private::task_use))
        .route("/api/jobs/{id}/private", get(private::job))
        .route("/api/logs/{agent}/{launch}", get(private::log))
        .route_layer(from_fn_with_state(site.clone(), guard::require_login))
        .route("/login", get(assets::page))
        .route("/api/session", get(login::show).post(login::begin).delete(login::end))
        .route("/assets/{name}", get(assets::file))
        .fallback(assets::not_found)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(from_fn_with_state(site.clone(), guard::protect))
        .with_state(site)
}
