//! What can happen to a job. These types are stored, so they may only grow by optional fields.

use bus_schema::internal::Time;
use bus_schema::v1::{Attempt, JobId, JobSpec, JobState};
use bus_schema::{AgentName, Constraint, Indexes, Resources, Seconds, UserName, WantId};
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub at_ms: Time,
    pub change: Change,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Box<Requested>>,
}

/// Who asked for a change, and why.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Requested {
    pub by: UserName,
    pub reason: Option<String>,
    pub token: Option<String>,
}

/// Decisions are stored rather than their inputs, so a release with other rules replays them alike.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Submitted(Box<Submission>),
    /// Stored before the accept is sent: from here on these may be running.
    Launched {
        indexes: Indexes,
        /// Where they went: one for all, or one for each member of a gang.
        #[serde(default)]
        agents: Vec<AgentName>,
        /// They wait there for the slots of others.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        ahead: bool,
    },
    /// It was given ahead and never began, which is no attempt.
    Returned {
        index: u32,
    },
    /// It started, or if it has a verdict, ended.
    Attempt(Box<Attempt>),
    /// The agents on which its tasks failed to start get them again.
    AvoidanceEnded {},
    Cancelled {},
    IndexesCancelled {
        indexes: Indexes,
    },
    /// Its image's tag stands for this digest from here on.
    ImagePinned {
        digest: String,
    },
    /// The jobs that it was to run after have ended as they had to, and its time has come.
    Released {
        /// For an `on_end` command: the state and the exit code of its job.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        outcome: Option<(JobState, Option<u8>)>,
    },
    /// One of those did not, so it is cancelled.
    DependencyFailed {
        job: JobId,
        state: JobState,
    },
    Held {},
    HoldEnded {},
    /// Its live tasks, or these of them, are to be ended, and queued again at no cost.
    Requeued {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        indexes: Option<Indexes>,
    },
    /// This live task, with its gang if it has one, is to be ended as a failure.
    Stalled {
        index: u32,
        message: String,
    },
    Updated(Box<SpecUpdate>),
    /// It has come back from a backup, and is on hold. Its later launches are numbered so much higher.
    Restored {
        backed_up: Time,
        skipped_launches: u32,
    },
}

/// What is left out is kept.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SpecUpdate {
    pub name: Option<String>,
    pub priority: Option<i32>,
    pub time_limit_secs: Option<Seconds>,
    /// That limit holds even if it is above the role's maximum.
    pub may_exceed_role: bool,
    pub resources: Option<Resources>,
    /// Its later tasks are launched under this want, since its shape has changed.
    pub want: Option<WantId>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub user: UserName,
    /// As [`bus_schema::internal::UserSettings::since`].
    #[serde(default)]
    pub user_since: Time,
    pub token: Option<String>,
    /// Running tasks are counted against this id, so it has to outlive a restart.
    pub want: WantId,
    /// With its name and role filled in.
    #[serde(deserialize_with = "migrated_spec")]
    pub spec: JobSpec,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traceparent: Option<String>,
    /// It is the `on_end` command of that job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub on_end_of: Option<JobId>,
}

fn migrated_spec<'de, D: Deserializer<'de>>(stored: D) -> Result<JobSpec, D::Error> {
    let mut spec = JobSpec::deserialize(stored)?;
    if spec.image.is_some() {
        Constraint::strip_stored_image_guard(&mut spec.constraints);
    }
    Ok(spec)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_released_job_with_an_image_loses_its_made_up_constraint() {
        let constraints = ["a==b", "tender.server==a release with images"];
        let spec = json!({"image": "ubuntu", "resources": {"cpus": 1}, "constraints": constraints});
        let stored = json!({"user": "ann", "token": null, "want": "job-1", "spec": spec});
        let submission: Submission = serde_json::from_value(stored).unwrap();
        assert_eq!(json!(submission)["spec"]["constraints"], json!(["a==b"]));
    }
}
