//! The subscriptions of this gateway, by their secret stream ids.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bus_schema::UserName;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::framework::Framework;
use crate::lock;
use crate::wire::call::Call;

const MAX_FRAMEWORKS: usize = 2000;
const MAX_FRAMEWORKS_PER_USER: usize = 500;
const CONNECTIONS_PER_FRAMEWORK: usize = 16;
const CALLS_WAITING: usize = 16_384;
/// Of the bodies of one framework's calls that wait for their turn.
const CALL_BYTES_WAITING: usize = 16 * 1024 * 1024;

pub struct Stream {
    pub framework: Framework,
    pub calls: mpsc::Sender<(Call, OwnedSemaphorePermit)>,
    pub call_bytes: Arc<Semaphore>,
    pub connections: Arc<Semaphore>,
}

#[derive(Default)]
pub struct Streams(Arc<Mutex<HashMap<String, Arc<Stream>>>>);

impl Streams {
    pub fn get(&self, id: &str) -> Option<Arc<Stream>> {
        lock(&self.0).get(id).filter(|stream| !stream.framework.outbox.has_ended()).cloned()
    }

    /// A framework that subscribes again takes its own place.
    pub fn check_room(&self, user: &UserName, id: &str) -> Result<(), String> {
        let streams = lock(&self.0);
        let frameworks = streams.values().map(|stream| &stream.framework);
        let own: Vec<_> = frameworks.filter(|it| it.tender_id().user == *user).collect();
        let is_full = own.len() >= MAX_FRAMEWORKS_PER_USER || streams.len() >= MAX_FRAMEWORKS;
        if is_full && own.iter().all(|framework| framework.id != id) {
            return Err(format!(
                "a gateway serves {MAX_FRAMEWORKS} frameworks, and {MAX_FRAMEWORKS_PER_USER} of one user: stop some, or start another"
            ));
        }
        Ok(())
    }

    pub fn start(&self, id: String, framework: Framework) -> Arc<Stream> {
        let (calls, inbox) = mpsc::channel(CALLS_WAITING);
        let stream = Arc::new(Stream {
            framework,
            calls,
            call_bytes: Arc::new(Semaphore::new(CALL_BYTES_WAITING)),
            connections: Arc::new(Semaphore::new(CONNECTIONS_PER_FRAMEWORK)),
        });
        let mut streams = lock(&self.0);
        let earlier = streams.values().map(|other| &other.framework);
        let earlier = earlier.filter(|other| other.tender_id() == stream.framework.tender_id());
        earlier.for_each(Framework::on_taken_over);
        streams.insert(id.clone(), stream.clone());
        let (all, running) = (self.0.clone(), stream.clone());
        tokio::spawn(async move {
            running.framework.run(inbox).await;
            lock(&all).remove(&id);
        });
        stream
    }
}
