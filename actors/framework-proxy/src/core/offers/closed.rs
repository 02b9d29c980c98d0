//! What became of recent offers, so that a repeated accept gets its first answer and a late one a reason.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use bus_schema::internal::{OfferId, Time};
use bus_schema::v1::{Accepted, Problem};

/// Offers, and tasks in their answers, that are remembered.
const REMEMBERED: usize = 8192;

pub struct Answered {
    /// Of the call's offers and tasks.
    pub digest: u64,
    pub reply: Accepted,
    pub warnings: Vec<Problem>,
}

struct Entry {
    fate: &'static str,
    /// If the framework sat on it: since when.
    lapsed_since: Option<Time>,
    answer: Option<Rc<Answered>>,
    weight: usize,
}

#[derive(Default)]
pub struct ClosedOffers {
    entries: BTreeMap<OfferId, Entry>,
    order: VecDeque<OfferId>,
    weight: usize,
    /// An offer that is not remembered may have been accepted.
    pub has_gaps: bool,
}

impl ClosedOffers {
    pub fn note(&mut self, id: OfferId, fate: &'static str, lapsed_since: Option<Time>) {
        while self.weight >= REMEMBERED
            && let Some(oldest) =
                self.order.pop_front().and_then(|oldest| self.entries.remove(&oldest))
        {
            self.weight -= oldest.weight;
            self.has_gaps |= oldest.answer.is_some();
        }
        if self.entries.insert(id, Entry { fate, lapsed_since, answer: None, weight: 1 }).is_none()
        {
            self.order.push_back(id);
            self.weight += 1;
        }
    }

    pub fn note_answer(&mut self, offers: &[OfferId], answer: Answered) {
        let mut weight = answer.reply.accepted.len() + answer.reply.rejected.len();
        let answer = Rc::new(answer);
        for id in offers.iter().rev() {
            let Some(entry) = self.entries.get_mut(id) else {
                self.has_gaps = true;
                continue;
            };
            entry.answer = Some(answer.clone());
            entry.weight += weight;
            self.weight += std::mem::take(&mut weight);
        }
    }

    fn entry(&self, name: &str) -> Option<&Entry> {
        self.entries.get(&name.parse().ok()?)
    }

    pub fn answer(&self, name: &str) -> Option<Rc<Answered>> {
        self.entry(name)?.answer.clone()
    }

    pub fn lapsed_since(&self, name: &str) -> Option<Time> {
        self.entry(name)?.lapsed_since
    }

    pub fn may_have_been_accepted(&self, name: &str) -> bool {
        self.has_gaps && name.parse::<OfferId>().is_ok() && self.entry(name).is_none()
    }

    /// Completes "offer X …".
    pub fn fate(&self, name: &str) -> &'static str {
        self.entry(name).map_or("is not one that this framework holds", |entry| entry.fate)
    }
}
