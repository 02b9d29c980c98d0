//! A value that is fetched only when asked for, and once however many ask.

use std::sync::Arc;
use std::time::Duration;

use tender_client::Error;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tracing::debug;

const FRESH_FOR: Duration = Duration::from_secs(1);
/// A value stays fresh so many times as long as it took to fetch, which bounds the cluster's load.
const REST_FACTOR: u32 = 4;
/// Otherwise one stall of the cluster would freeze the pages long after it had passed.
const MAX_REST: Duration = Duration::from_secs(5);
/// Once a fetch has taken so long, callers get the value from before it.
const PATIENCE: Duration = Duration::from_secs(2);

/// The last value that could be read, if any.
#[derive(Debug)]
pub struct Reading<T> {
    pub value: Option<Arc<T>>,
    /// Why the last try failed, if it did.
    pub error: Option<Error>,
    read_at: Instant,
}

impl<T> Reading<T> {
    /// How long ago `value` was read.
    pub fn age(&self) -> Duration {
        self.read_at.elapsed()
    }
}

impl<T> Clone for Reading<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), error: self.error.clone(), ..*self }
    }
}

struct State<T> {
    reading: Reading<T>,
    fresh_until: Instant,
    fetching_since: Option<Instant>,
}

pub struct Cached<T>(watch::Sender<State<T>>);

impl<T> Default for Cached<T> {
    fn default() -> Self {
        let now = Instant::now();
        let reading = Reading { value: None, error: None, read_at: now };
        Self(watch::Sender::new(State { reading, fresh_until: now, fetching_since: None }))
    }
}

impl<T: Send + Sync + 'static> Cached<T> {
    /// Answers within [`PATIENCE`], with an old value or none if it must.
    pub async fn get(
        &self,
        fetch: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Reading<T> {
        if let Some(since) = self.refresh(fetch)
            && timeout_at(since + PATIENCE, self.settled()).await.is_err()
        {
            debug!("the cluster is slow to answer, so an older reading is used");
        }
        self.0.borrow().reading.clone()
    }

    pub fn is_fetching(&self) -> bool {
        self.0.borrow().fetching_since.is_some()
    }

    async fn settled(&self) {
        // It fails only without a sender, and we are one.
        drop(self.0.subscribe().wait_for(|state| state.fetching_since.is_none()).await);
    }

    /// Returns when the fetch began, if one is under way. It goes on even if its caller leaves.
    fn refresh(
        &self,
        fetch: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Option<Instant> {
        let began = Instant::now();
        let is_due = self.0.send_if_modified(|state| {
            let is_due = state.fetching_since.is_none() && began >= state.fresh_until;
            state.fetching_since = state.fetching_since.or(is_due.then_some(began));
            is_due
        });
        if is_due {
            let state = self.0.clone();
            tokio::spawn(async move {
                let outcome = fetch.await;
                state.send_modify(|state| state.settle(began, outcome));
            });
        }
        self.0.borrow().fetching_since
    }
}

impl<T> State<T> {
    fn settle(&mut self, began: Instant, outcome: Result<T, Error>) {
        let now = Instant::now();
        self.fetching_since = None;
        self.fresh_until = now + FRESH_FOR;
        match outcome {
            Ok(value) => {
                let (value, took) = (Some(Arc::new(value)), now - began);
                self.reading = Reading { value, error: None, read_at: now };
                self.fresh_until = now + (took * REST_FACTOR).clamp(FRESH_FOR, MAX_REST);
            }
            Err(error) => self.reading.error = Some(error),
        }
    }
}

pub(crate) fn no_answer_yet() -> Error {
    Error::NoAnswer { who: "the cluster".into(), cause: "no answer has come yet".into() }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn many_callers_share_one_fetch_and_a_failure_keeps_the_old_value() {
        let cached = Cached::default();
        let asks = (1..=50).map(|number| cached.get(async move { Ok(number) }));
        assert!(join_all(asks).await.into_iter().all(|answer| answer.value == Some(Arc::new(1))));

        cached.0.send_modify(|state| state.fresh_until = Instant::now());
        let reading = cached.get(async { Err(no_answer_yet()) }).await;
        assert_eq!((reading.value, reading.error), (Some(Arc::new(1)), Some(no_answer_yet())));
    }

    #[test]
    fn one_slow_fetch_does_not_put_off_the_next_for_long() {
        let cached = Cached::default();
        cached.0.send_modify(|state| state.settle(Instant::now() - MAX_REST * 2, Ok(1)));
        assert!(cached.0.borrow().fresh_until <= Instant::now() + MAX_REST);
    }
}
