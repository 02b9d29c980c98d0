//! Raising the time limits of live tasks. The framework repeats that, so nothing is kept here.

use std::collections::BTreeMap;

use bus_schema::internal::{Post, ToAgent};
use bus_schema::quote;
use bus_schema::v1::{Code, Extend, Problem};

use super::TaskFollower;
use super::sending::COMMANDS_AT_ONCE;
use crate::core::demand::over_max_time;

impl TaskFollower<'_> {
    pub fn extend(&mut self, request: Extend) -> Result<(), Problem> {
        let limit = request.time_limit_secs;
        let mut by_agent = BTreeMap::<_, Vec<_>>::new();
        for task in &request.tasks {
            let Some(entry) = self.tasks.get(task).filter(|entry| !entry.is_final()) else {
                self.out.warn(Code::NotFound, format!("task {} is not live", quote(task.as_str())));
                continue;
            };
            let allocation = &entry.status.allocation;
            // Batch has asked whether its user may.
            if let Some(excess) = over_max_time(&self.ctx.roles, &allocation.role, Some(limit))
                && !self.ctx.id.is_batch()
            {
                return Err(Problem::new(
                    Code::NotPermitted,
                    format!("{excess}: nothing was extended"),
                ));
            }
            by_agent.entry(entry.agent.clone()).or_default().push(allocation.launch);
        }
        for (agent, launches) in by_agent {
            for launches in launches.chunks(COMMANDS_AT_ONCE).map(Vec::from) {
                let (framework, proxies) = (self.ctx.id.clone(), self.ctx.epoch);
                let extend = ToAgent::Extend { framework, launches, limit, proxies };
                self.out.post(Post::Agent(agent.clone(), extend));
            }
        }
        Ok(())
    }
}
