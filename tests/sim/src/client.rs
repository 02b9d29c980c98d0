//! Simulated frameworks. They use the public protocol, in JSON, as any other would.

use std::collections::BTreeMap;

use bus_schema::internal::Time;
use bus_schema::v1::{Accepted, Event, Offer, TaskState, Update, Verb, Want};
use bus_schema::{Milli, Resources, Seconds, TaskId};
use serde_json::{Value, json};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Manner {
    /// Declares its work as its demand.
    Declared,
    /// Declares nothing, fills each offer with what work it has, and declines the rest.
    Classic,
    /// Declines everything, for so many seconds, and never suppresses.
    Declines(u64),
    /// Sends heartbeats and answers no offer.
    Sits,
    /// Subscribes and is never heard of again.
    Hung,
}

/// A stream of like tasks.
#[derive(Debug, Clone)]
pub struct Work {
    /// Its `count` is how many to run at once.
    pub want: Want,
    /// How many to run in all; `None` for no end.
    pub total: Option<u32>,
    /// How long each runs, in milliseconds; `None` for ever.
    pub runs_for: Option<std::ops::RangeInclusive<u64>>,
    pub live: u32,
    pub ended: u32,
    /// When each task was launched, and where.
    pub launches: Vec<(Time, Offer)>,
}

impl Work {
    pub fn new(want: Want) -> Self {
        Self { want, total: None, runs_for: None, live: 0, ended: 0, launches: Vec::new() }
    }

    fn count(&self) -> u32 {
        let at_once = self.want.count.unwrap_or(1);
        let left = self.total.map_or(at_once, |total| total.saturating_sub(self.ended));
        if self.want.gang && left > 0 { at_once } else { at_once.min(left) }
    }
}

pub type Calls = Vec<(Verb, Value)>;

pub struct Client {
    pub manner: Manner,
    pub work: Vec<Work>,
    /// How long it takes over an offer that it accepts.
    pub thinks_for: Seconds,
    pub offers_seen: u64,
    pub finals: Vec<Update>,
    pub rejections: u64,
    tasks: BTreeMap<TaskId, usize>,
    launched: u64,
    declared: Option<Value>,
}

impl Client {
    pub(crate) fn new(manner: Manner, work: Vec<Work>) -> Self {
        Self {
            manner,
            work,
            thinks_for: Seconds::new(0),
            offers_seen: 0,
            finals: Vec::new(),
            rejections: 0,
            tasks: BTreeMap::new(),
            launched: 0,
            declared: None,
        }
    }

    pub fn count_ended(&self, state: &TaskState) -> usize {
        self.finals.iter().filter(|update| update.state == *state).count()
    }

    /// The `demand` call, if its work has changed since the last.
    pub(crate) fn redeclare(&mut self) -> Calls {
        let want = |work: &Work| {
            let mut want = work.want.clone();
            want.count = Some(work.count());
            want
        };
        let demand = json!({ "wants": self.work.iter().map(want).collect::<Vec<_>>() });
        let changed = self.manner == Manner::Declared
            && self.declared.replace(demand.clone()).as_ref() != Some(&demand);
        if changed { vec![(Verb::Demand, demand)] } else { Vec::new() }
    }

    pub(crate) fn on_event(&mut self, now: Time, event: Event, rng: &mut fastrand::Rng) -> Calls {
        match (event, self.manner) {
            (_, Manner::Hung) => Vec::new(),
            (Event::Offers(offers), manner) => {
                self.offers_seen += offers.len() as u64;
                let ids: Vec<&String> = offers.iter().map(|offer| &offer.id).collect();
                match manner {
                    Manner::Declines(secs) => {
                        vec![(Verb::Decline, json!({ "offers": ids, "refuse_secs": secs }))]
                    }
                    Manner::Sits => Vec::new(),
                    _ => self.answer(now, &offers, rng),
                }
            }
            (Event::Updates(updates), _) => self.on_updates(updates),
            _ => Vec::new(),
        }
    }

    fn answer(&mut self, now: Time, offers: &[Offer], rng: &mut fastrand::Rng) -> Calls {
        let (mut used, mut unused, mut tasks) = (Vec::new(), Vec::new(), Vec::new());
        for offer in offers {
            let before = tasks.len();
            // A classic framework here knows nothing of headroom, as most do not.
            let mut left: Resources = offer.resources.clone();
            for (at, work) in self.work.iter_mut().enumerate() {
                let suits = offer.want.as_ref().is_none_or(|want| *want == work.want.id);
                while suits && work.live < work.count() && work.want.resources.fits_in(&left) {
                    left -= &work.want.resources;
                    self.launched += 1;
                    let Ok(id) = format!("t{}", self.launched).parse::<TaskId>() else { break };
                    let millis = work.runs_for.clone().map(|range| rng.u64(range).to_string());
                    let command: Vec<String> =
                        ["sleep".to_owned()].into_iter().chain(millis).collect();
                    tasks.push(json!({ "id": id, "offer": offer.id, "command": command, "resources": work.want.resources }));
                    work.live += 1;
                    work.launches.push((now, offer.clone()));
                    self.tasks.insert(id, at);
                    if left.cpus == Milli::ZERO {
                        break;
                    }
                }
            }
            if tasks.len() > before { used.push(&offer.id) } else { unused.push(&offer.id) }
        }
        let accept =
            (!used.is_empty()).then(|| (Verb::Accept, json!({ "offers": used, "tasks": tasks })));
        let decline = (!unused.is_empty()).then(|| (Verb::Decline, json!({ "offers": unused })));
        decline.into_iter().chain(accept).collect()
    }

    pub(crate) fn on_accepted(&mut self, reply: &Accepted) {
        for task in reply.rejected.iter().filter_map(|rejected| rejected.task.parse().ok()) {
            self.rejections += 1;
            if let Some(work) = self.tasks.remove(&task).and_then(|at| self.work.get_mut(at)) {
                work.live -= 1;
            }
        }
    }

    fn on_updates(&mut self, updates: Vec<Update>) -> Calls {
        let mut acks = Vec::new();
        for update in updates.into_iter().filter(|update| update.is_final) {
            acks.push(json!({ "task": update.task, "version": update.version }));
            if let Some(work) = self.tasks.remove(&update.task).and_then(|at| self.work.get_mut(at))
            {
                work.live -= 1;
                work.ended += 1;
                self.finals.push(update);
            }
        }
        if acks.is_empty() {
            return Vec::new();
        }
        let mut calls = self.redeclare();
        calls.push((Verb::Ack, json!({ "updates": acks })));
        calls
    }
}
