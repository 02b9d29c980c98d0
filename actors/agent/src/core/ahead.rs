//! Launches that were given ahead. Each waits to take over the slot of one of its offer's that has ended.
//!
//! They are not journalled until they start, and a later life answers that they never did.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bus_schema::FrameworkId;
use bus_schema::internal::timing::AHEAD_WAIT;
use bus_schema::internal::{Allocation, Launch, LaunchId, LaunchRef, OfferId, Time};
use bus_schema::v1::TaskState;

use super::{Agent, ending};

const MAX_WAITING: usize = 8192;

#[derive(Debug, Default)]
pub(super) struct Ahead {
    /// Each with the last moment at which it may start. No line is empty.
    lines: BTreeMap<OfferId, VecDeque<(Time, Launch)>>,
    count: usize,
    /// The live launches that have taken over slots, by those.
    pub(super) heirs: BTreeMap<LaunchId, LaunchId>,
    /// Nobody waits for news of these while their slots are kept, so it is gathered.
    pub(super) unreported: BTreeSet<LaunchId>,
}

impl Ahead {
    pub(super) fn waits_behind(&self, launch: LaunchId) -> bool {
        self.lines.contains_key(&launch.offer)
    }

    fn take(
        &mut self,
        offer: OfferId,
        is_meant: impl Fn(Time, &Allocation) -> bool,
    ) -> Option<Launch> {
        let line = self.lines.get_mut(&offer)?;
        let at = line.iter().position(|(until, it)| is_meant(*until, &it.allocation))?;
        let (_, launch) = line.remove(at)?;
        if line.is_empty() {
            self.lines.remove(&offer);
        }
        self.count -= 1;
        Some(launch)
    }
}

impl Agent {
    pub(super) fn line_up(&mut self, launch: Launch) {
        if self.ahead.count >= MAX_WAITING {
            return self.hand_back(launch);
        }
        self.ahead.count += 1;
        let until = launch.permit.until.min(self.now + AHEAD_WAIT);
        let line = self.ahead.lines.entry(launch.allocation.launch.offer).or_default();
        line.push_back((until, launch));
    }

    /// Starts the next that may follow this launch, whose end is in the journal.
    pub(super) fn pass_on_slot(&mut self, ended: &Allocation) {
        if self.closing || self.settings.machine.draining.is_some() {
            return;
        }
        // A later proxy may have called it lost.
        let may_start = |until, it: &Allocation| {
            self.now <= until && it.origin.epoch == self.proxies && it.may_follow(ended)
        };
        if let Some(mut heir) = self.ahead.take(ended.launch.offer, may_start) {
            heir.allocation.heir_of = Some(ended.slot());
            self.ahead.unreported.insert(heir.allocation.launch);
            self.admit(heir);
        }
    }

    /// Once none of an offer's launches is live, no slot can come.
    pub(super) fn hand_back_if_stranded(&mut self, offer: OfferId) {
        let next = self.live.range(LaunchId { offer, index: 0 }..).next();
        if next.is_none_or(|(launch, _)| launch.offer != offer) {
            self.hand_back_offer(offer);
        }
    }

    /// Those that a proxy asks about need a status, so they wait no longer. The caller reports them.
    pub(super) fn hand_back_named(
        &mut self,
        framework: &FrameworkId,
        launches: &[LaunchRef],
        state: &TaskState,
    ) {
        for LaunchRef { launch, .. } in launches {
            let is_meant = |_, it: &Allocation| it.launch == *launch && it.framework == *framework;
            if let Some(launch) = self.ahead.take(launch.offer, is_meant) {
                self.conclude(ending::not_reached(
                    launch.allocation,
                    state.clone(),
                    &self.settings.name,
                ));
            }
        }
    }

    pub(super) fn hand_back_offer(&mut self, offer: OfferId) {
        while let Some(launch) = self.ahead.take(offer, |_, _| true) {
            self.hand_back(launch);
        }
    }

    pub(super) fn hand_back_all(&mut self, is_meant: impl Fn(Time, &Allocation) -> bool) {
        for offer in self.ahead.lines.keys().copied().collect::<Vec<_>>() {
            while let Some(launch) = self.ahead.take(offer, &is_meant) {
                self.hand_back(launch);
            }
        }
    }

    fn hand_back(&mut self, launch: Launch) {
        let id = launch.allocation.launch;
        self.conclude(ending::not_reached(launch.allocation, TaskState::Lost, &self.settings.name));
        self.report(id);
    }

    pub(super) fn report_gathered(&mut self) {
        std::mem::take(&mut self.ahead.unreported).into_iter().for_each(|it| self.report(it));
    }
}
