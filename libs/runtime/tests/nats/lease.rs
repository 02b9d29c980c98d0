use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bus_schema::internal::Epoch;
use futures_util::StreamExt;
use tender_runtime::{Lease, LeaseState, ServerContext, Service, StepDown, Tenure};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use crate::{soon, with_nats};

struct Candidate {
    state: watch::Receiver<LeaseState>,
    step_down: Rc<RefCell<Option<StepDown>>>,
    tenure: Rc<RefCell<Option<Tenure>>>,
    shutdown: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Candidate {
    fn stand(context: &ServerContext) -> Self {
        Self::with(Lease::new(&context.bus, &context.store, "batch"))
    }

    fn with(lease: Lease) -> Self {
        let (state, step_down) = (lease.state(), Rc::new(RefCell::new(None)));
        let (shutdown, asked) = oneshot::channel();
        let latest = step_down.clone();
        let tenure = Rc::new(RefCell::new(None));
        let current = tenure.clone();
        let start = async move |given| {
            current.replace(Some(given));
            let service = Service::new();
            latest.replace(Some(service.step_down()));
            Ok(service)
        };
        let task = actix::spawn(lease.run(start, async { drop(asked.await) }));
        Self { state, step_down, tenure, shutdown, task }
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

#[test]
fn a_holder_writes_and_says_nothing_once_it_has_a_successor() {
    with_nats(async |nats| {
        let context = nats.context().await;
        let mut heard = context.bus.client().subscribe("news").await.unwrap();
        let mut holder = Candidate::stand(&context);
        holder.reaches(LeaseState::Serving(Epoch(1))).await;
        let stale = holder.tenure.take().unwrap();
        // Writers of other keys do not get in its way.
        let other = async |n: u32| context.store.put("other", &n).await.unwrap();
        for n in 0..20 {
            tokio::join!(stale.store.put("role.a", &n), other(n)).0.unwrap();
        }
        stale.store.put("role.b", &1).await.unwrap();
        stale.store.delete("role.b").await.unwrap();
        assert_eq!(context.store.list("role").await, Ok([("a".into(), 19)].into()));

        // The successor is never heard, as if it had died at once.
        let claim = serde_json::json!({"epoch": 7, "holder": 1, "released": false});
        context.store.create("lease.batch.7", &claim).await.unwrap();
        for refused in [stale.store.put("role.a", &0).await, stale.store.delete("role.a").await] {
            assert!(refused.unwrap_err().to_string().contains("taken over batch at epoch 7"));
        }
        assert!(stale.store.add_all(vec!["role.c".into()], &0).await.is_err());
        assert_eq!(context.store.list("role").await, Ok([("a".into(), 19)].into()));
        assert_eq!(context.store.get("role.a").await, Ok(Some(19)));
        holder.reaches(LeaseState::Vacant).await;
        stale.bus.publish("news".into(), &1);
        holder.reaches(LeaseState::Serving(Epoch(8))).await;
        holder.tenure.take().unwrap().bus.publish("news".into(), &8);
        assert_eq!(soon(heard.next()).await.unwrap().payload, "8");
    });
}

#[test]
fn what_is_written_after_a_rival_has_read_early_is_in_its_first_listing() {
    with_nats(async |nats| {
        let context = nats.context().await;
        for name in ["kept", "changed", "deleted", "foreign"] {
            context.store.put(&format!("roster.{name}"), &1).await.unwrap();
        }
        // Its holder is never heard.
        let claim = serde_json::json!({"epoch": 1, "holder": 1, "released": false});
        context.store.create("lease.batch.1", &claim).await.unwrap();
        let mut reads = context.bus.client().subscribe("$JS.API.STREAM.MSG.GET.>").await.unwrap();
        let is_ours = |key: &str| !key.ends_with("foreign");
        let lease = Lease::new(&context.bus, &context.store, "batch").keeping(is_ours);
        let mut rival = Candidate::with(lease.reading_early(Some("roster")));
        let mut next_read =
            async || String::from_utf8(soon(reads.next()).await.unwrap().payload.into()).unwrap();
        while !next_read().await.contains("roster.kept") {}

        context.store.put("roster.changed", &2).await.unwrap();
        context.store.delete("roster.deleted").await.unwrap();
        context.store.put("roster.new", &3).await.unwrap();
        rival.reaches(LeaseState::Serving(Epoch(2))).await;
        let listed = rival.tenure.take().unwrap().store.list_some("roster", is_ours).await;
        assert_eq!(
            listed,
            Ok([("changed".into(), 2), ("kept".into(), 1), ("new".into(), 3)].into())
        );
        context.store.get::<u32>("last").await.unwrap();
        loop {
            match next_read().await {
                read if read.contains("last\"") => break,
                read => assert!(!read.contains("roster.kept"), "it was read twice"),
            }
        }
    });
}
