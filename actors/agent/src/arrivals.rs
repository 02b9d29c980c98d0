//! Gathers the launcher's news, since each batch costs the cluster several messages.

use std::time::Duration;

use bus_schema::internal::LaunchId;
use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, timeout_at};

use crate::core::Progress;

pub(crate) const MAX_QUEUED: usize = 1024;
/// A start frees nothing, so it can wait this long to travel with an end.
const LINGER: Duration = Duration::from_millis(5);

type Arrival = (LaunchId, Progress);

/// In their order. `None` once no more can come.
pub(crate) async fn next_batch(arrivals: &mut Receiver<Arrival>) -> Option<Vec<Arrival>> {
    let mut batch = Vec::new();
    arrivals.recv_many(&mut batch, MAX_QUEUED).await;
    let (deadline, mut seen) = (Instant::now() + LINGER, 0);
    while batch[seen..].iter().all(|(_, progress)| matches!(progress, Progress::Started)) {
        seen = batch.len();
        let more = arrivals.recv_many(&mut batch, MAX_QUEUED - seen);
        if !matches!(timeout_at(deadline, more).await, Ok(1..)) {
            break;
        }
    }
    (!batch.is_empty()).then_some(batch)
}

#[cfg(test)]
mod tests {
    use std::task::{Context, Poll, Waker};

    use super::*;

    #[tokio::test]
    async fn only_starts_wait_and_they_leave_even_if_nothing_follows() {
        let launch = crate::core::tests::id(1);
        let (news, mut arrivals) = tokio::sync::mpsc::channel(MAX_QUEUED);
        news.send((launch, Progress::Started)).await.unwrap();
        assert_eq!(next_batch(&mut arrivals).await, Some(vec![(launch, Progress::Started)]));

        let both = vec![(launch, Progress::Started), (launch, Progress::Stuck)];
        both.iter().for_each(|it| news.try_send(it.clone()).unwrap());
        assert_eq!(
            std::pin::pin!(next_batch(&mut arrivals)).poll(&mut Context::from_waker(Waker::noop())),
            Poll::Ready(Some(both))
        );
        drop(news);
        assert_eq!(next_batch(&mut arrivals).await, None);
    }
}
