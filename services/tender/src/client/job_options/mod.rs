//! The options that `run` and `submit` share.

pub(crate) mod file;
mod script;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bus_schema::task::{Placement, ProcessSpec};
use bus_schema::v1::{JobId, JobSpec, TerminalSize, Volume, Warning};
use bus_schema::{Array, Constraint, Milli, Resources, RoleName, Seconds, format_mib};

use tender_cli::{image, inherited, values};

use super::moments;
use super::terminal::say;
use super::whole_machine::Whole;
use values::{DEFAULT_MIB_PER_CPU, Memory, gpu_model, grace, memory, stray_word, warning};
pub use values::{duration, variable};

const USUAL_ROWS: u16 = 24;
const USUAL_COLUMNS: u16 = 80;

// None has a default here, so that what the command line leaves open can come from a job file.
#[derive(Debug, Default, PartialEq, clap::Args)]
pub struct JobOptions {
    /// What listings call it [default: the program's name]
    #[arg(long)]
    name: Option<String>,
    /// CPUs for each task, such as 4 or 0.5 [default: 1]
    #[arg(long, value_name = "N")]
    cpus: Option<Milli>,
    /// Memory for each task, such as 512M or 16G, or `all` of its machine's [default: 2 GiB a CPU]
    #[arg(long, value_parser = memory, value_name = "SIZE")]
    mem: Option<Memory>,
    /// Give each task a whole machine, which has at least what the other options ask for
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    exclusive: Option<bool>,
    /// GPUs for each task: whole ones, or a share below 1
    #[arg(long, value_name = "N")]
    gpus: Option<Milli>,
    /// So much of one GPU's memory, such as 10G; with --gpus, only GPUs that have at least so much
    #[arg(long, value_parser = bus_schema::parse_mib, value_name = "SIZE")]
    gpu_mem: Option<u64>,
    /// A MIG slice for each task, such as 1g.10gb
    #[arg(long, value_name = "PROFILE")]
    mig: Option<String>,
    /// Only GPUs whose model has these words, such as h100 or 'h100|a100'
    #[arg(long, value_parser = gpu_model, value_name = "MODEL")]
    gpu_model: Option<Constraint>,
    /// Ports for each task, which it finds in TENDER_PORTS
    #[arg(long, value_name = "N")]
    ports: Option<u16>,
    /// Only agents where KEY==A|B or KEY!=A|B holds; may be repeated
    #[arg(long = "constraint", value_name = "CONSTRAINT")]
    constraints: Vec<Constraint>,
    /// A task for each index: 1-100, 1,5,9, 0-30:10, or 1-100%10 for ten at once
    #[arg(long, value_name = "INDEXES")]
    array: Option<Array>,
    /// So many tasks that start together and fail together
    #[arg(long, conflicts_with = "array", value_name = "N")]
    gang: Option<u32>,
    /// Put each member of the gang on a machine of its own
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    spread: Option<bool>,
    /// Keep the gang to machines with one value of this attribute, such as rack
    #[arg(long, value_name = "ATTRIBUTE")]
    within: Option<String>,
    /// Keep the gang to as few values of this attribute as are free when it starts
    #[arg(long, conflicts_with = "within", value_name = "ATTRIBUTE")]
    near: Option<String>,
    /// Run the command only in the gang's first member, and hold the others for its steps
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    once: Option<bool>,
    /// The role whose share it uses [default: your name]
    #[arg(long)]
    role: Option<RoleName>,
    /// Among the waiting jobs of its role, higher goes first [default: 0]
    #[arg(long, allow_negative_numbers = true, value_name = "N")]
    priority: Option<i32>,
    /// End a task that has run so long, such as 90m or 1:30:00
    #[arg(long, value_parser = duration, value_name = "DURATION")]
    time: Option<Seconds>,
    /// Send a signal so long before the time limit, and on preemption, such as USR1@5m
    #[arg(long, value_parser = warning, value_name = "SIGNAL@DURATION")]
    signal: Option<Warning>,
    /// Between SIGTERM and SIGKILL when a task is ended [default: 10s]
    #[arg(long, value_parser = grace, value_name = "DURATION")]
    grace: Option<Seconds>,
    /// More tries for each index that fails
    #[arg(long, value_name = "N")]
    retries: Option<u32>,
    /// More attempts after a time limit, which use none of the retries
    #[arg(long, value_name = "N")]
    resumes: Option<u32>,
    /// End an attempt whose GPUs make no progress for so long, and try again on other machines
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    stall_timeout: Option<Seconds>,
    /// Start once this job has finished, and never if it does not; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "JOB")]
    after: Vec<JobId>,
    /// Start once this job has ended, in whatever way; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "JOB")]
    after_any: Vec<JobId>,
    /// Start once this job has failed or was cancelled, and never if it finishes; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "JOB")]
    after_failure: Vec<JobId>,
    /// Start no earlier than this, such as 18:00, '2027-01-31 08:00', or 2h for so long from now
    #[arg(long, value_parser = moments::future, value_name = "TIME")]
    begin: Option<u64>,
    /// A line of shell that runs as you once the job has ended, in whatever way
    #[arg(long, value_name = "COMMAND")]
    on_end: Option<String>,
    /// Go first, and take the place of ordinary jobs if need be; the role must allow it
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    urgent: Option<bool>,
    /// Use idle resources, and be queued again when other work needs them
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    preemptible: Option<bool>,
    /// Be queued again when a silent agent is given up, though the attempt may still be running
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    requeue_lost: Option<bool>,
    /// Fail, and never run again, if it is preempted or its machine is lost
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    no_requeue: Option<bool>,
    /// Queue it on hold, until `tender release`
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    hold: Option<bool>,
    /// Run it on a terminal, which `tender run` joins to yours, and so does `tender attach`
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    pty: Option<bool>,
    /// Append stdout and stderr to this file, in which %j is the job's id, %x its name and %a the index
    #[arg(long, value_name = "FILE")]
    output: Option<String>,
    /// Set a variable on top of your own environment; may be repeated
    #[arg(long, value_parser = variable, value_name = "K=V")]
    env: Vec<(String, String)>,
    /// Where it runs [default: the current folder]
    #[arg(long, value_name = "DIR")]
    workdir: Option<PathBuf>,
    /// Run in this container image: a registry reference, docker-archive:FILE or oci-archive:FILE
    #[arg(long)]
    image: Option<String>,
    /// Run this in place of the image's entrypoint and command; '' means none
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// Mount a folder or a file of the agent in the container; may be repeated
    #[arg(long = "volume", value_parser = image::volume, value_name = "SOURCE[:TARGET][:ro]")]
    volumes: Vec<Volume>,
    /// A TOML job file, whose keys are these options and `command`; options given here override it
    file: Option<PathBuf>,
    // Catches `tender run python train.py`, to say what it lacks.
    #[arg(hide = true, value_parser = stray_word, value_name = "FILE")]
    stray: Vec<String>,
    /// The program and its arguments, which no shell reads
    #[arg(last = true, required_unless_present_any = ["file", "image"], value_name = "CMD")]
    command: Vec<String>,
}

/// A job as its options give it. Only the cluster knows how large a whole machine is.
pub struct AskedJob {
    pub spec: JobSpec,
    pub whole: Option<Whole>,
}

impl JobOptions {
    pub async fn into_job(mut self) -> Result<AskedJob> {
        if let Some(path) = self.file.take() {
            self = self.over(file::read(&path)?);
            let fix = r#"add a line such as command = ["python", "train.py"]"#;
            ensure!(
                !self.command.is_empty() || self.image.is_some(),
                "{} has no command: {fix}",
                path.display()
            );
        }
        let is_for_image = self.entrypoint.is_some() || !self.volumes.is_empty();
        ensure!(self.image.is_some() || !is_for_image, "--entrypoint and --volume need --image");
        let (cpus, gpus) = (self.cpus.unwrap_or(Milli::ONE), self.gpus.unwrap_or_default());
        let no_gpus = "--gpu-model picks among GPUs, and the job asks for none: add --gpus 1";
        let has_gpus = gpus > Milli::ZERO || self.gpu_mem.is_some() || self.mig.is_some();
        ensure!(self.gpu_model.is_none() || has_gpus, no_gpus);
        if self.signal.is_some() && self.time.is_none() {
            say("without --time, --signal is sent only if the job's role gives it a time limit, or it is preempted")
                .await;
        }
        let whole = match (self.exclusive, self.mem) {
            (Some(true), _) => Some(Whole::Machine),
            (_, Some(Memory::All)) => Some(Whole::Memory),
            _ => None,
        };
        let mem_mib = match self.mem {
            Some(Memory::Mib(mib)) => mib,
            _ if whole.is_some() => 1,
            _ => default_mib(cpus),
        };
        let mut resources = Resources::new(cpus, mem_mib);
        resources.gpus = gpus;
        resources.ports = self.ports.unwrap_or(0).into();

        if let Some((home, rest)) =
            self.workdir.as_deref().and_then(Path::to_str).and_then(inherited::split_home)
        {
            self.workdir = Some((home + rest).into());
        }
        if let Some((home, rest)) = self.output.as_deref().and_then(inherited::split_home) {
            self.output = Some(home.replace('%', "%%") + rest);
        }
        let folder = std::path::absolute(self.workdir.as_deref().unwrap_or(".".as_ref()))
            .context("cannot tell the job's folder: give --workdir an absolute path")?;
        let folder = folder.into_os_string().into_string();
        let folder =
            folder.map_err(|path| anyhow!("the folder {path:?} is not UTF-8: use --workdir"))?;

        let mut env = environment(&self.env, self.image.is_some()).await;
        if self.workdir.is_some() && self.env.iter().all(|(name, _)| name != "PWD") {
            env.insert("PWD".into(), folder.clone());
        }

        // Every field is named, so that a new option does not compile until it is dealt with.
        let mut spec = JobSpec::new(Vec::new(), Resources::default());
        spec.set_process(ProcessSpec {
            command: self.command,
            env,
            workdir: Some(folder),
            umask: Some(inherited::umask()),
            soft_limits: Some(inherited::soft_limits()?),
            output: self.output,
            warning: self.signal,
            pty: (self.pty == Some(true)).then(|| TerminalSize::new(USUAL_ROWS, USUAL_COLUMNS)),
            image: self.image,
            entrypoint: self.entrypoint.map(|it| if it.is_empty() { vec![] } else { vec![it] }),
            volumes: self.volumes,
            // The first two are found below, and `tender run` sets the others.
            registry_auth: None,
            script: None,
            stdin: false,
            live_output: false,
        });
        spec.set_placement(Placement {
            resources,
            role: self.role,
            constraints: self.constraints.into_iter().chain(self.gpu_model).collect(),
            time_limit_secs: self.time,
            priority: self.priority.unwrap_or(0),
            urgent: self.urgent == Some(true),
            spread: self.spread == Some(true),
            gpu_mem_mib: self.gpu_mem,
            mig: self.mig,
            within: self.within,
            near: self.near,
        });
        spec.name = self.name;
        spec.named_env = self.env.into_iter().map(|(name, _)| name).collect();
        spec.after = self.after;
        spec.after_any = self.after_any;
        spec.after_failure = self.after_failure;
        spec.begin_at_ms = self.begin;
        spec.on_end = self.on_end;
        spec.resumes = self.resumes.unwrap_or(0);
        spec.stall_timeout_secs = self.stall_timeout;
        spec.array = self.array;
        spec.gang = self.gang;
        spec.once = self.once == Some(true);
        spec.no_requeue = self.no_requeue == Some(true);
        spec.held = self.hold == Some(true);
        spec.retries = self.retries.unwrap_or(0);
        spec.grace_secs = self.grace;
        spec.preemptible = self.preemptible == Some(true);
        spec.requeue_lost = self.requeue_lost == Some(true);
        image::complete(&mut spec, self.workdir.is_some()).await?;
        spec.script = script::of(&spec).await?;
        if let Some(script) = spec.script.as_ref().filter(|it| tender_slurm::has_header(&it.text)) {
            say(format!(
                "the #SBATCH lines of {} are not read here: submit it with `sbatch`, which \
                 `tender slurm link DIR` makes",
                script.path
            ))
            .await;
        }
        if leaves_gpus_idle(&spec) {
            say(format!(
                "torchrun starts one worker, and the task has {gpus} GPUs: for one worker each, add \
                 `--nproc-per-node gpu` after `torchrun`"
            ))
            .await;
        }
        Ok(AskedJob { spec, whole })
    }

    /// These options, and those of `base` that they leave open.
    fn over(self, base: Self) -> Self {
        fn either<T>(own: Vec<T>, base: Vec<T>) -> Vec<T> {
            if own.is_empty() { base } else { own }
        }
        let has_tasks = self.array.is_some() || self.gang.is_some();
        let (array, gang) =
            if has_tasks { (self.array, self.gang) } else { (base.array, base.gang) };
        let has_grouping = self.within.is_some() || self.near.is_some();
        let (within, near) =
            if has_grouping { (self.within, self.near) } else { (base.within, base.near) };
        Self {
            array,
            gang,
            within,
            near,
            gpu_mem: self.gpu_mem.or(base.gpu_mem),
            // A task has one or the other.
            gpus: self.gpus.or(base.gpus.filter(|_| self.mig.is_none())),
            mig: self.mig.or(base.mig.filter(|_| self.gpus.is_none())),
            name: self.name.or(base.name),
            cpus: self.cpus.or(base.cpus),
            mem: self.mem.or(base.mem),
            exclusive: self.exclusive.or(base.exclusive),
            gpu_model: self.gpu_model.or(base.gpu_model),
            ports: self.ports.or(base.ports),
            role: self.role.or(base.role),
            priority: self.priority.or(base.priority),
            time: self.time.or(base.time),
            signal: self.signal.or(base.signal),
            grace: self.grace.or(base.grace),
            retries: self.retries.or(base.retries),
            urgent: self.urgent.or(base.urgent),
            preemptible: self.preemptible.or(base.preemptible),
            requeue_lost: self.requeue_lost.or(base.requeue_lost),
            pty: self.pty.or(base.pty),
            output: self.output.or(base.output),
            workdir: self.workdir.or(base.workdir),
            image: self.image.or(base.image),
            entrypoint: self.entrypoint.or(base.entrypoint),
            volumes: either(self.volumes, base.volumes),
            file: self.file.or(base.file),
            stray: Vec::new(),
            constraints: either(self.constraints, base.constraints),
            after: either(self.after, base.after),
            after_any: either(self.after_any, base.after_any),
            after_failure: either(self.after_failure, base.after_failure),
            begin: self.begin.or(base.begin),
            on_end: self.on_end.or(base.on_end),
            resumes: self.resumes.or(base.resumes),
            stall_timeout: self.stall_timeout.or(base.stall_timeout),
            spread: self.spread.or(base.spread),
            once: self.once.or(base.once),
            no_requeue: self.no_requeue.or(base.no_requeue),
            hold: self.hold.or(base.hold),
            command: either(self.command, base.command),
            env: [base.env, self.env].concat(),
        }
    }
}

/// Gives an ended job's spec what was erased from it, as a submit from here would.
pub async fn renew(spec: &mut JobSpec, named: Vec<(String, String)>) -> Result<()> {
    spec.env = environment(&named, spec.image.is_some()).await;
    spec.env.extend(spec.workdir.clone().map(|folder| ("PWD".to_owned(), folder)));
    for (name, _) in named {
        if !spec.named_env.contains(&name) {
            spec.named_env.push(name);
        }
    }
    image::complete(spec, true).await?;
    spec.script = script::of(spec).await?;
    Ok(())
}

async fn environment(named: &[(String, String)], has_image: bool) -> BTreeMap<String, String> {
    let mut env = inherited::environment(named).await;
    env.retain(|name, _| !has_image || image::INHERITED.contains(&name.as_str()));
    env.extend(named.iter().cloned());
    env
}

fn default_mib(cpus: Milli) -> u64 {
    cpus.0.saturating_mul(DEFAULT_MIB_PER_CPU).div_ceil(Milli::ONE.0)
}

/// A line for the refusal of a job whose memory nobody may have asked for.
pub fn remark_on_memory(resources: &Resources) -> String {
    if resources.mem_mib != default_mib(resources.cpus) {
        return String::new();
    }
    let (all, each) = (format_mib(resources.mem_mib), format_mib(DEFAULT_MIB_PER_CPU));
    format!("\n  {all} is the default, of {each} for each CPU: --mem asks for another amount")
}

fn leaves_gpus_idle(spec: &JobSpec) -> bool {
    spec.resources.gpus > Milli::ONE
        && spec.command.first().is_some_and(|program| Path::new(program).ends_with("torchrun"))
        && !spec.command.iter().any(|word| word.starts_with("--nproc"))
        && !spec.env.contains_key("PET_NPROC_PER_NODE")
}
