//! Store, then call: the order in which effects are carried out. The product and the simulator both follow it.

use std::collections::BTreeMap;

use bus_schema::v1::JobId;

use super::{Call, Effect, Entry, Removal, StoredTotal};

/// Each must have succeeded before the next begins.
#[derive(Debug, PartialEq)]
pub enum Action<C> {
    Append(JobId, Vec<Entry>),
    AppendUsage(StoredTotal),
    AppendRemoval(Removal),
    /// As [`Effect::CheckLease`].
    CheckLease,
    /// All that this effect relies on is stored by now.
    Then(Effect<C>),
}

/// Gathers the changes among these effects into one append for each job, and puts the rest behind them.
pub fn in_order<C>(effects: impl IntoIterator<Item = Effect<C>>) -> Vec<Action<C>> {
    let (mut actions, mut later) = (Vec::new(), Vec::new());
    let mut changes = BTreeMap::<JobId, Vec<Entry>>::new();
    // By rising id, so that no job's end is stored after what follows from it for a later job.
    let appends =
        |changes: BTreeMap<_, _>| changes.into_iter().map(|(job, all)| Action::Append(job, all));
    for effect in effects {
        match effect {
            Effect::Store(job, entry) => changes.entry(job).or_default().push(entry),
            Effect::StoreUsage(ref row) => {
                actions.extend(appends(std::mem::take(&mut changes)));
                actions.push(Action::AppendUsage(row.clone()));
                later.push(effect);
            }
            Effect::StoreRemoval(ref removal) => {
                actions.push(Action::AppendRemoval(removal.clone()));
                later.push(effect);
            }
            Effect::CheckLease => actions.push(Action::CheckLease),
            _ if may_overtake(&effect, &later) => actions.push(Action::Then(effect)),
            _ => later.push(effect),
        }
    }
    actions.extend(appends(changes));
    actions.extend(later.into_iter().map(Action::Then));
    actions
}

/// A demand starts and acknowledges nothing, and a successor declares its own. So its offers can be on
/// their way while a new job is being stored. Calls keep their order among themselves.
fn may_overtake<C>(effect: &Effect<C>, later: &[Effect<C>]) -> bool {
    matches!(effect, Effect::Call { call: Call::Demand(_), .. })
        && !later.iter().any(|it| matches!(it, Effect::Call { .. }))
}

#[cfg(test)]
mod tests {
    use bus_schema::v1::Demand;

    use super::*;
    use crate::core::CallId;

    #[test]
    fn only_a_demand_that_no_call_precedes_goes_before_the_changes() {
        let entry: Entry =
            serde_json::from_str(r#"{"at_ms": 1, "change": {"cancelled": {}}}"#).unwrap();
        let store = |job| Effect::<()>::Store(JobId(job), entry.clone());
        let call = |id, call| Effect::Call { id: CallId(id), session: None, call };
        let demand = |id| call(id, Call::Demand(Demand::new()));
        let actions = in_order([
            store(2),
            demand(1),
            call(2, Call::Heartbeat),
            store(1),
            demand(3),
            store(2),
        ]);
        let expected = [
            Action::Then(demand(1)),
            Action::Append(JobId(1), vec![entry.clone()]),
            Action::Append(JobId(2), vec![entry.clone(); 2]),
            Action::Then(call(2, Call::Heartbeat)),
            Action::Then(demand(3)),
        ];
        assert_eq!(actions, expected);
    }
}
