//! The calm after the storm, in which everything that can run must finish and be cleaned up.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::internal::{Maintenance, ShardAnswer, ShardId, ShardQuery};
use bus_schema::v1::{AgentState, JobRow, JobState, Verb};
use bus_schema::{AgentName, FrameworkId, Seconds};
use tender_framework_proxy::{Answer, Call};

use super::cluster::Cluster;
use super::jobs::Job;
use super::liveness::{can_run, is_within_limits};
use super::servers::{Actor, Duty};

/// For the work that is left, one task after another.
const QUIET: Seconds = Seconds::new(900);
/// Longer than every pause, permit and penalty that the storm can leave behind.
const LONGEST_IDLE: Seconds = Seconds::new(120);

impl Cluster {
    pub fn converge(&mut self) -> Result<()> {
        let healed = self.network.blocks.iter().map(|block| block.until).fold(self.now, Ord::max);
        let mut idle_since = healed;
        loop {
            self.strike_late();
            self.drain();
            self.release_jobs()?;
            self.pester_batch()?;
            self.run_for(Seconds::new(2))?;
            idle_since = idle_since.max(self.referee.last_end);
            let unfinished = self.unfinished_jobs();
            if self.now >= idle_since + LONGEST_IDLE && unfinished.is_err() {
                self.trace_waits();
                return unfinished.context(format!("no task has ended for {LONGEST_IDLE}"));
            }
            match unfinished.and_then(|()| self.unsettled()) {
                Ok(()) => break,
                Err(error) if self.now >= healed + QUIET => {
                    return Err(error.context("it does not converge"));
                }
                Err(_) => {}
            }
        }
        *self.tally.entry("agents given up").or_default() += self.referee.losses;
        *self.tally.entry("tasks preempted").or_default() += self.referee.preempted.len() as u64;
        for at in 0..self.submitter.jobs.len() {
            let end = self.judge_end(&self.submitter.jobs[at])?;
            self.count(end);
        }
        Ok(())
    }

    /// It is repeated, since an allocator may fail before it has stored the drain.
    fn drain(&mut self) {
        if let Some(name) = self.drained.map(|at| self.machines[at].name.clone()) {
            let shard = ShardId::of(&name, self.shards);
            self.ask(shard, ShardQuery::Maintain(name, Maintenance::Drain("for good".into())));
        }
    }

    /// Puts in the trace what `tender why` would say of the jobs that wait.
    fn trace_waits(&mut self) {
        let at = self.holder(Duty::Proxies);
        let (clock, shards) = (self.clock_of(at), self.shards);
        let Actor::Proxies(server) = &mut self.servers[at].actor else { return };
        let Some(proxy) = server.proxies.get_mut(&FrameworkId::batch()) else { return };
        let call = Call { verb: Verb::Explain, body: b"{}", session: None, traceparent: None };
        let Ok(Answer::Explain(query)) = proxy.call(clock, call).0.map(|it| it.body) else {
            return;
        };
        let ask = |shard| self.ask(shard, query.query()).map(Ok);
        let answers = ShardId::all(shards).filter_map(ask).collect();
        for standing in query.conclude(answers).wants {
            self.trace(|| format!("WHY {standing:?}"));
        }
    }

    fn row_of(&self, job: &Job) -> Result<&JobRow> {
        let row = job.id.and_then(|id| self.submitter.rows.get(&id));
        row.with_context(|| format!("guarantee 7 is broken: job {:?} is not listed", job.id))
    }

    /// Fails with the jobs that could run on the idle cluster and have not ended.
    fn unfinished_jobs(&self) -> Result<()> {
        let staying = self.machines.iter().enumerate().filter(|&(at, _)| Some(at) != self.drained);
        let machines: Vec<_> = staying.map(|(_, host)| &host.node.machine).collect();
        let mut waiting = Vec::new();
        for job in self.submitter.jobs.iter().filter(|job| job.id.is_some() || !job.is_refused) {
            let row = self.row_of(job)?;
            if !row.state.is_final() && can_run(&job.submit.job, &machines, &self.store.roles) {
                let kind = if row.gang { "gang" } else { "job" };
                waiting.push(format!("{kind} {} in {}", row.id, row.role));
            }
        }
        ensure!(waiting.is_empty(), "guarantee 11 is broken: {} could run", waiting.join(", "));
        Ok(())
    }

    /// Tells how the job ended, for the tally.
    fn judge_end(&self, job: &Job) -> Result<&'static str> {
        if job.id.is_none() && job.is_refused {
            return Ok("jobs refused");
        }
        let (row, spec) = (self.row_of(job)?, &job.submit.job);
        let tasks = || (0..row.tasks.total).map(|index| format!("{}.{index}", row.id));
        let have_run = tasks().filter(|task| self.referee.has_run(task)).count() as u64;
        ensure!(
            have_run == 0 || is_within_limits(spec, &self.store.roles),
            "job {} ran, and is too big for a limit of its role",
            row.id
        );
        if !row.state.is_final() {
            return Ok("jobs that can never run");
        }
        if row.state != JobState::Finished {
            let runs_for = Seconds::from_millis(spec.command[1].parse()?);
            let is_excused = spec.time_limit_secs.is_some_and(|limit| runs_for >= limit)
                || tasks().any(|task| self.referee.was_cut_short(&task));
            ensure!(is_excused, "guarantee 11 is broken: a job failed for no cause: {row:?}");
        }
        // A gang can fail before all its members have started.
        ensure!(
            have_run == row.tasks.total || (row.gang && row.state == JobState::Failed),
            "guarantee 7 is broken: job {} ended, and only {have_run} of its tasks ran",
            row.id
        );
        Ok(match (&row.state, row.gang) {
            (JobState::Finished, true) => "gangs finished",
            (JobState::Finished, false) => "other jobs finished",
            _ => "jobs ended by a time limit or a reboot",
        })
    }

    /// Fails with the first thing that has yet to come to rest.
    fn unsettled(&mut self) -> Result<()> {
        if let Some(waiting) = self.frameworks.iter().find_map(|it| it.unfinished()) {
            bail!("guarantee 4, 5, 8 or 9 is broken: {waiting}");
        }
        let is_gone = |id| self.frameworks.iter().any(|it| it.is_leaving && it.id == id);
        for host in &self.machines {
            if let Some(task) = host.node.running.values().next() {
                bail!("guarantee 8 is broken: {} still runs {:?}", host.name, task.allocation);
            }
            // Nobody is left to acknowledge what an agent brings back for a framework that is gone.
            let mut kept = host.node.core.final_allocations();
            if let Some(allocation) = kept.find(|it| {
                let is_brought_back = self.referee.may_be_given_up.contains_key(&host.name)
                    || self.referee.acked_before_a_crash.contains(&it.launch);
                !(is_brought_back && is_gone(it.framework.clone()))
            }) {
                bail!("guarantee 5 is broken: {} still keeps the end of {allocation:?}", host.name);
            }
        }
        if let Some(id) = self.store.frameworks.keys().find(|&id| is_gone(id.clone())) {
            bail!("guarantee 8 is broken: {id} was torn down and is still stored");
        }
        let drained = self.drained.map(|at| self.machines[at].name.clone());
        let state_of = |name: &AgentName| {
            if drained.as_ref() == Some(name) { AgentState::Draining } else { AgentState::Active }
        };
        let mut active = 0;
        for shard in ShardId::all(self.shards) {
            let query = ShardQuery::Agents { after: None, limit: u32::MAX };
            if let Some(ShardAnswer::Agents(rows)) = self.ask(shard, query) {
                active += rows
                    .iter()
                    .filter(|it| it.state == state_of(&it.name) && it.used.is_empty())
                    .count();
            }
        }
        if active != self.machines.len() {
            bail!(
                "guarantee 9 is broken: {active} agents are listed as unused, in their true state"
            );
        }
        Ok(())
    }
}
