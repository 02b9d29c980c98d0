//! A running job that steps can start in, and `salloc`.
//!
//! The job of an `salloc` or a lone `srun` runs a shell that waits on its stdin for the code to exit with. So
//! it ends as its caller did, and by itself if that has gone.

use std::convert::Infallible;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bus_schema::v1::{Follow, JobId, JobRow, JobSpec, WriteInput};
use bus_schema::{AgentName, Milli};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tender_cli::interrupts::Interrupts;
use tender_cli::terminal::say;
use tender_client::Client;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use crate::getopt::{FirstWord, Given};
use crate::ids::{self, Target};
use crate::request::export::Variables;
use crate::request::header::HETEROGENEOUS;
use crate::request::{self, options};
use crate::srun::patiently;
use crate::{batch, units, variable};

const POLL_MS: u64 = 2000;
/// Well within the 10 minutes for which an agent waits for a word from us.
pub const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// A shorter wait needs no explaining.
const NOTICEABLE_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug, Clone)]
pub struct Node {
    pub name: AgentName,
    pub launch: String,
}

pub struct Allocation {
    pub job: JobRow,
    /// If it is an element of an array.
    pub index: Option<u32>,
    pub nodes: Vec<Node>,
}

/// Of each task. Slurm counts a MIG slice as one GPU, and has nothing closer for some of one's memory.
pub fn gpus_of(job: &JobRow) -> Milli {
    let is_sized =
        job.resources.gpus == Milli::ZERO && (job.mig.is_some() || job.gpu_mem_mib.is_some());
    if is_sized { Milli::ONE } else { job.resources.gpus }
}

impl Allocation {
    /// Waits for nodes that are still starting, and with `may_be_queued` for the job's turn.
    pub async fn find(client: &Client, target: &Target, may_be_queued: bool) -> Result<Self> {
        let (id, mut follow) = (target.job, Follow::new(target.job));
        follow.wait_ms = POLL_MS;
        loop {
            let tasks = client.job_tasks(id).await?;
            let job = tasks.job;
            ensure!(
                job.user == *client.user(),
                "Access/permission denied: job {id} belongs to {}",
                job.user
            );
            ensure!(
                !job.state.is_final(),
                "job {id} has ended as {}; `tender why {id}` says more",
                job.state
            );
            ensure!(
                !job.array || target.indexes.is_some(),
                "job {id} is an array: name one element, as in {id}_1"
            );
            let placed: Vec<_> =
                tasks.placed.into_iter().filter(|task| target.has(task.index)).collect();
            ensure!(may_be_queued || !placed.is_empty(), "job {id} is not running");
            let count = if job.gang { job.tasks.total as usize } else { 1 };
            let index = placed.first().map(|task| task.index).filter(|_| job.array);
            let started =
                placed.into_iter().map(|it| Some(Node { name: it.agent?, launch: it.launch? }));
            if let Some(nodes) = started.collect::<Option<Vec<_>>>().filter(|it| it.len() >= count)
            {
                return Ok(Self { job, index, nodes: nodes.into_iter().take(count).collect() });
            }
            follow.cursor = Some(client.follow(&follow).await?.cursor);
        }
    }

    /// Submits a job that waits for [`Self::release`], and waits for it to start. Also returns its variables.
    pub async fn make(client: &Client, given: &Given, name: &str) -> Result<(Self, Variables)> {
        let mut spec = request::job(client, given, name).await?;
        let mut env = std::mem::take(&mut spec.env);
        hold_open(&mut spec, given.has("no-shell"));
        let patience = given
            .parsed("immediate", |it| if it.is_empty() { Ok(1) } else { units::number(it) })?;
        let mut interrupts = Interrupts::catch()?;
        let job = request::submit(client, spec).await?;
        let (target, patient) = (
            Target { job, indexes: None, step: None },
            client.clone().with_patience(KEEP_ALIVE * 20),
        );
        let mut has_waited = false;
        let explain = async {
            sleep(NOTICEABLE_WAIT).await;
            if !given.has("quiet") {
                has_waited = true;
                say(waiting(client, job).await).await;
            }
            std::future::pending::<Infallible>().await
        };
        let found = tokio::select! {
            found = Self::find(&patient, &target, true) => found,
            () = interrupts.next() => Err(anyhow::anyhow!("Job allocation {job} has been revoked")),
            () = sleep(Duration::from_secs(patience.unwrap_or(0).into())), if patience.is_some() => {
                Err(anyhow::anyhow!("Unable to allocate resources: Requested nodes are busy"))
            }
            never = explain => match never {},
        };
        if found.is_err() {
            client
                .cancel(job)
                .await
                .with_context(|| format!("end job {job} with `scancel {job}`"))?;
        }
        let allocation = found?;
        if has_waited {
            say(format!("job {job} has been allocated resources")).await;
        }
        env.extend(batch::job_variables(allocation.id(), &allocation.names()));
        Ok((allocation, env))
    }

    /// As in `SLURM_JOB_ID`.
    pub fn id(&self) -> u128 {
        self.index.map_or(self.job.id.0.into(), |index| ids::element_id(self.job.id, index))
    }

    pub fn names(&self) -> Vec<&str> {
        self.nodes.iter().map(|node| node.name.as_str()).collect()
    }

    /// On each node. A share counts as one.
    pub fn cpus_and_gpus(&self) -> (u32, u32) {
        let whole = |amount: Milli| amount.0.div_ceil(Milli::ONE.0) as u32;
        (whole(self.job.resources.cpus), whole(gpus_of(&self.job)))
    }

    async fn tell(
        &self,
        client: &Client,
        exit_code: Option<u8>,
    ) -> Result<(), tender_client::Error> {
        let Node { name, launch } = &self.nodes[0];
        let mut write = WriteInput::new(launch.clone());
        write.data = exit_code.map(|code| format!("{code}\n").into()).unwrap_or_default();
        patiently(|| client.write_input(name, &write)).await.map(drop)
    }

    /// Keeps a job that we made. It returns if that has ended.
    pub async fn keep(&self, client: &Client) {
        loop {
            sleep(KEEP_ALIVE).await;
            if self.tell(client, None).await.is_err() {
                return;
            }
        }
    }

    pub async fn release(&self, client: &Client, exit_code: u8) -> Result<()> {
        if self.tell(client, Some(exit_code)).await.is_err() {
            // It has most likely ended already, and then this does nothing.
            client.cancel(self.job.id).await?;
        }
        Ok(())
    }
}

fn hold_open(spec: &mut JobSpec, is_left_alone: bool) {
    let mut process = spec.process();
    process.make_idle();
    if !is_left_alone {
        process.command = ["/bin/sh", "-c", "read code; exit ${code:-1}"].map(String::from).into();
        process.stdin = true;
    }
    // Each step names its own, which need not be where it was asked for.
    process.workdir = None;
    spec.set_process(process);
    spec.no_requeue = true;
}

async fn waiting(client: &Client, job: JobId) -> String {
    let cause = match client.why(job).await {
        Ok(why) => why.chief.map(|chief| format!(": {}", chief.message)).unwrap_or_default(),
        Err(error) => format!(", and cannot ask why: {error}"),
    };
    format!("job {job} queued and waiting for resources{cause}")
}

pub async fn salloc(words: &[String]) -> Result<u8> {
    let mut given = Given::read(&options::of("salloc"), words, FirstWord::BeginsCommand)?;
    given.fall_back_on(
        "SALLOC_",
        &[
            ("account", "ACCOUNT"),
            ("partition", "PARTITION"),
            ("qos", "QOS"),
            ("time", "TIMELIMIT"),
        ],
    );
    options::screen(&given).await?;
    let shell = [variable("SHELL").unwrap_or("/bin/sh".into())];
    let (command, name) = match given.words.first() {
        Some(word) if word == ":" => bail!(HETEROGENEOUS),
        Some(program) => (&given.words[..], program.rsplit('/').next().unwrap_or(program)),
        None => (&shell[..], "interactive"),
    };
    let client = &Client::from_env().await?;
    let (allocation, env) = Allocation::make(client, &given, name).await?;
    let tell = async |news: &str| {
        if !given.has("quiet") {
            say(format!("{news} job allocation {}", allocation.job.id)).await;
        }
    };
    tell("Granted").await;
    if given.has("no-shell") {
        return Ok(0);
    }
    let mut child = tokio::process::Command::new(&command[0]);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SLURM_"))
    {
        child.env_remove(name);
    }
    child.args(&command[1..]).envs(env).current_dir(given.get("chdir").unwrap_or("."));
    let code = supervise(client, &allocation, &mut child).await;
    tell("Relinquishing").await;
    allocation.release(client, *code.as_ref().unwrap_or(&1)).await?;
    code
}

/// Ctrl-C reaches the command by itself, and must not end us.
async fn supervise(
    client: &Client,
    allocation: &Allocation,
    command: &mut tokio::process::Command,
) -> Result<u8> {
    let (mut terminated, mut hung_up) =
        (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    let mut child = command.spawn().context("cannot run the command")?;
    let pid = child.id().map(|pid| Pid::from_raw(pid as i32)).context("the command has gone")?;
    let revoked = async {
        let id = allocation.job.id;
        match client.wait(id).await {
            Ok(_) => {
                say(format!("Job allocation {id} has been revoked; `tender why {id}` says why"))
                    .await
            }
            Err(error) => say(format!("lost sight of job {id}: {error}")).await,
        }
    };
    let mut watch = std::pin::pin!(async {
        tokio::join!(revoked, allocation.keep(client));
        std::future::pending::<Infallible>().await
    });
    loop {
        tokio::select! {
            status = child.wait() => {
                let status = status.context("cannot wait for the command")?;
                return Ok(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8);
            }
            _ = terminated.recv() => kill(pid, Signal::SIGTERM)?,
            _ = hung_up.recv() => kill(pid, Signal::SIGHUP)?,
            never = &mut watch => match never {},
        }
    }
}
