//! What this process's actors count. The counts outlive the actors, which end with their leases.
//!
//! Every series that can be foreseen exists from the start, since Prometheus misses the increase
//! that makes one.

mod endpoints;
mod page;

use std::sync::LazyLock;

use bus_schema::Seconds;
use bus_schema::internal::Outcome;
use bus_schema::v1::{Reason, TaskState};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;

pub(crate) use endpoints::Receipt;
pub use endpoints::{Endpoint, EndpointStats};
pub use page::{Page, Samples};

/// From a want that is met at once to a day in the queue.
const WAIT_BUCKETS: [f64; 16] = [
    0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 1800.0, 3600.0, 10_800.0,
    28_800.0, 86_400.0,
];
/// The long ones are for launches that pull an image.
const LAUNCH_BUCKETS: [f64; 14] =
    [0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0];
const OFFER_OUTCOMES: [&str; 4] = ["accepted", "declined", "lapsed", "returned"];
const NO_REASON: &str = "none";

type Labels<const N: usize> = [(&'static str, &'static str); N];

static COUNTS: LazyLock<Counts> = LazyLock::new(Counts::default);

pub fn counts() -> &'static Counts {
    &COUNTS
}

pub struct Counts {
    offers: Family<Labels<1>, Counter>,
    task_ends: Family<Labels<2>, Counter>,
    job_waits: Family<Labels<1>, Histogram>,
    offer_waits: Histogram,
    launches: Histogram,
}

impl Default for Counts {
    fn default() -> Self {
        let counts = Self {
            offers: Family::default(),
            task_ends: Family::default(),
            job_waits: Family::new_with_constructor(|| Histogram::new(WAIT_BUCKETS)),
            offer_waits: Histogram::new(WAIT_BUCKETS),
            launches: Histogram::new(LAUNCH_BUCKETS),
        };
        for outcome in OFFER_OUTCOMES {
            counts.offers.get_or_create_owned(&[("outcome", outcome)]);
        }
        for kind in [true, false].map(job_kind) {
            counts.job_waits.get_or_create_owned(&kind);
        }
        counts.task_ends.get_or_create_owned(&end_labels(&TaskState::Finished, None));
        for reason in Reason::KNOWN.iter().map(|&word| Reason::from(word)) {
            if let Some(state) = usual_end(&reason) {
                counts.task_ends.get_or_create_owned(&end_labels(&state, Some(&reason)));
            }
        }
        counts
    }
}

impl Counts {
    pub fn offer_ended(&self, outcome: &Outcome) {
        let [accepted, declined, lapsed, returned] = OFFER_OUTCOMES;
        let outcome = match outcome {
            Outcome::Launched { .. } => accepted,
            Outcome::Declined { .. } => declined,
            Outcome::Lapsed => lapsed,
            Outcome::Surplus => returned,
        };
        self.offers.get_or_create(&[("outcome", outcome)]).inc();
    }

    pub fn task_ended(&self, state: &TaskState, reason: Option<&Reason>) {
        self.task_ends.get_or_create(&end_labels(state, reason)).inc();
    }

    pub fn job_waited(&self, has_gpus: bool, time: Seconds) {
        self.job_waits.get_or_create(&job_kind(has_gpus)).observe(seconds(time));
    }

    pub fn want_waited(&self, time: Seconds) {
        self.offer_waits.observe(seconds(time));
    }

    pub fn launch_took(&self, time: Seconds) {
        self.launches.observe(seconds(time));
    }

    pub fn write(&self, page: &mut Page) {
        page.add("offers", "Offers that have ended, by outcome", self.offers.clone());
        page.add("task_ends", "Tasks that have ended, by state and reason", self.task_ends.clone());
        let help = "From when a job could run until its first launch";
        page.add("job_wait_seconds", help, self.job_waits.clone());
        let help = "From when a want began to wait, or had its last offer, until an offer";
        page.add("offer_wait_seconds", help, self.offer_waits.clone());
        let help = "From a task's accept until its framework is told that it runs";
        page.add("launch_seconds", help, self.launches.clone());
    }
}

pub fn seconds(time: Seconds) -> f64 {
    time.as_millis() as f64 / 1000.0
}

fn job_kind(has_gpus: bool) -> Labels<1> {
    [("kind", if has_gpus { "gpu" } else { "cpu" })]
}

fn end_labels(state: &TaskState, reason: Option<&Reason>) -> Labels<2> {
    let reason = reason.map_or(NO_REASON, |reason| known(Reason::KNOWN, reason.as_str()));
    [("state", known(TaskState::KNOWN, state.as_str())), ("reason", reason)]
}

/// A peer may send any word, and only those of this release become labels.
pub fn known(words: &[&'static str], word: &str) -> &'static str {
    words.iter().find(|it| **it == word).unwrap_or(&"other")
}

fn usual_end(reason: &Reason) -> Option<TaskState> {
    match reason {
        Reason::AgentSilent | Reason::UnknownTask | Reason::NotReached => None,
        Reason::KillRequested | Reason::Requeued | Reason::FrameworkRemoved => {
            Some(TaskState::Killed)
        }
        Reason::Reclaimed => Some(TaskState::Preempted),
        Reason::NeverStarted | Reason::AgentLost => Some(TaskState::Lost),
        _ => Some(TaskState::Failed),
    }
}
