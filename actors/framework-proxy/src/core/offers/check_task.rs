//! What is wrong with a task whatever its offer.

use bus_schema::quote;
use bus_schema::task::{Placement, ProcessSpec};
use bus_schema::v1::{Code, Problem, Task};

/// Labels travel with every status and listing.
const MAX_LABEL_BYTES: usize = 2048;

pub fn check_task(task: &Task, process: &ProcessSpec) -> Result<(), Problem> {
    let time_limit_secs = task.time_limit_secs;
    Placement { time_limit_secs, ..Placement::new(task.resources.clone()) }.check()?;
    if let Some(problem) = process.problem() {
        return Err(Problem::new(Code::BadRequest, problem));
    }
    if let Some(output) = process.output.as_ref().filter(|output| !output.starts_with('/')) {
        let message = format!("the output {} is not an absolute path", quote(output));
        return Err(Problem::new(Code::BadRequest, message));
    }
    let labels: usize = task.labels.iter().map(|(key, value)| key.len() + value.len() + 6).sum();
    if labels > MAX_LABEL_BYTES {
        return Err(Problem::new(
            Code::TooLarge,
            format!("its labels have {labels} bytes and may have {MAX_LABEL_BYTES}"),
        ));
    }
    Ok(())
}
