//! A framework's session: a method for each verb, and its events.
//!
//! It adds no policy. The caller sends heartbeats, acknowledges final updates, and reconciles after a
//! gap in `seq`.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use async_nats::Subscriber;
use bus_schema::codec::Encoding;
use bus_schema::v1::{
    Accept, Accepted, Ack, Decline, Demand, Demanded, Empty, Envelope, Explain, Explanation, Kill,
    Reconcile, Reply, Roles, Subscribe, Subscribed, Verb,
};
use bus_schema::{FrameworkId, FrameworkName, subject};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::Ask;
use crate::{Client, Error};

/// Every call but `subscribe` is sent once, and refused if another process has taken over the name.
#[derive(Debug, Clone)]
pub struct Framework {
    client: Client,
    id: FrameworkId,
    session: u64,
}

/// The events of one session.
#[derive(Debug)]
pub struct Events {
    subscriber: Subscriber,
    session: u64,
}

impl Client {
    /// Starts a session, taking over the name and its tasks.
    pub async fn subscribe(
        &self,
        name: FrameworkName,
        subscribe: &Subscribe,
    ) -> Result<(Framework, Events), Error> {
        let id = FrameworkId::new(self.user().clone(), name);
        let events = subject::events(&id);
        let denial = self.denial_of(events.clone());
        let subscriber = self.nats()?.subscribe(events.clone()).await.map_err(|cause| {
            Error::Nats { action: format!("subscribe to {events}"), cause: cause.to_string() }
        })?;
        let ask = Ask::new(subject::call(&id, &Verb::Subscribe), subscribe)?;
        let session = tokio::select! {
            biased;
            denial = denial => return Err(denial),
            reply = self.ask::<Subscribed>(&ask) => reply?.body.session,
        };
        Ok((Framework { client: self.clone(), id, session }, Events { subscriber, session }))
    }
}

impl Framework {
    pub fn id(&self) -> &FrameworkId {
        &self.id
    }

    pub fn session(&self) -> u64 {
        self.session
    }

    /// As [`Client::with_traceparent`], for the accepts of this handle.
    pub fn with_traceparent(self, traceparent: &str) -> Result<Self, Error> {
        Ok(Self { client: self.client.with_traceparent(traceparent)?, ..self })
    }

    pub async fn demand(&self, demand: &Demand) -> Result<Reply<Demanded>, Error> {
        self.call(Verb::Demand, demand).await
    }

    pub async fn accept(&self, accept: &Accept) -> Result<Reply<Accepted>, Error> {
        self.call(Verb::Accept, accept).await
    }

    pub async fn decline(&self, decline: &Decline) -> Result<Reply<Empty>, Error> {
        self.call(Verb::Decline, decline).await
    }

    pub async fn suppress(&self, roles: &Roles) -> Result<Reply<Empty>, Error> {
        self.call(Verb::Suppress, roles).await
    }

    pub async fn revive(&self, roles: &Roles) -> Result<Reply<Empty>, Error> {
        self.call(Verb::Revive, roles).await
    }

    pub async fn kill(&self, kill: &Kill) -> Result<Reply<Empty>, Error> {
        self.call(Verb::Kill, kill).await
    }

    pub async fn extend(&self, extend: &bus_schema::v1::Extend) -> Result<Reply<Empty>, Error> {
        self.call(Verb::Extend, extend).await
    }

    pub async fn ack(&self, ack: &Ack) -> Result<Reply<Empty>, Error> {
        self.call(Verb::Ack, ack).await
    }

    /// The answers come as updates.
    pub async fn reconcile(&self, reconcile: &Reconcile) -> Result<Reply<Empty>, Error> {
        self.call(Verb::Reconcile, reconcile).await
    }

    pub async fn explain(&self, explain: &Explain) -> Result<Reply<Explanation>, Error> {
        self.call(Verb::Explain, explain).await
    }

    /// Offers stop after 30 s with no call of any kind.
    pub async fn heartbeat(&self) -> Result<Reply<Empty>, Error> {
        self.call(Verb::Heartbeat, &Empty::new()).await
    }

    /// Kills its tasks and forgets it.
    pub async fn teardown(&self) -> Result<Reply<Empty>, Error> {
        self.call(Verb::Teardown, &Empty::new()).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        verb: Verb,
        body: &impl Serialize,
    ) -> Result<Reply<T>, Error> {
        let mut ask = Ask::new(subject::call(&self.id, &verb), body)?;
        ask.headers.insert(subject::SESSION_HEADER, self.session.to_string());
        self.client.ask_once(&ask).await
    }
}

/// It ends when a later session has taken over the name.
impl Stream for Events {
    type Item = Result<Envelope, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while let Some(message) = ready!(self.subscriber.poll_next_unpin(context)) {
            match Encoding::Json.decode::<Envelope>(&message.payload) {
                Ok(envelope) if envelope.session < self.session => {}
                Ok(envelope) if envelope.session > self.session => break,
                envelope => return Poll::Ready(Some(envelope.map_err(Error::from))),
            }
        }
        Poll::Ready(None)
    }
}
