//! One framework's calls, waiting for their turn.
//!
//! Each queue hands its proxy one call at a time, so frameworks take turns however many calls one of
//! them has sent.

use std::sync::Arc;

use actix::Addr;
use bus_schema::limits::{MAX_QUEUED_CALL_BYTES, MAX_QUEUED_CALLS};
use bus_schema::v1::{Code, Problem, Verb};
use tender_runtime::Request;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::actor::{Mail, ProxyActor};

pub struct CallQueue {
    queue: mpsc::Sender<(Mail, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

impl CallQueue {
    pub fn to(proxy: Addr<ProxyActor>) -> Self {
        let (queue, mut calls) = mpsc::channel(MAX_QUEUED_CALLS);
        actix::spawn(async move {
            while let Some((call, _room)) = calls.recv().await
                && proxy.send(call).await.is_ok()
            {}
        });
        Self { queue, room: Arc::new(Semaphore::new(MAX_QUEUED_CALL_BYTES)) }
    }

    pub fn join(&self, verb: Verb, request: Request) -> Result<(), Problem> {
        let weight =
            request.payload.len().max(MAX_QUEUED_CALL_BYTES.div_ceil(MAX_QUEUED_CALLS)) as u32;
        let room = self.room.clone().try_acquire_many_owned(weight).map_err(|_| {
            let message = "its calls come faster than they are carried out: wait for replies";
            Problem::new(Code::TooFast, message)
        })?;
        let stopping = |_| Problem::new(Code::Unavailable, "its proxy is stopping: try again");
        self.queue.try_send((Mail::Call(verb, request), room)).map_err(stopping)
    }
}
