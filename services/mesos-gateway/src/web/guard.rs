//! What a request's headers must say, and whose it is.

use axum::http::{HeaderMap, StatusCode, header};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bus_schema::UserName;
use bus_schema::internal::without_generation;
use bus_schema::v1::Secret;
use tender_client::{Client, Error};

use super::Failure;
use crate::Settings;
use crate::wire::call::Login;
use crate::wire::unsupported;

pub fn text(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// A browser names the page's origin in every POST. `Host` gives away a page that has pointed its
/// own name at loopback.
pub fn keep_browsers_out(settings: &Settings, headers: &HeaderMap) -> Result<(), Failure> {
    let message = if headers.contains_key(header::ORIGIN) {
        "web pages may not call the Mesos gateway, and this request has an Origin header"
    } else if !text(headers, header::HOST).is_some_and(settings.answers_to) {
        "on loopback, the Mesos gateway answers only to localhost or a loopback address; \
         to reach it by another name, give `tender mesos-gateway --listen` another address"
    } else {
        return Ok(());
    };
    Err(Failure(StatusCode::FORBIDDEN, message.into()))
}

/// No page can send this type without first asking leave, which it is never given.
pub fn require_json(headers: &HeaderMap) -> Result<(), Failure> {
    let is = |wanted: &str, kind: &str| {
        kind.split(';').next().is_some_and(|kind| kind.trim().eq_ignore_ascii_case(wanted))
    };
    let refusal = |status, header: &str| {
        let remedy = format!("send `{header}: application/json`");
        Err(Failure(status, unsupported("protobuf, like every type but JSON, is", &remedy)))
    };
    if !text(headers, header::CONTENT_TYPE).is_some_and(|kind| is("application/json", kind)) {
        return refusal(StatusCode::UNSUPPORTED_MEDIA_TYPE, "Content-Type");
    }
    let allows = |kind| ["application/json", "application/*", "*/*"].iter().any(|it| is(it, kind));
    if text(headers, header::ACCEPT).is_some_and(|kinds| !kinds.split(',').any(allows)) {
        return refusal(StatusCode::NOT_ACCEPTABLE, "Accept");
    }
    Ok(())
}

fn unauthorized(problem: &str) -> Failure {
    let remedy = "give your NATS_USER and NATS_PASSWORD as the principal and the secret";
    Failure(StatusCode::UNAUTHORIZED, format!("{problem}: {remedy}"))
}

pub fn basic_login(headers: &HeaderMap) -> Result<Option<Login>, Failure> {
    let read = |value: &str| {
        let (_, encoded) = value.split_once(' ').filter(|it| it.0.eq_ignore_ascii_case("basic"))?;
        let pair = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
        let (user, password) = pair.split_once(':')?;
        Some(Login { user: user.into(), password: Secret(password.into()) })
    };
    let not_basic = || unauthorized("the Authorization header is not HTTP Basic");
    text(headers, header::AUTHORIZATION).map(|it| read(it).ok_or_else(not_basic)).transpose()
}

/// NATS checks the password, and then confines the framework to what its user may do.
pub async fn connect(settings: &Settings, login: Option<Login>) -> Result<Client, Failure> {
    let refused = || unauthorized("these credentials are refused");
    let Some(login) = login else {
        return match settings.allow_anonymous {
            true => Ok(Client::connect(&settings.connection).await?),
            false => Err(unauthorized("credentials are required")),
        };
    };
    if !settings.takes_passwords {
        return Err(super::forbidden("this gateway has no TLS, so it takes no passwords"));
    }
    if without_generation(&login.user).parse::<UserName>().is_err() || login.password.0.is_empty() {
        return Err(refused());
    }
    match Client::connect(&settings.connection.for_visitor(&login.user, login.password.0)).await {
        Err(Error::Connect { login_refused: true, .. }) => Err(refused()),
        outcome => Ok(outcome?),
    }
}
