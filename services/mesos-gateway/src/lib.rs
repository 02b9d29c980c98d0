//! The Mesos v1 scheduler HTTP API in JSON. Each Mesos framework is an ordinary Tender framework,
//! on a NATS connection of its user's, so the gateway stores nothing.
//!
//! `wire` reads calls and writes events, `framework` is one subscribed framework, and `web` lets
//! callers in.

mod framework;
mod names;
mod web;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

use tender_client::Connection;
pub use web::serve;

#[derive(Clone)]
pub struct Settings {
    /// Where NATS is. Its login serves only for anonymous callers.
    pub connection: Connection,
    /// Whether a caller with no credentials acts as the user of `connection`.
    pub allow_anonymous: bool,
    /// Which `Host` headers are answered.
    pub answers_to: fn(&str) -> bool,
    pub tls: Option<tokio_rustls::TlsAcceptor>,
    /// Not where they would cross the network in clear.
    pub takes_passwords: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
