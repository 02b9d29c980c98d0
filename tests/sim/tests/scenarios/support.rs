//! Short ways to say what a scenario holds.

use std::ops::{Deref, DerefMut, RangeInclusive};

use bus_schema::internal::Machine;
use bus_schema::v1::{Cause, JobId, JobSpec, SetRole, Want};
use bus_schema::{FrameworkId, Milli, ResourceSpec, Resources, Seconds};
use serde_json::json;
use tender_sim::{Manner, Work, World, machine};

/// Memory that is left out is plentiful in an agent and slight in a task.
fn resources(spec: &str, mem_mib: u64) -> Resources {
    spec.parse::<ResourceSpec>().unwrap().over(Resources::new(Milli::ONE, mem_mib))
}

pub fn host(name: &str, spec: &str) -> Machine {
    machine(name, resources(spec, 1 << 20), "NVIDIA H100 80GB HBM3")
}

/// `count` at once, none of which ends.
pub fn tasks(count: u32, spec: &str) -> Work {
    let mut want = Want::new(format!("{count} of {spec}").parse().unwrap(), resources(spec, 16));
    want.count = Some(count);
    Work::new(want)
}

pub const HOUR: u64 = 3600;

/// It runs for so many seconds.
pub fn job(spec: &str, secs: u64) -> JobSpec {
    JobSpec::new(vec!["sleep".into(), (secs * 1000).to_string()], resources(spec, 16))
}

pub fn changed(mut job: JobSpec, change: impl FnOnce(&mut JobSpec)) -> JobSpec {
    change(&mut job);
    job
}

pub trait Options {
    fn lasting(self, millis: RangeInclusive<u64>) -> Self;
    fn in_all(self, total: u32) -> Self;
    fn with(self, change: impl FnOnce(&mut Want)) -> Self;
}

impl Options for Work {
    fn lasting(mut self, millis: RangeInclusive<u64>) -> Self {
        self.runs_for = Some(millis);
        self
    }

    fn in_all(mut self, total: u32) -> Self {
        self.total = Some(total);
        self
    }

    fn with(mut self, change: impl FnOnce(&mut Want)) -> Self {
        change(&mut self.want);
        self
    }
}

/// A world that fails its test if any invariant was broken.
pub struct Cluster(World);

impl Cluster {
    pub fn new(shards: u16, seed: u64) -> Self {
        Self(World::new(shards, seed))
    }

    pub fn agents(mut self, prefix: &str, count: u32, spec: &str) -> Self {
        (0..count).for_each(|at| self.add_agent(host(&format!("{prefix}-{at}"), spec)).unwrap());
        self.run_for(300);
        self
    }

    /// A framework named after its role.
    pub fn join(&mut self, role: &str, manner: Manner, work: Vec<Work>) -> FrameworkId {
        self.add_framework(&role.replace('/', "_"), json!({ "roles": [role] }), manner, work)
            .unwrap()
    }

    pub fn declare(&mut self, role: &str, work: Work) -> FrameworkId {
        self.join(role, Manner::Declared, vec![work])
    }

    pub fn join_preemptible(&mut self, role: &str, manner: Manner, work: Work) -> FrameworkId {
        let subscribe = json!({ "roles": [role], "preemptible": true });
        self.add_framework(&role.replace('/', "_"), subscribe, manner, vec![work]).unwrap()
    }

    pub fn queue(&mut self, user: &str, job: JobSpec) -> JobId {
        self.submit(user, job).unwrap()
    }

    pub fn has_started(&self, job: JobId) -> bool {
        self.jobs.launches.contains_key(&job)
    }

    pub fn skip(&mut self, secs: u64) {
        let end = self.now + Seconds::new(secs);
        self.run_skipping_until(end);
    }

    pub fn gpus_of(&self, user: &str) -> u64 {
        let own = self.running().filter(|task| task.allocation.owner.as_str() == user);
        own.map(|task| task.allocation.resources.gpus.0 / Milli::ONE.0).sum()
    }

    /// `setting` is named as its flag is, and a time is in seconds.
    pub fn role(&mut self, name: &str, setting: &str, value: &str) {
        let mut change = SetRole::new(name.parse().unwrap());
        match setting {
            "weight" => change.weight = Some(value.parse().unwrap()),
            "limit" => change.limit = Some(value.parse().unwrap()),
            "may-preempt" => change.may_preempt = Some(value.parse().unwrap()),
            "min-run-time" => change.min_run_time_secs = Some(Seconds::new(value.parse().unwrap())),
            "max-priority" => change.max_priority = Some(value.parse().unwrap()),
            _ => change.guarantee = Some(value.parse().unwrap()),
        }
        self.set_role(change).unwrap();
    }

    /// What `explain` says for this cause about the framework's first want.
    #[track_caller]
    pub fn cause(&mut self, framework: &FrameworkId, code: Cause) -> String {
        let causes = self.explain(framework).unwrap().wants.remove(0).causes;
        let found = causes.iter().find(|finding| finding.code == code);
        found.unwrap_or_else(|| panic!("no `{code}` among {causes:#?}")).message.clone()
    }

    #[track_caller]
    pub fn expect_running(&mut self, framework: &FrameworkId, count: usize, within_ms: u64) {
        if !self.run_until(within_ms, |world| running(world, framework) == count) {
            let (runs, why) = (running(self, framework), self.explain(framework));
            panic!("{framework} runs {runs} tasks and not {count} after {within_ms} ms: {why:#?}");
        }
    }
}

pub fn running(world: &World, framework: &FrameworkId) -> usize {
    world.running().filter(|task| task.allocation.framework == *framework).count()
}

impl Deref for Cluster {
    type Target = World;

    fn deref(&self) -> &World {
        &self.0
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.0
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.checker.violations.first(), None);
        }
    }
}
