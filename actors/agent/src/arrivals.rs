//! Gathers the launcher's news, since each batch costs the cluster several messages.

use std::time::Duration;

use bus_schema::internal::LaunchId;
use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, timeout_at};

use crate::core::Progress;

pub(crate) const MAX_QUEUED: usize = 1024;
/// A start frees nothing, so it can wait this long to travel with an end. So can an end while no CPU
/// would be idle for want of the next task.
const LINGER: Duration = Duration::from_millis(10);

type Arrival = (LaunchId, Progress);

/// In their order. `None` once no more can come.
pub(crate) async fn next_batch(
    arrivals: &mut Receiver<Arrival>,
    is_crowded: fn() -> bool,
) -> Option<Vec<Arrival>> {
    let mut batch = Vec::new();
    arrivals.recv_many(&mut batch, MAX_QUEUED).await;
    let deadline = Instant::now() + LINGER;
    while batch.iter().all(|(_, progress)| matches!(progress, Progress::Started)) || is_crowded() {
        let room = MAX_QUEUED - batch.len();
        let more = arrivals.recv_many(&mut batch, room);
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
    async fn only_starts_wait_unless_the_cpus_are_crowded_and_all_leave_even_if_nothing_follows() {
        let launch = crate::core::tests::id(1);
        let (news, mut arrivals) = tokio::sync::mpsc::channel(MAX_QUEUED);
        news.send((launch, Progress::Started)).await.unwrap();
        assert_eq!(
            next_batch(&mut arrivals, || false).await,
            Some(vec![(launch, Progress::Started)])
        );

        let both = vec![(launch, Progress::Started), (launch, Progress::Stuck)];
        both.iter().for_each(|it| news.try_send(it.clone()).unwrap());
        assert_eq!(
            std::pin::pin!(next_batch(&mut arrivals, || false))
                .poll(&mut Context::from_waker(Waker::noop())),
            Poll::Ready(Some(both))
        );
        news.try_send((launch, Progress::Stuck)).unwrap();
        let mut crowded = Box::pin(next_batch(&mut arrivals, || true));
        assert!(crowded.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        assert_eq!(crowded.await, Some(vec![(launch, Progress::Stuck)]));
        drop(news);
        assert_eq!(next_batch(&mut arrivals, || false).await, None);
    }
}
