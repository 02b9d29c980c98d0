//! Reads a proxy's metrics off its effects.

use std::collections::BTreeMap;

use bus_schema::internal::{FrameworkNote, Outcome, Post, ShardId, Time, ToShard};
use bus_schema::v1::{Event, Offer, Reason, TaskState, Update};
use bus_schema::{TaskId, WantId};
use tender_runtime::metrics::Counts;

use crate::Effect;

/// Launches beyond so many at once are not timed.
const MAX_STAGING: usize = 100_000;

#[derive(Default)]
pub struct Meter {
    /// Since when each want waits, as each shard was last told.
    asks: BTreeMap<ShardId, BTreeMap<WantId, Time>>,
    /// When each task that does not run yet was accepted.
    staging: BTreeMap<TaskId, Time>,
    /// Versions rise across all of a framework's tasks, so an update at or below this is a repeat.
    version: u64,
}

impl Meter {
    pub fn observe(&mut self, now: Time, effects: &[Effect], counts: &Counts) {
        for effect in effects {
            match effect {
                Effect::Post(Post::Shard(shard, ToShard::Framework(note))) => {
                    self.on_note(now, *shard, note, counts);
                }
                Effect::Event(envelope) => match &envelope.event {
                    Event::Offers(offers) => {
                        let since = offers.iter().filter_map(|offer| self.awaited_since(offer));
                        since.for_each(|since| counts.want_waited(now.since(since)));
                    }
                    Event::Updates(updates) => {
                        updates.iter().for_each(|update| self.on_update(now, update, counts));
                    }
                    _ => {}
                },
                _ => {}
            }
        }
    }

    fn on_note(&mut self, now: Time, shard: ShardId, note: &FrameworkNote, counts: &Counts) {
        for (_, outcome) in &note.outcomes {
            counts.offer_ended(outcome);
            if let Outcome::Launched { launches, .. } = outcome {
                let timed = launches.iter().take(MAX_STAGING.saturating_sub(self.staging.len()));
                self.staging.extend(timed.map(|launch| (launch.allocation.task.clone(), now)));
            }
        }
        let Some(demand) = &note.demand else { return };
        let asks = self.asks.entry(shard).or_default();
        if demand.whole.is_some() {
            asks.clear();
        }
        for want in &demand.withdrawn {
            asks.remove(want);
        }
        asks.extend(demand.asks.iter().map(|ask| (ask.want.clone(), ask.since)));
    }

    fn awaited_since(&self, offer: &Offer) -> Option<Time> {
        let want = offer.want.as_ref()?;
        self.asks.values().filter_map(|asks| asks.get(want)).max().copied()
    }

    fn on_update(&mut self, now: Time, update: &Update, counts: &Counts) {
        if update.version <= self.version || update.reason == Some(Reason::UnknownTask) {
            return;
        }
        self.version = update.version;
        if update.is_final {
            self.staging.remove(&update.task);
            if update.reason != Some(Reason::NotReached) {
                counts.task_ended(&update.state, update.reason.as_ref());
            }
        } else if update.state == TaskState::Running
            && let Some(accepted) = self.staging.remove(&update.task)
        {
            counts.launch_took(now.since(accepted));
        }
    }
}

#[cfg(test)]
mod tests {
    use bus_schema::v1::Envelope;
    use tender_runtime::metrics::Page;

    use super::*;

    #[test]
    fn an_end_counts_once_however_often_it_is_told() {
        let end = |version, reason| {
            let mut update = Update::new("a".parse().unwrap(), version, TaskState::Lost, true);
            update.reason = Some(reason);
            Effect::Event(Envelope::new(1, 1, Event::Updates(vec![update])))
        };
        let effects = [
            end(5, Reason::AgentLost),
            end(6, Reason::AgentLost),
            end(5, Reason::AgentLost),
            end(6, Reason::AgentLost),
            end(7, Reason::UnknownTask),
            end(8, Reason::Other("of_a_later_release".into())),
        ];
        let (counts, mut page) = (Counts::default(), Page::default());
        Meter::default().observe(Time(0), &effects, &counts);
        counts.write(&mut page);
        let page = page.render().unwrap();
        let ends = page.lines().filter(|it| it.starts_with("tender_task") && !it.ends_with(" 0"));
        let mut ends: Vec<_> = ends.collect();
        ends.sort();
        let expected = [
            r#"tender_task_ends_total{state="lost",reason="agent_lost"} 2"#,
            r#"tender_task_ends_total{state="lost",reason="other"} 1"#,
        ];
        assert_eq!(ends, expected);
    }
}
