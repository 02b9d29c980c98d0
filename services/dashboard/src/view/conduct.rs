//! How each framework has treated its offers lately.

use std::collections::BTreeMap;

use bus_schema::v1::{FrameworkRow, OfferCounts};
use bus_schema::{FrameworkId, Seconds};
use serde::Serialize;

/// "Lately" reaches back between one and two of these.
const WINDOW_MS: u64 = 5 * 60 * 1000;
/// Fewer offers than these show no habit.
const ENOUGH_HELD: u64 = 2;
const ENOUGH_DECLINED: u64 = 5;
const LONG_HOLD: Seconds = Seconds::new(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conduct {
    /// It leaves most offers unanswered, or is slow to answer them.
    Hoards,
    OnlyDeclines,
    Fine,
}

impl Conduct {
    fn of(offers: &OfferCounts) -> Self {
        let all = offers.accepted + offers.declined + offers.lapsed;
        let is_slow = offers.held_secs.as_millis() >= all.saturating_mul(LONG_HOLD.as_millis());
        match () {
            () if all >= ENOUGH_HELD && (offers.lapsed * 2 > all || is_slow) => Self::Hoards,
            () if offers.accepted == 0 && offers.declined >= ENOUGH_DECLINED => Self::OnlyDeclines,
            () => Self::Fine,
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Framework {
    #[serde(flatten)]
    pub row: FrameworkRow,
    /// Its offers of the last 5 to 10 minutes, or all that are counted if we have just started.
    pub lately: OfferCounts,
    pub conduct: Conduct,
}

impl Framework {
    pub fn id(&self) -> FrameworkId {
        id_of(&self.row)
    }
}

fn id_of(row: &FrameworkRow) -> FrameworkId {
    FrameworkId::new(row.user.clone(), row.framework.clone())
}

/// Counts as they stood some minutes ago, so that a good past does not hide a bad present.
#[derive(Default)]
pub struct Baselines {
    older: BTreeMap<FrameworkId, OfferCounts>,
    newer: BTreeMap<FrameworkId, OfferCounts>,
    turned_at_ms: u64,
}

impl Baselines {
    pub fn judge(&mut self, now_ms: u64, rows: Vec<FrameworkRow>) -> Vec<Framework> {
        if now_ms.abs_diff(self.turned_at_ms) >= WINDOW_MS {
            let current = rows.iter().map(|row| (id_of(row), row.offers.clone())).collect();
            self.older = std::mem::replace(&mut self.newer, current);
            self.turned_at_ms = now_ms;
        }
        let judge = |row: FrameworkRow| {
            let lately = self.older.get(&id_of(&row)).and_then(|then| since(&row.offers, then));
            let lately = lately.unwrap_or_else(|| row.offers.clone());
            Framework { conduct: Conduct::of(&lately), lately, row }
        };
        rows.into_iter().map(judge).collect()
    }
}

/// `None` if the counts have begun again, as they do after a failover.
fn since(now: &OfferCounts, then: &OfferCounts) -> Option<OfferCounts> {
    let mut counts = OfferCounts::new();
    counts.accepted = now.accepted.checked_sub(then.accepted)?;
    counts.declined = now.declined.checked_sub(then.declined)?;
    counts.lapsed = now.lapsed.checked_sub(then.lapsed)?;
    let held = now.held_secs.as_millis().checked_sub(then.held_secs.as_millis())?;
    counts.held_secs = Seconds::from_millis(held);
    Some(counts)
}

#[cfg(test)]
mod tests {
    use bus_schema::v1::FrameworkState;

    use super::*;

    #[test]
    fn a_framework_is_judged_by_its_recent_offers() {
        let mut baselines = Baselines::default();
        let mut judge = |minute: u64, (accepted, declined, lapsed, held)| {
            let (user, name) = ("ann".parse().unwrap(), "f".parse().unwrap());
            let mut row = FrameworkRow::new(user, name, FrameworkState::Active);
            row.offers.accepted = accepted;
            row.offers.declined = declined;
            row.offers.lapsed = lapsed;
            row.offers.held_secs = Seconds::new(held);
            baselines.judge(minute * 60_000, vec![row])[0].conduct
        };
        assert_eq!(judge(60, (1000, 0, 0, 10)), Conduct::Fine);
        assert_eq!(judge(65, (1000, 0, 0, 10)), Conduct::Fine);
        assert_eq!(judge(66, (1000, 50, 0, 11)), Conduct::OnlyDeclines);
        assert_eq!(judge(67, (1001, 0, 9, 19)), Conduct::Hoards);
        assert_eq!(judge(68, (1000, 10, 0, 90)), Conduct::Hoards, "it declines at the last moment");
        assert_eq!(judge(69, (3, 1, 1, 1)), Conduct::Fine, "its counts have begun again");
    }
}
