//! Takes a step's share of its nodes, and starts its tasks there.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use bus_schema::Milli;
use bus_schema::v1::{CloseExec, Code, NumberStep, StartStep, StepTask, TerminalSize, WriteInput};
use futures_util::future::{join_all, try_join_all};
use tender_cli::terminal::say;
use tender_cli::{inherited, keyboard};
use tender_client::Client;
use tokio::time::{Instant, sleep};

use super::input::Source;
use super::output::Outputs;
use super::plan::{Part, Plan};
use super::{MPI_GUARD, image, patiently};
use crate::allocation::{Allocation, KEEP_ALIVE, Node};
use crate::getopt::Given;
use crate::hostlist::{pack, pack_counts};
use crate::pattern::Names;
use crate::request::absolute;
use crate::request::export::Variables;
use crate::{units, variable};

const WAIT_MS: u64 = 2000;
/// Between two tries for a share. A request that waited at the agent would hold one of its user's few
/// turns there, and a script may leave a thousand steps waiting.
const PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_secs(2)];

/// A step that has started.
pub struct Step {
    /// Its number, by which agents know it.
    pub name: String,
    /// Each with the ranks of its tasks.
    pub nodes: Vec<(Node, Vec<u32>)>,
    pub has_pmi: bool,
    pub input: Source,
    pub outputs: Outputs,
}

/// Ends a step, or gives its share back. One that is not reached ends by itself.
pub async fn close(client: &Client, nodes: impl Iterator<Item = &Node>, name: &str) {
    let close = async |node: &Node| match client
        .close_exec(&node.name, &CloseExec::new(node.launch.clone(), name.into()))
        .await
    {
        Err(error) if error.code() != Some(Code::NotFound) => {
            say(format!("the step on {} ends within 10 minutes, since {error}", node.name)).await;
        }
        _ => {}
    };
    join_all(nodes.map(close)).await;
}

/// Tells the agents that the step's caller is there, by a request that can start nothing.
pub async fn keep_alive<'a>(
    client: &Client,
    nodes: impl Iterator<Item = &'a Node> + Clone,
    name: &str,
) -> Infallible {
    let greet = async |node: &Node| {
        let mut write = WriteInput::new(node.launch.clone());
        (write.exec, write.task) = (Some(name.into()), u32::MAX);
        // There is no such task, and whatever else is wrong shows in the step's other requests.
        drop(client.write_input(&node.name, &write).await);
    };
    loop {
        sleep(KEEP_ALIVE).await;
        join_all(nodes.clone().map(greet)).await;
    }
}

struct Launcher<'a> {
    client: &'a Client,
    given: &'a Given,
    allocation: &'a Allocation,
    plan: &'a Plan,
    number: u32,
    /// The nodes on which it has a share so far.
    taken: Vec<Node>,
}

pub async fn start(
    client: &Client,
    given: &Given,
    allocation: &Allocation,
    plan: &Plan,
    env: Variables,
) -> Result<Step> {
    let first = &allocation.nodes[0];
    let ask = NumberStep::new(first.launch.clone());
    let number = patiently(|| client.number_step(&first.name, &ask)).await?;
    let mut launcher = Launcher { client, given, allocation, plan, number, taken: Vec::new() };
    let mut interrupts = tender_cli::interrupts::Interrupts::catch()?;
    let (name, tried) =
        (number.to_string(), plan.candidates.iter().map(|&it| &allocation.nodes[it]));
    let started = tokio::select! {
        never = keep_alive(client, tried.clone(), &name) => match never {},
        started = async { launcher.take_shares().await?; launcher.start_tasks(env).await } => started,
        () = interrupts.next() => Err(anyhow::anyhow!("it was interrupted")),
    };
    if started.is_err() {
        close(client, tried, &name).await;
    }
    started
}

impl Launcher<'_> {
    fn request(&self, node: &Node, part: &Part) -> StartStep {
        let mut step = StartStep::new(node.launch.clone(), self.number.to_string());
        step.cpus = part.cpus.map(|cpus| Milli::whole(cpus.into()));
        (step.gpus, step.overlap) = (part.gpus, self.plan.overlaps);
        step
    }

    async fn take_shares(&mut self) -> Result<()> {
        let Plan { candidates, parts, .. } = self.plan;
        let (began, has_choice) = (Instant::now(), candidates.len() > parts.len());
        let patience = self
            .given
            .parsed("immediate", |it| if it.is_empty() { Ok(1) } else { units::number(it) })?;
        let (mut has_said, mut place) = (self.given.has("quiet"), 0);
        while self.taken.len() < parts.len() {
            let node = &self.allocation.nodes[candidates[place]];
            let step = self.request(node, &parts[self.taken.len()]);
            let Some(why) =
                patiently(|| self.client.start_step(&node.name, &step)).await?.waits_for
            else {
                self.taken.push(node.clone());
                place += 1;
                continue;
            };
            if candidates.len() - place > parts.len() - self.taken.len() {
                place += 1;
                continue;
            }
            let waited = began.elapsed();
            ensure!(
                patience.is_none_or(|most| waited.as_secs() < most.into()),
                "Requested nodes are busy: {why}"
            );
            if waited.as_millis() >= WAIT_MS.into() && !std::mem::replace(&mut has_said, true) {
                let advice = "--exact lets steps share the job's CPUs, and --overlap use the same";
                say(format!("the step waits for {}, where {why}; {advice}", node.name)).await;
            }
            if has_choice {
                close(self.client, std::mem::take(&mut self.taken).iter(), &step.exec).await;
                place = 0;
            }
            sleep((waited / 4).clamp(PAUSES[0], PAUSES[1])).await;
        }
        Ok(())
    }

    async fn start_tasks(&self, mut env: Variables) -> Result<Step> {
        let (given, plan) = (self.given, self.plan);
        env.extend(self.variables());
        let mut common = StartStep::new(String::new(), String::new());
        common.command.clone_from(&given.words);
        common.workdir = Some(absolute(given.get("chdir").unwrap_or("."))?);
        env.extend(common.workdir.clone().map(|folder| ("PWD".into(), folder)));
        if !env.contains_key("PATH") {
            common.command[0] = on_our_path(&given.words[0]);
        }
        image::apply(given, &mut common).await?;
        let kept: Variables = given
            .list("container-env")
            .filter_map(|name| Some((name.into(), env.get(name)?.clone())))
            .collect();
        let (name, user) =
            (self.allocation.job.name.as_str(), variable("USER").unwrap_or_default());
        let (input, mut outputs) = (Source::open(given)?, Outputs::new(given, plan)?);
        let mut requests = Vec::new();
        for (node_number, (node, part)) in self.taken.iter().zip(&plan.parts).enumerate() {
            let StartStep { launch, exec, cpus, gpus, overlap, .. } = self.request(node, part);
            let mut step = common.clone();
            (step.launch, step.exec, step.cpus, step.gpus, step.overlap) =
                (launch, exec, cpus, gpus, overlap);
            (step.umask, step.soft_limits) =
                (Some(inherited::umask()), Some(inherited::soft_limits()?));
            (step.channel, step.wait_ms) = (plan.has_pmi.then(|| "PMI_FD".into()), WAIT_MS);
            step.env = Some(
                env.clone().into_iter().chain(self.node_variables(node_number, part)).collect(),
            );
            for (local, &rank) in (0..).zip(&part.ranks) {
                let mut task = StepTask::new();
                let numbers =
                    [("SLURM_PROCID", rank), ("SLURM_LOCALID", local), ("PMI_RANK", rank)];
                let numbers = numbers.into_iter().take(if plan.has_pmi { 3 } else { 2 });
                task.env = numbers
                    .map(|(name, value)| (name.into(), value.to_string()))
                    .chain(kept.clone())
                    .collect();
                task.gpus =
                    plan.gpus_per_task.map(|each| (local * each..(local + 1) * each).collect());
                task.stdin = input.is_for(rank);
                task.pty = (rank == 0 && given.has("pty"))
                    .then(|| keyboard::size().unwrap_or(TerminalSize::new(24, 80)));
                let names = Names {
                    job: self.allocation.id(),
                    array: self.allocation.job.id.0,
                    index: self.allocation.index,
                    name: given.get("job-name").unwrap_or(name),
                    user: &user,
                    node: node.name.as_str(),
                    node_number,
                    step: Some(self.number),
                    task: rank,
                };
                outputs.direct(&names, &mut task)?;
                step.tasks.push(task);
            }
            requests.push((node, step));
        }
        try_join_all(requests.iter().map(|(node, step)| self.start_on(node, step))).await?;
        let nodes = self
            .taken
            .iter()
            .cloned()
            .zip(plan.parts.iter().map(|part| part.ranks.clone()))
            .collect();
        Ok(Step { name: self.number.to_string(), nodes, has_pmi: plan.has_pmi, input, outputs })
    }

    async fn start_on(&self, node: &Node, step: &StartStep) -> Result<()> {
        let mut has_said = self.given.has("quiet");
        while let Some(why) =
            patiently(|| self.client.start_step(&node.name, step)).await?.waits_for
        {
            if !std::mem::replace(&mut has_said, true) {
                say(format!("the step waits for {}, where {why}", node.name)).await;
            }
        }
        Ok(())
    }

    fn variables(&self) -> Variables {
        let (layout, given) = (self.plan.layout(), self.given);
        let (tasks, nodes) = (layout.iter().sum::<u32>().to_string(), layout.len().to_string());
        let names: Vec<_> = self.taken.iter().map(|node| node.name.as_str()).collect();
        let mut env = Vec::from([
            ("SLURM_STEP_ID", self.number.to_string()),
            ("SLURM_STEPID", self.number.to_string()),
            ("SLURM_STEP_NODELIST", pack(&names)),
            ("SLURM_STEP_NUM_NODES", nodes.clone()),
            ("SLURM_STEP_NUM_TASKS", tasks.clone()),
            ("SLURM_STEP_TASKS_PER_NODE", pack_counts(&layout)),
            ("SLURM_JOB_NUM_NODES", self.allocation.nodes.len().to_string()),
        ]);
        if !given.has("preserve-env") {
            env.extend([
                ("SLURM_NTASKS", tasks.clone()),
                ("SLURM_NPROCS", tasks.clone()),
                ("SLURM_NNODES", nodes),
            ]);
            env.push(("SLURM_TASKS_PER_NODE", pack_counts(&layout)));
        }
        for (name, option) in [
            ("SLURM_CPUS_PER_TASK", "cpus-per-task"),
            ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
            ("SLURM_GPUS_PER_TASK", "gpus-per-task"),
        ] {
            env.extend(given.get(option).map(|value| (name, value.into())));
        }
        if self.plan.has_pmi {
            env.extend([
                ("PMI_SIZE", tasks),
                ("PMI_JOBID", format!("{}.{}", self.allocation.id(), self.number)),
            ]);
            env.push((MPI_GUARD.0, MPI_GUARD.1.into()));
        }
        env.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    fn node_variables(&self, number: usize, part: &Part) -> Variables {
        let (cpus, gpus) = self.allocation.cpus_and_gpus();
        let ranks: Vec<_> = part.ranks.iter().map(u32::to_string).collect();
        let env = [
            ("SLURMD_NODENAME", self.taken[number].name.to_string()),
            ("SLURM_NODEID", number.to_string()),
            ("SLURM_GTIDS", ranks.join(",")),
            ("SLURM_CPUS_ON_NODE", part.cpus.unwrap_or(cpus).to_string()),
        ];
        let gpus =
            (gpus > 0).then(|| ("SLURM_GPUS_ON_NODE", part.gpus.unwrap_or(gpus).to_string()));
        env.into_iter().chain(gpus).map(|(name, value)| (name.into(), value)).collect()
    }
}

/// For a step that is not given our `PATH`.
fn on_our_path(program: &str) -> String {
    let search = variable("PATH").filter(|_| !program.contains('/')).unwrap_or_default();
    let mut places =
        search.split(':').filter(|it| it.starts_with('/')).map(|it| format!("{it}/{program}"));
    places.find(|path| std::path::Path::new(path).is_file()).unwrap_or(program.into())
}
