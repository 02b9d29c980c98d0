//! The options by which `jobs` and `cancel` pick jobs.

use anyhow::{Result, ensure};
use bus_schema::v1::{JobId, JobState, ListJobs};
use bus_schema::{RoleName, UserName};
use tender_client::Client;

use super::moments;

#[derive(Default, PartialEq, clap::Args)]
pub struct JobFilter {
    #[arg(value_name = "JOB")]
    pub jobs: Vec<JobId>,
    /// Only your own jobs
    #[arg(long, conflicts_with = "user")]
    me: bool,
    /// Only this user's jobs
    #[arg(long, value_parser = UserName::of_account)]
    user: Option<UserName>,
    /// Only jobs that are queued, running, finished, failed or cancelled; several are joined by commas
    #[arg(long, value_parser = state, value_delimiter = ',')]
    state: Vec<JobState>,
    /// Only jobs of this name
    #[arg(long)]
    name: Option<String>,
    /// Only jobs in this role or beneath it
    #[arg(long)]
    role: Option<RoleName>,
    /// Leave out jobs that ended before this date, or longer ago than this, such as 2h
    #[arg(long, value_parser = moments::past, value_name = "TIME")]
    since: Option<u64>,
}

fn state(text: &str) -> Result<JobState> {
    let word = text.trim().to_lowercase();
    ensure!(
        JobState::KNOWN.contains(&word.as_str()),
        "write one of {}",
        JobState::KNOWN.join(", ")
    );
    Ok(word.as_str().into())
}

impl JobFilter {
    /// Whether it says more than which ids.
    pub fn has_conditions(&self) -> bool {
        *self != Self { jobs: self.jobs.clone(), ..Self::default() }
    }

    pub fn into_request(self, client: &Client) -> ListJobs {
        let mut list = ListJobs::new();
        list.ids = self.jobs;
        list.user = self.user.or(self.me.then(|| client.user().clone()));
        list.states = self.state;
        list.name = self.name;
        list.role = self.role;
        list.since_ms = self.since;
        list
    }
}
