//! The commands that change jobs and nodes, and `scontrol show`.

mod scancel;
mod scontrol;
mod show;

pub use scancel::run as scancel;
pub use scontrol::run as scontrol;

/// A job that ends or requeues itself sends us SIGTERM, maybe before the answer, and its program would take
/// our death for a failure.
fn outlive_own_job() -> anyhow::Result<()> {
    if crate::variable("TENDER_JOB_ID").is_some() {
        drop(tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?);
    }
    Ok(())
}
