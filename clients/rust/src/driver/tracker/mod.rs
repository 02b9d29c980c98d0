//! What a driver believes about its offers and tasks, and what it owes the cluster. It does no I/O.

mod queue;
mod tasks;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;

use bus_schema::v1::{
    Accept, Code, Envelope, Event, Kill, Offer, Problem, Rescind, RescindReason, UpdateRef, Want,
};
use bus_schema::{RoleName, TaskId, WantId};

use self::queue::Queue;
use self::tasks::{Entry, Phase};
use super::{DriverSettings, Notice};
use crate::Error;

/// Past this, a framework that does not read is told only of ends, of which each task has one.
const MAX_NOTICES: usize = 100_000;
/// A server that lives sends an event between any two of our heartbeats.
const BEATS_UNTIL_GONE: u32 = 2;

/// The calls that are due, in the order in which they must be made.
#[derive(Debug, Default, PartialEq)]
pub struct Chores {
    pub demand: Option<Vec<Want>>,
    pub acks: Vec<UpdateRef>,
    pub ask_all: bool,
    pub asks: Vec<TaskId>,
    pub kills: Vec<Kill>,
    pub surplus: Vec<String>,
    pub accept: Option<Accept>,
}

#[derive(Debug, Default)]
pub struct Tracker {
    pub stopped: Option<Error>,
    /// Whether roles are suppressed, except for those in `exceptions`.
    pub suppressed: bool,
    pub exceptions: BTreeSet<RoleName>,
    manual_acks: bool,
    seq: u64,
    /// Our heartbeats since the event of that `seq`.
    beats_unheard: u32,
    notices: VecDeque<Notice>,

    /// The wants whose offers the framework answers. `None` while it gets classic offers.
    own_wants: Option<Vec<Want>>,
    queues: BTreeMap<WantId, Queue>,
    /// The demand that the cluster has, if that is known.
    declared: Option<Vec<Want>>,
    /// Offers whose gang goes on in the next event.
    arriving: Vec<Offer>,
    /// Open offers that are the framework's to answer, and those that are the queues'.
    shown: BTreeSet<String>,
    held: VecDeque<Offer>,

    tasks: BTreeMap<TaskId, Entry>,
    /// How many of `tasks` are in [`Phase::Told`], and the last to get there.
    told: usize,
    last_told: Option<TaskId>,
    /// Launches whose end was acknowledged, and the same oldest first. A failover can bring one back.
    closed: BTreeSet<String>,
    closed_order: VecDeque<String>,

    acks: Vec<UpdateRef>,
    ask_all: bool,
    asks: BTreeSet<TaskId>,
    kills: BTreeMap<TaskId, Kill>,
    surplus: Vec<String>,
}

impl Tracker {
    pub fn new(settings: &DriverSettings) -> Self {
        Self {
            suppressed: settings.subscribe.suppressed,
            manual_acks: settings.manual_acks,
            own_wants: (!settings.classic_offers).then(Vec::new),
            ask_all: true,
            ..Self::default()
        }
    }

    pub fn unfinished(&self) -> usize {
        self.tasks.len() - self.told
    }

    pub fn tell(&mut self, notice: Notice) {
        let is_end = matches!(&notice, Notice::Update(update) if update.is_final);
        if is_end || self.notices.len() < MAX_NOTICES {
            self.notices.push_back(notice);
        }
    }

    pub fn next_notice(&mut self) -> Result<Option<Notice>, Error> {
        if let Some(cause) = &self.stopped {
            return Err(cause.clone());
        }
        self.ack_last_told();
        while let Some(mut notice) = self.notices.pop_front() {
            match &mut notice {
                Notice::Offers(offers) => {
                    offers.retain(|offer| self.shown.contains(&offer.id));
                    if offers.is_empty() {
                        continue;
                    }
                }
                Notice::Update(update) if update.is_final => self.on_told(&update.task),
                _ => {}
            }
            return Ok(Some(notice));
        }
        Ok(None)
    }

    pub fn ack_last_told(&mut self) {
        if let Some(task) = self.last_told.take().filter(|_| !self.manual_acks) {
            self.ack(&task);
        }
    }

    pub fn take_chores(&mut self, may_launch: bool) -> Chores {
        let demand = self.own_wants.as_deref().map(|own| self.wants_with(own));
        let demand = demand.filter(|wants| self.declared.as_ref() != Some(wants));
        if demand.is_some() {
            self.declared.clone_from(&demand);
        }
        let mut asks = take(&mut self.asks);
        asks.retain(|task| self.tasks.get_mut(task).is_some_and(Entry::ask));
        let accept = if may_launch { self.fill_offers() } else { None };
        Chores {
            demand,
            acks: take(&mut self.acks),
            ask_all: take(&mut self.ask_all),
            asks: asks.into_iter().collect(),
            kills: take(&mut self.kills).into_values().collect(),
            surplus: take(&mut self.surplus),
            accept,
        }
    }

    pub fn on_beat(&mut self) {
        self.beats_unheard = self.beats_unheard.saturating_add(1);
    }

    pub fn on_event(&mut self, envelope: Envelope) {
        // A replaced server may still be sending, and would answer a reconcile with more of the same.
        // But if only lower numbers come, they are of a successor whose clock is behind.
        let is_replaced = envelope.seq < self.seq && self.beats_unheard < BEATS_UNTIL_GONE;
        if is_replaced || envelope.seq == self.seq {
            return;
        }
        self.beats_unheard = 0;
        let last = std::mem::replace(&mut self.seq, envelope.seq);
        if envelope.seq != last.wrapping_add(1) {
            self.on_gap();
        }
        match envelope.event {
            Event::Offers(offers) => {
                self.arriving.extend(offers);
                if self.arriving.last().is_some_and(|last| !last.more) {
                    let offers = std::mem::take(&mut self.arriving);
                    self.on_offers(offers);
                }
            }
            Event::Rescind(rescind) => self.on_rescind(rescind),
            Event::Updates(updates) => updates.into_iter().for_each(|it| self.on_update(it)),
            _ => {}
        }
    }

    /// Any offer may have been rescinded, any task may have changed, and the demand may be an older one.
    fn on_gap(&mut self) {
        self.surplus.extend(self.arriving.drain(..).map(|offer| offer.id));
        let open = self.shown.iter().chain(self.held.iter().map(|offer| &offer.id));
        let open: Vec<String> = open.cloned().collect();
        self.surplus.extend_from_slice(&open);
        self.on_rescind(Rescind::new(open, RescindReason::Failover));
        self.asks.extend(self.tasks.keys().cloned());
        self.ask_all = true;
        self.declared = None;
    }

    /// The cluster had forgotten the framework, and may have ended its tasks with nobody to tell.
    pub fn on_new_session(&mut self) {
        for entry in self.tasks.values_mut().filter(|entry| entry.phase != Phase::Waiting) {
            entry.may_have_run = true;
            if entry.phase == Phase::Accepting {
                entry.phase = Phase::Live;
            }
        }
        self.on_gap();
        self.surplus.clear();
        self.seq = 0;
        let message = "the cluster had forgotten this framework, so it has subscribed again";
        self.tell(Notice::Warning(Problem::new(Code::NotSubscribed, message)));
    }

    fn on_offers(&mut self, offers: Vec<Offer>) {
        let mut shown = Vec::new();
        for offer in offers {
            match &offer.want {
                // It came ahead of the first demand, which rescinds it.
                None if self.own_wants.is_some() => {}
                Some(want) if !self.is_own(want) => self.held.push_back(offer),
                _ => shown.push(offer),
            }
        }
        if !shown.is_empty() {
            self.shown.extend(shown.iter().map(|offer| offer.id.clone()));
            self.tell(Notice::Offers(shown));
        }
    }

    fn on_rescind(&mut self, mut rescind: Rescind) {
        self.held.retain(|offer| !rescind.offers.contains(&offer.id));
        rescind.offers.retain(|offer| self.shown.remove(offer));
        if !rescind.offers.is_empty() {
            self.tell(Notice::Rescind(rescind));
        }
    }

    pub fn forget_offers(&mut self, offers: &[String]) {
        for offer in offers {
            self.shown.remove(offer);
        }
    }

    pub fn on_suppressed(&mut self, roles: &[RoleName], suppressed: bool) {
        if roles.is_empty() {
            self.suppressed = suppressed;
            self.exceptions = BTreeSet::new();
        } else if suppressed == self.suppressed {
            self.exceptions.retain(|role| !roles.contains(role));
        } else {
            self.exceptions.extend(roles.iter().cloned());
        }
    }
}
