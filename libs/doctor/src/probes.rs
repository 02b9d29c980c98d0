//! Real tasks that try to exceed their limits.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bus_schema::task::ProcessSpec;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use tender_host::HostError;
use tender_host::cgroup::{Confinement, Limits};
use tender_host::error::During;
use tender_host::gpu::nodes::{LAST_GPU_MINOR, NVIDIA_MAJOR};
use tender_launcher::{
    AllocationSpec, Connection, Container, Ending, Event, LaunchId, LaunchSpec, Outcome,
    container_runtime,
};

use super::Check;

const ROOMY: Limits = Limits { cpu_millis: 1000, mem_mib: 64, max_pids: 64 };
const PATIENCE: Duration = Duration::from_secs(60);
const REMEDY: &str = "run no tasks here until this passes; check that the kernel has the \
                      controller, and that nothing else rewrites Tender's cgroups";

pub(super) struct Prober {
    connection: Connection,
    dir: PathBuf,
}

impl Prober {
    pub fn new(connection: Connection, dir: &Path) -> Result<Self, HostError> {
        connection.receiver.set_timeout(Some(PATIENCE))?;
        Ok(Self { connection, dir: dir.into() })
    }

    pub fn run_all(&mut self, checks: &mut Vec<Check>) -> Result<(), HostError> {
        for probe in [Self::devices, Self::memory, Self::processes, Self::container, Self::cpu] {
            checks.push(probe(self)?);
        }
        Ok(())
    }

    pub fn stop(mut self) -> Result<(), HostError> {
        self.connection.sender.shutdown()?;
        let mut result = Ok(());
        while let Some(event) = self.connection.receiver.recv()? {
            if let Event::Warning { message } = event {
                result = Err(HostError::new("clean up after the probes", message));
            }
        }
        result
    }

    /// No real GPU has this minor, so an open that the rules allow fails in the driver instead.
    fn devices(&mut self) -> Result<Check, HostError> {
        let (subject, node) = ("device denial", self.dir.join("gpu"));
        let unproven = |why| {
            let remedy = "set TMPDIR to a filesystem without nodev, and run this as root";
            Ok(Check::warning(subject, format!("not probed: {why}"), remedy))
        };
        let number = makedev(NVIDIA_MAJOR.into(), LAST_GPU_MINOR.into());
        if let Err(errno) = mknod(&node, SFlag::S_IFCHR, Mode::S_IRUSR, number) {
            return unproven(format!("could not create {}: {errno}", node.display()));
        }
        let script = "true < ../../../gpu";
        let without = self.run("without-gpu", script, ROOMY, &[])?;
        let with = self.run("with-gpu", script, ROOMY, &[LAST_GPU_MINOR])?;
        if without.stderr_tail.contains("Permission denied") {
            return unproven(format!("device nodes do not work in {}", self.dir.display()));
        }
        let denied = |ending: &Ending| ending.stderr_tail.contains("Operation not permitted");
        let allowed = matches!(with.outcome, Outcome::Exited { .. }) && !denied(&with);
        Ok(match denied(&without) {
            true => judge(subject, allowed, "only the task that is given a GPU can open it", &with),
            false => judge(subject, false, "a task without GPUs is refused one", &without),
        })
    }

    fn memory(&mut self) -> Result<Check, HostError> {
        let script = "s=x; i=0; while [ $i -lt 27 ]; do s=$s$s; i=$((i+1)); done";
        let ending = self.run("memory", script, Limits { mem_mib: 16, ..ROOMY }, &[])?;
        let claim = "a task that takes 128 MiB of its 16 MiB is killed";
        Ok(judge("memory limit", ending.usage.oom_kills > 0, claim, &ending))
    }

    fn processes(&mut self) -> Result<Check, HostError> {
        let script = "for i in 1 2 3 4 5 6 7 8; do sleep 9 & done";
        let ending = self.run("processes", script, Limits { max_pids: 4, ..ROOMY }, &[])?;
        let claim = "a task allowed 4 processes cannot start 8";
        Ok(judge("process limit", ending.stderr_tail.contains("fork"), claim, &ending))
    }

    fn cpu(&mut self) -> Result<Check, HostError> {
        let began = Instant::now();
        let limits = Limits { cpu_millis: 100, ..ROOMY };
        let ending = self.run("cpu", "while :; do :; done & sleep 1", limits, &[])?;
        let held = ending.outcome == Outcome::Exited { code: 0 }
            && ending.usage.cpu_time.is_some_and(|used| used < began.elapsed() / 4);
        Ok(judge("CPU limit", held, "a busy task with 0.1 CPU is throttled", &ending))
    }

    /// In an empty image there is no shell, so getting as far as not finding it is success.
    fn container(&mut self) -> Result<Check, HostError> {
        let (subject, rootfs) = ("container images", self.dir.join("image"));
        let runtime = match container_runtime() {
            Ok(runtime) => runtime,
            Err(why) => {
                return Ok(Check::warning(subject, "an agent here is given no images", why));
            }
        };
        std::fs::create_dir(&rootfs).during_at("make an empty image", &rootfs)?;
        let claim = format!("{} creates a container inside a task's cgroup", runtime.display());
        let sandbox = self.dir.join("tasks/container/sandbox");
        let container =
            Container { runtime, rootfs, folders: vec![sandbox], ..Container::default() };
        let remedy = "check that runc works, and that the kernel has overlayfs";
        Ok(match self.run_with("container", "true", ROOMY, &[], Some(container))?.outcome {
            Outcome::ExecFailed { errno: libc::ENOENT, .. } => Check::ok(subject, claim),
            Outcome::SetupFailed(error) => Check::failure(subject, error, remedy),
            outcome => Check::failure(subject, format!("the probe ended as {outcome:?}"), remedy),
        })
    }

    fn run(
        &mut self,
        name: &str,
        script: &str,
        limits: Limits,
        gpus: &[u32],
    ) -> Result<Ending, HostError> {
        self.run_with(name, script, limits, gpus, None)
    }

    fn run_with(
        &mut self,
        name: &str,
        script: &str,
        limits: Limits,
        gpus: &[u32],
        container: Option<Container>,
    ) -> Result<Ending, HostError> {
        let confinement = Confinement { gpu_minors: gpus.into(), ..Confinement::new(limits) };
        let mut allocation = AllocationSpec::new(LaunchId::new(name)?, confinement);
        allocation.container = container.map(Box::new);
        let mut process = ProcessSpec::new(["/bin/sh", "-c", script].map(String::from).into());
        process.env.insert("PATH".into(), "/usr/bin:/bin".into());
        self.connection.sender.launch(LaunchSpec { allocation, process })?;
        while let Some(event) = self.connection.receiver.recv()? {
            if let Event::Ended { ending, .. } = event {
                return Ok(ending);
            }
        }
        Err(HostError::new("run a probe", "the launcher exited").with_value(name))
    }
}

fn judge(subject: &'static str, held: bool, claim: &str, ending: &Ending) -> Check {
    let seen = match &ending.outcome {
        _ if held => return Check::ok(subject, claim),
        Outcome::SetupFailed(error) => error.to_string(),
        outcome => {
            format!("the probe ended as {outcome:?}, saying {:?}", ending.stderr_tail.trim())
        }
    };
    Check::failure(subject, format!("expected that {claim}, but {seen}"), REMEDY)
}
