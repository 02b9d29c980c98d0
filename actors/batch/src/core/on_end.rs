//! A job's `on_end` command, which is a small job of its own that runs after it.
//!
//! That job is queued right after the first. The log may stop between the two, so it follows from the log
//! which jobs still lack theirs.

use bus_schema::v1::JobSpec;
use bus_schema::{Milli, Resources};

use super::job::Job;
use super::spec::Shape;
use super::{Change, Core, Submission};

const CPUS: Milli = Milli(500);
const MEM_MIB: u64 = 512;

impl<C> Core<C> {
    pub(super) fn queue_on_end_commands(&mut self) {
        while let Some(first) = self.queue.lacking_on_end.pop_first() {
            let Some(job) = self.queue.get(&first) else { continue };
            let (id, spec) = (self.queue.next_id(), spec_after(job));
            let submission = Submission {
                want: self.queue.wants.id_for(id, &Shape::of(&job.submission.user, &spec)),
                spec,
                on_end_of: Some(first),
                token: None,
                ..job.submission.clone()
            };
            self.record(id, Change::Submitted(Box::new(submission)));
        }
    }
}

/// It asks for no more than the job did, so it fits wherever that does.
fn spec_after(job: &Job) -> JobSpec {
    let first = &job.submission.spec;
    let command = vec!["/bin/sh".into(), "-c".into(), first.on_end.clone().unwrap_or_default()];
    let resources =
        Resources::new(first.resources.cpus.min(CPUS), first.resources.mem_mib.min(MEM_MIB));
    let mut spec = JobSpec::new(command, resources);
    spec.name = Some(format!("on-end-{}", job.id));
    spec.after_any = vec![job.id];
    spec.role.clone_from(&first.role);
    spec.priority = first.priority;
    spec.constraints.clone_from(&first.constraints);
    spec.env = job.env.whole();
    spec.workdir.clone_from(&first.workdir);
    spec.umask = first.umask;
    spec
}

/// What such a command is told of the job that has ended.
pub fn variables(job: &Job) -> Vec<(String, String)> {
    let Some((id, (state, code))) = job.submission.on_end_of.zip(job.earlier_outcome.as_ref())
    else {
        return Vec::new();
    };
    vec![
        ("TENDER_ENDED_JOB_ID".into(), id.to_string()),
        ("TENDER_ENDED_STATE".into(), state.to_string()),
        ("TENDER_ENDED_EXIT_CODE".into(), code.unwrap_or_default().to_string()),
    ]
}
