//! Tells a new proxy of all its framework's launches, so that it can be sure that there are no others.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::FrameworkId;
use bus_schema::internal::timing::LAUNCH_WINDOW;
use bus_schema::internal::{CountPart, Holding, Time, ToProxy};

use super::{Agent, batches};

/// So many fit a heartbeat beside its launches.
const MAX_FRAMEWORKS_LISTED: usize = 1024;
const MAX_FENCES: usize = 100_000;

/// By framework: its latest proxy, and when the permits of the earlier ones will have ended.
#[derive(Debug, Default)]
pub(super) struct Fences(BTreeMap<FrameworkId, (u64, Time)>);

impl Fences {
    pub(super) fn forbid(&self, holding: &Holding) -> bool {
        let fence = self.0.get(&holding.framework);
        fence.is_some_and(|&(latest, _)| (1..latest).contains(&holding.origin.proxy))
    }

    pub(super) fn expire(&mut self, now: Time) {
        self.0.retain(|_, (_, until)| now <= *until);
    }
}

impl Agent {
    pub(super) fn on_count(&mut self, framework: &FrameworkId, proxy: u64, round: Time) {
        // Without an answer, the proxy asks again.
        if self.fences.0.len() >= MAX_FENCES {
            return;
        }
        let fence = self.fences.0.entry(framework.clone()).or_default();
        if proxy > fence.0 {
            *fence = (proxy, self.now + LAUNCH_WINDOW);
        }
        let theirs = self.all_holdings().filter(|holding| holding.framework == *framework);
        let Some(statuses) = theirs.map(|holding| self.status_of(holding.launch)).collect() else {
            return;
        };
        let mut batches = batches::of_statuses(statuses);
        if batches.is_empty() {
            batches.push(Vec::new());
        }
        let parts = batches.len() as u32;
        for (index, statuses) in (0..).zip(batches) {
            let (agent, part) =
                (self.settings.name.clone(), Some(CountPart { round, index, parts }));
            self.tell_proxy(framework, ToProxy::Statuses { agent, statuses, part });
        }
    }

    /// As [`bus_schema::internal::AgentReport::frameworks`].
    pub(super) fn frameworks(&self) -> Option<Vec<FrameworkId>> {
        let all: BTreeSet<_> = self.all_holdings().map(|holding| &holding.framework).collect();
        (all.len() <= MAX_FRAMEWORKS_LISTED).then(|| all.into_iter().cloned().collect())
    }
}
