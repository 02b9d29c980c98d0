use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bus_schema::internal::Epoch;
use tender_runtime::{Lease, LeaseState, ServerContext, Service, StepDown};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use crate::{soon, with_nats};

struct Candidate {
    state: watch::Receiver<LeaseState>,
    step_down: Rc<RefCell<Option<StepDown>>>,
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Candidate {
    fn stand(context: &ServerContext) -> Self {
        let lease = Lease::new(&context.bus, &context.store, "batch");
        let (state, step_down) = (lease.state(), Rc::new(RefCell::new(None)));
        let (shutdown, asked) = oneshot::channel();
        let latest = step_down.clone();
        let start = async move |_| {
            let service = Service::new();
            latest.replace(Some(service.step_down()));
            Ok(service)
        };
        let task = actix::spawn(lease.run(start, async { drop(asked.await) }));
        Self { state, step_down, shutdown, task }
    }

    async fn reaches(&mut self, wanted: LeaseState) {
        soon(self.state.wait_for(|state| *state == wanted)).await.unwrap();
    }

    async fn stop(self) {
        drop(self.shutdown);
        self.task.await.unwrap();
    }
}

#[test]
fn a_rival_takes_over_only_after_three_seconds_of_silence() {
    with_nats(async |nats| {
        let mut holder = Candidate::stand(&nats.context().await);
        holder.reaches(LeaseState::Serving(Epoch(1))).await;
        let mut rival = Candidate::stand(&nats.context().await);
        rival.reaches(LeaseState::Standby).await;
        let heard = Instant::now();
        holder.task.abort();
        rival.reaches(LeaseState::Serving(Epoch(2))).await;
        assert!(heard.elapsed() > Duration::from_secs(2));
    });
}

#[test]
fn a_released_lease_is_taken_at_once_and_old_claims_are_removed() {
    with_nats(async |nats| {
        let (context, began) = (nats.context().await, Instant::now());
        for epoch in 1..=12 {
            let mut candidate = Candidate::stand(&context);
            candidate.reaches(LeaseState::Serving(Epoch(epoch))).await;
            // Pruning follows the start, and a stop would cut it short.
            let claims = async || context.store.list::<serde_json::Value>("lease.batch").await;
            soon(async { while claims().await.unwrap().len() > 4 {} }).await;
            candidate.stop().await;
        }
        assert!(began.elapsed() < Duration::from_secs(11 * 3));
    });
}

#[test]
fn of_several_that_start_together_one_serves() {
    with_nats(async |nats| {
        let context = nats.context().await;
        let mut candidates: Vec<_> = (0..5).map(|_| Candidate::stand(&context)).collect();
        let mut states = Vec::new();
        for candidate in &mut candidates {
            let settled = candidate.state.wait_for(|state| *state != LeaseState::Vacant);
            states.push(soon(settled).await.unwrap().clone());
        }
        states.retain(|state| *state != LeaseState::Standby);
        assert_eq!(states, [LeaseState::Serving(Epoch(1))]);
    });
}

#[test]
fn a_holder_gives_way_to_a_higher_epoch_and_can_claim_above_one_that_the_store_lost() {
    with_nats(async |nats| {
        let context = nats.context().await;
        let mut holder = Candidate::stand(&context);
        holder.reaches(LeaseState::Serving(Epoch(1))).await;
        holder.step_down.take().unwrap().outranked_by(Epoch(40));
        holder.reaches(LeaseState::Serving(Epoch(41))).await;
        let beat = serde_json::json!({"epoch": 50, "holder": 1, "released": false});
        context.bus.publish("tender.internal.lease.batch".into(), &beat);
        holder.reaches(LeaseState::Vacant).await;
    });
}
