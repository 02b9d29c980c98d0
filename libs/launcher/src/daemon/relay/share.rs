//! How an allocation's CPUs and GPUs are shared out among its steps.

use bus_schema::v1::StartStep;
use bus_schema::{Kind, Milli};

use crate::AllocationSpec;
use crate::relay::Answer;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Share {
    pub cpus: Milli,
    /// Places among the allocation's.
    pub gpus: Vec<usize>,
    overlaps: bool,
}

impl Share {
    /// `others` are what other steps have. The error is the answer to give.
    pub fn take<'a>(
        asked: &StartStep,
        of: &AllocationSpec,
        others: impl Iterator<Item = &'a Share>,
    ) -> Result<Self, Answer> {
        let all_cpus = Milli(of.confinement.limits.cpu_millis);
        let cpus = asked.cpus.unwrap_or(all_cpus);
        let count = asked.gpus.map_or(of.gpus.len(), |count| count as usize);
        let (mut free_cpus, mut gpus) = (all_cpus.0, Vec::from_iter(0..of.gpus.len()));
        let describe = |cpus: u64, gpus: usize| {
            let gpus = Kind::Gpus.describe(Milli::whole(gpus as u64).0);
            format!("{} and {gpus}", Kind::Cpus.describe(cpus))
        };
        let wanted = describe(cpus.0, count);
        if cpus > all_cpus || count > gpus.len() {
            let there = describe(free_cpus, gpus.len());
            return Err(Answer::Invalid(format!("the step needs {wanted}, of only {there}")));
        }
        for other in others.filter(|other| !other.overlaps && !asked.overlap) {
            free_cpus = free_cpus.saturating_sub(other.cpus.0);
            gpus.retain(|gpu| !other.gpus.contains(gpu));
        }
        if cpus.0 > free_cpus || count > gpus.len() {
            let free = describe(free_cpus, gpus.len());
            return Err(Answer::Waits(format!("it needs {wanted}, and other steps leave {free}")));
        }
        gpus.truncate(count);
        Ok(Self { cpus, gpus, overlaps: asked.overlap })
    }
}
