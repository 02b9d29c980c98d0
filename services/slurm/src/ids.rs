//! How Slurm names jobs, the elements of arrays, and steps.

use anyhow::{Context, Result};
use bus_schema::v1::{Code, GetJob, JobId};
use bus_schema::{Array, Indexes, quote};
use tender_client::Client;

/// Every index is below this.
pub const ELEMENTS: u64 = 10_000_000;

/// Programs take ports from the last digits of an id, so those must differ between arrays too.
fn offset(job: u64) -> u64 {
    job % ELEMENTS * 1009 % ELEMENTS
}

/// Scripts name their scratch folders by `SLURM_JOB_ID`, so each element of an array has its own. That is
/// far beyond the ids that jobs have meanwhile.
pub fn element_id(job: JobId, index: u32) -> u128 {
    u128::from(job.0) * u128::from(ELEMENTS)
        + u128::from((u64::from(index) + offset(job.0)) % ELEMENTS)
}

pub fn element_of(id: u128) -> Option<(JobId, u32)> {
    let job = u64::try_from(id / u128::from(ELEMENTS)).ok().filter(|job| *job > 0)?;
    let index = ((id % u128::from(ELEMENTS)) as u64 + ELEMENTS - offset(job)) % ELEMENTS;
    Some((JobId(job), index as u32))
}

/// `42`, `42_7`, `42_[3-9]` or an element's own id, with a step as in `42.0`.
#[derive(Debug, Clone, PartialEq)]
pub struct Target {
    pub job: JobId,
    pub indexes: Option<Indexes>,
    pub step: Option<String>,
}

impl Target {
    pub async fn read(client: &Client, text: &str) -> Result<Self> {
        let invalid = || format!("Invalid job id {}", quote(text));
        let (rest, step) = text.split_once('.').map_or((text, None), |(a, b)| (a, Some(b.into())));
        let (number, indexes) = rest.split_once('_').map_or((rest, None), |(a, b)| (a, Some(b)));
        let indexes = indexes.map(|it| it.trim_matches(['[', ']']).parse::<Array>()).transpose();
        let indexes = indexes.with_context(invalid)?.map(|array| array.indexes().clone());
        let (number, id) =
            (number.parse::<u128>().ok().with_context(invalid)?, number.parse().ok());
        if let Some((job, index)) = element_of(number).filter(|_| indexes.is_none()) {
            let is_a_job = match id {
                Some(id) => match client.status(&GetJob::new(id)).await {
                    Err(error) if error.code() == Some(Code::NotFound) => false,
                    other => other.map(|_| true)?,
                },
                None => false,
            };
            if !is_a_job {
                return Ok(Self { job, indexes: Some(Indexes::range(index, index)), step });
            }
        }
        Ok(Self { job: id.with_context(invalid)?, indexes, step })
    }

    /// Each text may list several, divided by commas.
    pub async fn read_all(client: &Client, texts: impl Iterator<Item = &str>) -> Result<Vec<Self>> {
        let mut targets = Vec::new();
        for text in texts {
            let mut is_in_brackets = false;
            let is_divider = move |letter: char| {
                is_in_brackets = letter == '[' || (is_in_brackets && letter != ']');
                letter == ',' && !is_in_brackets
            };
            for one in text.split(is_divider).map(str::trim).filter(|one| !one.is_empty()) {
                targets.push(Self::read(client, one).await?);
            }
        }
        Ok(targets)
    }

    pub fn has(&self, index: u32) -> bool {
        self.indexes.as_ref().is_none_or(|indexes| indexes.contains(index))
    }
}
