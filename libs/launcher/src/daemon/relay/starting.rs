//! Starts the tasks of a later step: their variables, their cgroup and their container.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;

use bus_schema::Milli;
use bus_schema::task::ProcessSpec;
use bus_schema::v1::{JobSpec, StepTask};
use tender_host::HostError;
use tender_host::cgroup::StepCgroup;
use tender_host::error::During;

use super::Task;
use super::attached::AttachedStep;
use super::member::Member;
use super::share::Share;
use crate::daemon::child::Child;
use crate::daemon::namespace::NamespaceKeeper;
use crate::daemon::plan::Plan;
use crate::daemon::stdio;
use crate::daemon::step::Step;
use crate::relay::StepSpec;
use crate::{AllocationSpec, TaskFiles, Volume};

type Variables = BTreeMap<String, String>;

/// A step that does not name these has the allocation's.
#[rustfmt::skip]
const OF_THE_MACHINE: [&str; 14] = [
    "CUPY_GPU_MEMORY_LIMIT", "GLOO_SOCKET_IFNAME", "HOME", "LOGNAME", "PATH", "TENDER_AGENTS",
    "TENDER_GPU_MEM_FRACTION", "TENDER_GPU_MEM_MIB", "TENDER_HOSTS", "TENDER_INTERFACE",
    "TF_FORCE_GPU_ALLOW_GROWTH", "TMPDIR", "USER", "XLA_PYTHON_CLIENT_MEM_FRACTION",
];
/// Each lists the allocation's GPUs, in their order.
const GPU_LISTS: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "TENDER_GPU_UUIDS"];

pub(super) struct Starter<'a> {
    pub task: Task<'a>,
    pub spec: &'a StepSpec,
    pub share: &'a Share,
    /// Names its cgroup and its folder.
    pub serial: u64,
    /// Held by the relay, so that no other descriptor has this number.
    pub channel_place: RawFd,
}

impl Starter<'_> {
    /// After an error, `step` has whatever was made.
    pub fn start(&self, step: &mut AttachedStep) -> Result<(), HostError> {
        let (first, mut files) = (self.task.first, self.task.files.clone());
        let allocation = self.allocation();
        if let Some(parent) = first.cgroup.filter(|_| !self.spec.is_exec) {
            let cgroup = step.cgroup.insert(StepCgroup::create(parent, self.serial)?);
            if self.is_narrowed() {
                cgroup.narrow(&allocation.confinement)?;
            }
        }
        let mut keeper = None;
        if self.spec.container.is_some() {
            files.folder.push(format!("step-{}", self.serial));
            std::fs::create_dir(&files.folder)
                .during_at("create the step's folder", &files.folder)?;
            step.folder = Some(files.folder.clone());
            keeper = NamespaceKeeper::new(first.cgroup)?;
        }
        let env = self.variables();
        for task in &self.spec.asked.tasks {
            let joins = keeper.is_none() || !step.members.is_empty();
            let plan = Plan { joins, ..self.plan(task, env.clone(), &allocation, &files)? };
            let (mut stdio, ends) = stdio::connect(&plan)?;
            let mut channel = None;
            if self.spec.asked.channel.is_some() {
                let action = "make the task's channel";
                let (theirs, ours) = UnixStream::pair().during(action)?;
                let ours: File = stdio::nonblocking(ours.into())?;
                channel = Some((ours.try_clone().during(action)?, ours));
                stdio.channel = Some((theirs.into(), self.channel_place));
            }
            let child = Child {
                plan: &plan,
                step_cgroup: step.cgroup.as_ref(),
                keeper: keeper.as_ref().or(first.keeper),
                template: None,
                ..*first
            };
            let process = Step::start(&child, &stdio)?;
            step.members.push(Member::of_process(process, ends, channel));
        }
        Ok(())
    }

    /// Whether it can open fewer GPUs than its allocation can, and so numbers them anew.
    fn is_narrowed(&self) -> bool {
        let whole = &self.task.spec.allocation;
        whole.is_filtered && self.share.gpus.len() < whole.gpus.len()
    }

    /// The allocation, as far as this step has it.
    fn allocation(&self) -> AllocationSpec {
        let mut own = self.task.spec.allocation.clone();
        if self.is_narrowed() {
            own.confinement.gpu_minors = self.share.gpus.iter().map(|&at| own.gpus[at]).collect();
        }
        if let Some((container, _)) = &self.spec.container {
            let mut container = Box::new(container.clone());
            let tmpdir = self.task.spec.process.env.get("TMPDIR");
            container.volumes.extend(tmpdir.map(|it| Volume::in_place(it.into(), true)));
            (own.container, own.neighbours, own.series) = (Some(container), None, None);
        }
        own
    }

    fn variables(&self) -> Variables {
        let (asked, whole) = (&self.spec.asked, &self.task.spec.process.env);
        if self.spec.is_exec {
            return whole.clone();
        }
        let named = |names: &'static [&str]| {
            let found = names.iter().filter_map(|&name| whole.get_key_value(name));
            found.map(|(name, value)| (name.clone(), value.clone()))
        };
        let mut env: Variables = named(&OF_THE_MACHINE).collect();
        env.extend(asked.env.as_ref().unwrap_or(whole).clone());
        env.extend(self.spec.container.iter().flat_map(|(_, own)| own.clone()));
        if asked.env.is_none() && env.get("OMP_NUM_THREADS") == whole.get("TENDER_THREADS") {
            env.remove("OMP_NUM_THREADS");
        }
        env.extend(named(JobSpec::VARIABLES));
        keep_gpus(&mut env, self.share.gpus.iter().copied());
        if self.is_narrowed() {
            let numbers: Vec<_> = (0..self.share.gpus.len()).map(|at| at.to_string()).collect();
            env.insert(GPU_LISTS[0].into(), numbers.join(","));
        }
        let cpus = (self.share.cpus.0 / Milli::ONE.0 / asked.tasks.len().max(1) as u64).max(1);
        env.entry("OMP_NUM_THREADS".into()).or_insert(cpus.to_string());
        env.extend(["TENDER_CPUS", "TENDER_THREADS"].map(|name| (name.into(), cpus.to_string())));
        env.extend(asked.channel.clone().map(|name| (name, self.channel_place.to_string())));
        env
    }

    fn plan(
        &self,
        task: &StepTask,
        mut env: Variables,
        allocation: &AllocationSpec,
        files: &TaskFiles,
    ) -> Result<Plan, HostError> {
        let (asked, first) = (&self.spec.asked, &self.task.spec.process);
        if let Some(places) = &task.gpus {
            if places.iter().any(|&at| at as usize >= self.share.gpus.len()) {
                return Err(HostError::new("give a task its GPUs", "its step has too few"));
            }
            keep_gpus(&mut env, places.iter().map(|&at| at as usize));
        }
        env.extend(task.env.clone());
        let process = ProcessSpec {
            env,
            workdir: asked.workdir.clone().or(first.workdir.clone()),
            umask: asked.umask.or(first.umask),
            soft_limits: asked.soft_limits.or(first.soft_limits),
            stdin: task.stdin,
            pty: task.pty,
            ..ProcessSpec::new(asked.command.clone())
        };
        let plan = Plan::new(allocation, &process, files)?;
        let in_workdir = |path: &Option<String>| path.as_ref().map(|it| plan.workdir.join(it));
        let own_files = [&task.stdout, &task.stderr].map(in_workdir);
        Ok(Plan { own_files, truncates: task.truncate, ..plan })
    }
}

fn keep_gpus(env: &mut Variables, places: impl Iterator<Item = usize> + Clone) {
    for (_, list) in env.iter_mut().filter(|(name, _)| GPU_LISTS.contains(&name.as_str())) {
        let all: Vec<_> = list.split(',').collect();
        *list = places.clone().filter_map(|at| all.get(at).copied()).collect::<Vec<_>>().join(",");
    }
}
