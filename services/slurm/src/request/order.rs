//! When a job may start, and the signal before its end.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::v1::{JobId, JobSpec, JobState, ListJobs, Recipients, Warning};
use bus_schema::{Seconds, quote};
use tender_client::Client;

use crate::ids::Target;
use crate::units;

/// `[R][B]:SIGNAL[@SECONDS]`
pub fn warning(text: &str) -> Result<Warning> {
    let (flags, rest) = text.split_once(':').unwrap_or(("", text));
    ensure!(flags.chars().all(|flag| "BRbr".contains(flag)), "before the `:` come only B and R");
    let (signal, before) = rest.split_once('@').unwrap_or((rest, "60"));
    let mut warning = Warning::new(signal.parse()?, Seconds::new(units::number(before)?.into()));
    warning.to =
        Some(if flags.contains(['B', 'b']) { Recipients::Command } else { Recipients::Steps });
    Ok(warning)
}

pub async fn add_dependencies(client: &Client, text: &str, spec: &mut JobSpec) -> Result<()> {
    ensure!(!text.contains('?'), "Tender does not support `?`: a job waits for all that it names");
    let mut kind = "afterany";
    for term in text.split(',').map(str::trim).filter(|term| !term.is_empty()) {
        if term == "singleton" {
            let mut alike = ListJobs::new();
            (alike.user, alike.name) = (Some(client.user().clone()), spec.name.clone());
            alike.states = vec![JobState::Queued, JobState::Running];
            spec.after_any.extend(client.find_jobs(alike).await?.iter().map(|job| job.id));
            continue;
        }
        let mut parts = term.split(':').peekable();
        kind = parts.next_if(|first| first.starts_with(char::is_alphabetic)).unwrap_or(kind);
        let list = match kind {
            "afterok" => &mut spec.after,
            "afterany" => &mut spec.after_any,
            "afternotok" => &mut spec.after_failure,
            "aftercorr" => {
                bail!("Tender does not support aftercorr: afterok waits for the whole array")
            }
            "after" => bail!("Tender does not support `after`: afterany waits for the job's end"),
            _ => bail!("{} is not afterok, afterany, afternotok or singleton", quote(kind)),
        };
        parts.peek().with_context(|| format!("{kind} names no job"))?;
        for id in parts {
            list.push(whole_job(client, id).await?);
        }
    }
    Ok(())
}

async fn whole_job(client: &Client, id: &str) -> Result<JobId> {
    let Target { job, indexes, .. } = Target::read(client, id).await?;
    ensure!(
        indexes.is_none(),
        "Tender does not support waiting for a part of an array: name job {job}"
    );
    Ok(job)
}
