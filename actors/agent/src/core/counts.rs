//! Tells a new proxy of all its framework's launches, so that it can be sure that there are no others.

use std::collections::BTreeSet;

use bus_schema::internal::timing::STATUSES_HELD_BACK_FOR;
use bus_schema::internal::{CountPart, Time, ToProxy};
use bus_schema::{FrameworkId, Seconds};

use super::{Agent, batches};

/// So many fit a heartbeat beside its launches.
const MAX_FRAMEWORKS_LISTED: usize = 1024;

/// The frameworks that hear of all their launches at that time, unless they ask first.
#[derive(Debug, Default)]
pub(super) struct OwedReports(BTreeSet<FrameworkId>, Time);

impl Agent {
    /// A large shard's agents would swamp the proxies if all reported at once, and new proxies ask anyway.
    pub(super) fn report_unless_counted(&mut self) {
        let frameworks =
            self.all_allocations().map(|allocation| allocation.framework.clone()).collect();
        // Proxies that have not restarted never ask, so each agent has its own moment.
        let spread =
            Seconds::from_millis(self.settings.identity % STATUSES_HELD_BACK_FOR.as_millis());
        self.owed_reports = OwedReports(frameworks, self.now + STATUSES_HELD_BACK_FOR + spread);
    }

    pub(super) fn send_owed_reports(&mut self) {
        if self.owed_reports.1 <= self.now {
            let frameworks = std::mem::take(&mut self.owed_reports.0);
            frameworks.iter().for_each(|framework| self.report_all(Some(framework)));
        }
    }

    pub(super) fn on_count(&mut self, framework: &FrameworkId, round: Time) {
        self.hand_back_all(|_, it| it.framework == *framework);
        let theirs = self.all_allocations().filter(|allocation| allocation.framework == *framework);
        let Some(statuses) = theirs.map(|allocation| self.status_of(allocation.launch)).collect()
        else {
            return;
        };
        self.owed_reports.0.remove(framework);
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
        let all: BTreeSet<_> =
            self.all_allocations().map(|allocation| &allocation.framework).collect();
        (all.len() <= MAX_FRAMEWORKS_LISTED).then(|| all.into_iter().cloned().collect())
    }
}
