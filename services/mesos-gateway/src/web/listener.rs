//! An HTTP server on which only a subscribed framework can keep a connection.
//!
//! Its stream lasts for ever, and pymesos dies if the idle connection of its calls is closed. Every
//! other connection is a guest, which has little time and gives way to newer ones.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::Gateway;
use super::streams::Stream;
use crate::framework::outbox::Outbox;
use crate::{Settings, lock};

const MAX_GUESTS: usize = 256;
const MAX_BUFFER_BYTES: usize = 64 * 1024;
/// No guest gives way sooner, or a crowd that subscribes after a restart would keep pushing itself out.
const GUEST_TURN: Duration = Duration::from_secs(2);
/// After so long a guest takes no further request, and has as long again to finish its last.
const GUEST_LIFETIME: Duration = Duration::from_secs(15);

/// The stream for whose sake a connection is kept.
#[derive(Default)]
pub struct Tenure(Mutex<Option<(Arc<Outbox>, OwnedSemaphorePermit)>>);

impl Tenure {
    pub fn keep_for(&self, stream: &Stream) {
        if !self.is_kept()
            && let Ok(place) = stream.connections.clone().try_acquire_owned()
        {
            *lock(&self.0) = Some((stream.framework.outbox.clone(), place));
        }
    }

    fn is_kept(&self) -> bool {
        lock(&self.0).as_ref().is_some_and(|(outbox, _)| !outbox.has_ended())
    }
}

/// Never returns. Dropping the runtime leaves every framework's tasks running.
pub async fn serve(socket: TcpListener, settings: Settings) {
    let gateway = Arc::new(Gateway::new(settings));
    let mut guests = VecDeque::new();
    loop {
        let socket = match socket.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                warn!(%error, "cannot accept a Mesos client");
                sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        make_room(&mut guests).await;
        let tenure = Arc::new(Tenure::default());
        let conversation = greet(socket, gateway.clone(), tenure.clone());
        let task = tokio::spawn(async {
            if let Err(error) = conversation.await {
                debug!(%error, "an HTTP connection was cut short");
            }
        });
        guests.push_back(Guest { task, tenure, arrived: Instant::now() });
    }
}

struct Guest {
    task: JoinHandle<()>,
    tenure: Arc<Tenure>,
    arrived: Instant,
}

async fn make_room(guests: &mut VecDeque<Guest>) {
    loop {
        guests.retain(|guest| !guest.task.is_finished() && !guest.tenure.is_kept());
        if guests.len() < MAX_GUESTS {
            return;
        }
        if guests.front().is_some_and(|oldest| oldest.arrived.elapsed() < GUEST_TURN) {
            sleep(Duration::from_millis(10)).await;
        } else if let Some(oldest) = guests.pop_front() {
            oldest.task.abort();
        }
    }
}

async fn greet(
    socket: TcpStream,
    gateway: Arc<Gateway>,
    tenure: Arc<Tenure>,
) -> std::io::Result<()> {
    socket.set_nodelay(true)?;
    match gateway.settings.tls.clone() {
        Some(tls) => {
            converse(timeout(GUEST_LIFETIME, tls.accept(socket)).await??, gateway, tenure).await
        }
        None => converse(socket, gateway, tenure).await,
    }
}

async fn converse(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    gateway: Arc<Gateway>,
    tenure: Arc<Tenure>,
) -> std::io::Result<()> {
    let service = service_fn(|request: hyper::Request<Incoming>| {
        let (gateway, tenure) = (gateway.clone(), tenure.clone());
        async move { Ok::<_, Infallible>(gateway.answer(request.map(Body::new), &tenure).await) }
    });
    let connection = http1::Builder::new()
        .header_read_timeout(None)
        .max_buf_size(MAX_BUFFER_BYTES)
        // Some clients look for `Mesos-Stream-Id` as Mesos spells it.
        .title_case_headers(true)
        .serve_connection(TokioIo::new(socket), service);
    let (mut connection, mut is_closing) = (pin!(connection), false);
    loop {
        match timeout(GUEST_LIFETIME, connection.as_mut()).await {
            Ok(ended) => return ended.map_err(std::io::Error::other),
            Err(_) if tenure.is_kept() => {}
            Err(late) if is_closing => return Err(late.into()),
            Err(_) => {
                connection.as_mut().graceful_shutdown();
                is_closing = true;
            }
        }
    }
}
