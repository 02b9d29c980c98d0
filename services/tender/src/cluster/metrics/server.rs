//! A server's metrics.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tender_dashboard::view::View;
use tender_runtime::metrics::{self, Endpoint, Page, Samples};
use tender_runtime::{Bus, LeaseState};
use tokio::sync::watch;

use super::{cluster, new_page, respond};

/// Its holder alone describes the cluster, so that sums over servers count everything once.
const REPORTING_LEASE: &str = "frameworks";
/// While the cluster cannot be read, what was read before stands in for so long.
const MAX_STALENESS: Duration = Duration::from_secs(30);

/// The leases that a server stands for, by name.
pub type Leases = Vec<(String, watch::Receiver<LeaseState>)>;

pub fn routes(bus: Bus, view: Arc<View>, leases: watch::Receiver<Leases>) -> Router {
    let scrape = move || async move {
        let mut page = new_page("server", bus.is_connected());
        let is_reporter = write_leases(&mut page, &leases.borrow());
        write_endpoints(&mut page);
        metrics::counts().write(&mut page);
        let reported = is_reporter && bus.is_connected() && write_cluster(&mut page, &view).await;
        page.gauge("cluster_reported", "Whether this server describes the cluster", reported);
        respond(&page)
    };
    Router::new().route("/metrics", get(scrape))
}

/// Returns whether it holds [`REPORTING_LEASE`].
fn write_leases(page: &mut Page, leases: &Leases) -> bool {
    let (mut samples, mut is_reporter) = (Samples::default(), false);
    for (name, state) in leases {
        let held = state.has_changed().is_ok() && matches!(*state.borrow(), LeaseState::Serving(_));
        samples.add(&[("lease", name)], held.into());
        is_reporter |= held && name == REPORTING_LEASE;
    }
    page.gauge("lease_held", "Whether this server holds the lease", samples);
    is_reporter
}

fn write_endpoints(page: &mut Page) {
    let [mut requests, mut refusals] = <[Samples; 2]>::default();
    for endpoint in Endpoint::ALL {
        let (labels, stats) = ([("endpoint", endpoint.name())], endpoint.stats());
        requests.add(&labels, stats.requests as f64);
        refusals.add(&labels, stats.refusals as f64);
    }
    page.counter("requests", "Calls and requests that this server has had", requests);
    page.counter("refusals", "Calls and requests that this server has refused", refusals);
}

async fn write_cluster(page: &mut Page, view: &Arc<View>) -> bool {
    let reading = view.snapshot().await;
    let is_usable = reading.error.is_none() || reading.age() <= MAX_STALENESS;
    let Some(snapshot) = reading.value.as_ref().filter(|_| is_usable) else { return false };
    let help = "How long ago the cluster was read";
    page.gauge("cluster_reading_age_seconds", help, reading.age().as_secs_f64());
    cluster::write(page, snapshot);
    true
}
