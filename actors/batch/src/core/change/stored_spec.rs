//! How a job's spec is stored. A server of a release without images would pass over `image` and run the
//! command on the host, so such a job is stored with a constraint that keeps it waiting there.

use bus_schema::Constraint;
use bus_schema::v1::JobSpec;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub fn serialize<S: Serializer>(spec: &JobSpec, serializer: S) -> Result<S::Ok, S::Error> {
    if spec.image.is_none() {
        return spec.serialize(serializer);
    }
    let mut guarded = spec.clone();
    guarded.constraints.push(Constraint::server_knows_images());
    guarded.serialize(serializer)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<JobSpec, D::Error> {
    let mut spec = JobSpec::deserialize(deserializer)?;
    if spec.image.is_some() {
        spec.constraints.pop_if(|last| *last == Constraint::server_knows_images());
    }
    Ok(spec)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::core::Submission;

    #[test]
    fn a_job_with_an_image_is_stored_so_that_an_earlier_release_cannot_place_it() {
        let spec = json!({"image": "ubuntu", "resources": {"cpus": 1}, "constraints": ["a==b"]});
        let given = json!({"user": "ann", "token": null, "want": "job-1", "spec": spec});
        let submission: Submission = serde_json::from_value(given).unwrap();
        let stored = serde_json::to_value(&submission).unwrap();
        let expected = json!(["a==b", "tender.server==a release with images"]);
        assert_eq!(stored["spec"]["constraints"], expected);
        assert_eq!(stored["spec"]["command"], json!([]));
        assert_eq!(serde_json::from_value::<Submission>(stored).unwrap(), submission);
    }
}
