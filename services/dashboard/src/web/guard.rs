//! What every request passes through.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Redirect, Response};

use super::Site;
use super::failure::Failure;
use super::login::session_of;

/// Trusted Types make the browser refuse `innerHTML` and its like, so text cannot become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 5] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
];

pub async fn protect(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    // Any web page can point its own name at loopback, and would then be allowed to read our answers.
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    let mut response = if site.is_local && !host.is_some_and(is_loopback) {
        let message = "on loopback, the dashboard answers only to localhost or a loopback address; \
            to reach it by another name, give `tender server --http` another address\n";
        (StatusCode::MISDIRECTED_REQUEST, message).into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().extend(HEADERS.map(|(name, it)| (name, HeaderValue::from_static(it))));
    response
}

pub async fn require_login(
    State(site): State<Arc<Site>>,
    request: Request,
    next: Next,
) -> Response {
    if site.is_local || session_of(&site, request.headers()).await.is_some() {
        return next.run(request).await;
    }
    match request.uri().path() {
        path if path.starts_with("/api/") => Failure::needs_login().into_response(),
        path => Redirect::to(&format!("/login?next={path}")).into_response(),
    }
}

/// Of a `Host` header. The port is not looked at, since a tunnel may change it.
pub fn is_loopback(host: &str) -> bool {
    let is_port = |port: &str| port.parse::<u16>().is_ok();
    let name = host.rsplit_once(':').filter(|(_, port)| is_port(port)).map_or(host, |it| it.0);
    let address = name.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>();
    name.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|it| it.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_nobody_else_controls_are_loopback() {
        for host in ["localhost", "LOCALHOST:9", "127.0.0.1:7480", "127.1.2.3", "[::1]", "[::1]:80"]
        {
            assert!(is_loopback(host), "{host}");
        }
        for host in ["", "a.example", "localhost.a.example:80", "127.0.0.1.a.example", "[::2]:80"] {
            assert!(!is_loopback(host), "{host}");
        }
    }
}
