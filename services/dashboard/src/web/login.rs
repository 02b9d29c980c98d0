//! Logging in and out, and the cookie that tells of it.
//!
//! Another site cannot do either for its visitor: a browser sends JSON or `DELETE` across origins
//! only with a consent that we never give.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use bus_schema::UserName;
use bus_schema::internal::without_generation;
use serde::Deserialize;
use serde_json::json;
use tender_client::Client;

use super::Site;
use super::failure::Failure;
use super::sessions::LIFETIME;

#[derive(Deserialize)]
pub struct Credentials {
    user: String,
    password: String,
}

fn token<'a>(site: &Site, headers: &'a HeaderMap) -> Option<&'a str> {
    let lines = headers.get_all(header::COOKIE).into_iter();
    let mut cookies = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies.find_map(|cookie| {
        str::from_utf8(cookie).ok()?.trim().strip_prefix(&site.cookie_name)?.strip_prefix('=')
    })
}

fn cookie(site: &Site, headers: &HeaderMap, token: &str, max_age: u64) -> String {
    let is_https = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
    let (name, secure) = (&site.cookie_name, if is_https { "; Secure" } else { "" });
    format!("{name}={token}; Path=/; Max-Age={max_age}; HttpOnly; SameSite=Lax{secure}")
}

pub async fn session_of(site: &Site, headers: &HeaderMap) -> Option<Client> {
    site.sessions.client(token(site, headers)?).await
}

pub async fn show(State(site): State<Arc<Site>>, headers: HeaderMap) -> impl IntoResponse {
    let user = session_of(&site, &headers).await.map(|client| client.user().clone());
    Json(json!({"user": user, "is_required": !site.is_local}))
}

pub async fn begin(
    State(site): State<Arc<Site>>,
    headers: HeaderMap,
    Json(Credentials { user, password }): Json<Credentials>,
) -> Result<impl IntoResponse, Failure> {
    let login = user.trim();
    let user = without_generation(login).parse::<UserName>();
    let user = user.map_err(|error| Failure(StatusCode::BAD_REQUEST, error.to_string()))?;
    let new = site.sessions.begin(login, password).await?;
    token(&site, &headers).inspect(|old| site.sessions.end(old));
    let cookie = cookie(&site, &headers, &new, LIFETIME.as_secs());
    Ok(([(header::SET_COOKIE, cookie)], Json(json!({"user": user}))))
}

pub async fn end(State(site): State<Arc<Site>>, headers: HeaderMap) -> impl IntoResponse {
    token(&site, &headers).inspect(|token| site.sessions.end(token));
    ([(header::SET_COOKIE, cookie(&site, &headers, "", 0))], Json(json!({"user": null})))
}
