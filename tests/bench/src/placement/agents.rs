//! Stands in for the agents: they report what they run, and refuse what does not fit.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use bus_schema::internal::{
    AgentNews, AgentReport, Allocation, GpuUse, LaunchId, Machine, Post, ShardId, Time, ToShard,
};
use bus_schema::{AgentName, FrameworkId, Resources, Seconds, WantId};

use super::shards::EPOCH;

pub struct Task {
    launch: LaunchId,
    pub framework: FrameworkId,
    pub want: Option<WantId>,
    resources: Resources,
}

struct Agent {
    name: AgentName,
    shard: ShardId,
    seq: u64,
    gpus: usize,
    free: Resources,
    tasks: Vec<Task>,
}

#[derive(Default)]
pub struct Agents {
    agents: Vec<Agent>,
    numbers: HashMap<AgentName, usize>,
    /// The agent of each running task.
    running: Vec<usize>,
    pub total: Resources,
    pub used: Resources,
}

impl Agents {
    pub fn tasks(&self) -> usize {
        self.running.len()
    }

    /// Adds an agent that already runs these.
    pub fn register(
        &mut self,
        now: Time,
        (name, shard): (AgentName, ShardId),
        machine: Machine,
        allocations: Vec<Allocation>,
    ) -> Result<Post> {
        let (number, gpus, free) = (self.agents.len(), machine.gpus.len(), machine.total.clone());
        self.total += &free;
        self.numbers.insert(name.clone(), number);
        self.agents.push(Agent {
            name: name.clone(),
            shard,
            seq: 0,
            gpus,
            free,
            tasks: Vec::new(),
        });
        allocations.iter().try_for_each(|allocation| self.start(&name, allocation))?;
        let news = AgentNews::Register {
            machine: Box::new(machine),
            count: allocations.len() as u32,
            launches: allocations
                .into_iter()
                .map(|allocation| (allocation, Seconds::new(0)))
                .collect(),
            highest_epoch: EPOCH,
        };
        Ok(self.agents[number].report(now, news))
    }

    pub fn start(&mut self, name: &AgentName, allocation: &Allocation) -> Result<()> {
        let number = *self.numbers.get(name).context("a launch is for no known agent")?;
        let (agent, resources) = (&mut self.agents[number], allocation.resources.clone());
        ensure!(resources.fits_in(&agent.free), "{name} has no room for {resources}");
        let gpus = resources.gpus.0.div_ceil(1000) as usize;
        ensure!(allocation.gpus.len() == gpus, "a launch of {resources} names the wrong GPUs");
        agent.free -= &resources;
        self.used += &resources;
        let (launch, framework) = (allocation.launch, allocation.framework.clone());
        agent.tasks.push(Task { launch, framework, want: allocation.want.clone(), resources });
        self.running.push(number);
        Ok(())
    }

    pub fn end_any_task(&mut self, now: Time, rng: &mut fastrand::Rng) -> Result<(Post, Task)> {
        ensure!(!self.running.is_empty(), "no task is running");
        let agent = &mut self.agents[self.running.swap_remove(rng.usize(..self.running.len()))];
        let task = agent.tasks.swap_remove(rng.usize(..agent.tasks.len()));
        agent.free += &task.resources;
        self.used -= &task.resources;
        Ok((agent.report(now, AgentNews::Released(vec![task.launch])), task))
    }

    pub fn heartbeat(&mut self, now: Time, number: usize) -> Post {
        let agent = &mut self.agents[number];
        let mut launches: Vec<_> = agent.tasks.iter().map(|task| task.launch).collect();
        launches.sort_unstable();
        agent.report(now, AgentNews::Heartbeat(launches))
    }
}

impl Agent {
    fn report(&mut self, now: Time, news: AgentNews) -> Post {
        self.seq += 1;
        let frameworks = || {
            let mut ids: Vec<_> = self.tasks.iter().map(|task| task.framework.clone()).collect();
            ids.sort_unstable();
            ids.dedup();
            ids
        };
        let readings = if matches!(news, AgentNews::Heartbeat(_)) { self.gpus } else { 0 };
        let report = AgentReport {
            agent: self.name.clone(),
            identity: 1,
            incarnation: Time(1),
            seq: self.seq,
            clock: now,
            gpu_use: vec![GpuUse::default(); readings],
            frameworks: (!matches!(news, AgentNews::Released(_))).then(frameworks),
            news,
            proxies: Default::default(),
        };
        Post::Shard(self.shard, ToShard::Agent(report))
    }
}
