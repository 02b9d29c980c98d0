//! Lets a want that smaller requests keep passing go before them, as often as its user can pay
//! for. The shards say what that costs.

use std::collections::BTreeMap;

use bus_schema::internal::Time;
use bus_schema::{RoleName, UserName, WantId};

use super::WantPlan;

type Payer = (RoleName, Option<UserName>);

#[derive(Default)]
pub struct Overdue {
    paid_until: BTreeMap<Payer, Time>,
}

fn payer(plan: &WantPlan) -> Payer {
    (plan.shape.role.clone(), plan.shape.owner.clone())
}

impl Overdue {
    /// Returns the wants that it has changed.
    pub fn review(&mut self, now: Time, plans: &mut BTreeMap<WantId, WantPlan>) -> Vec<WantId> {
        self.paid_until.retain(|_, until| *until > now);
        let is_concerned =
            |plan: &WantPlan| plan.is_overdue || plan.price_of_going_first(now).is_some();
        if !plans.values().any(is_concerned) {
            return Vec::new();
        }
        let mut top_priorities: BTreeMap<Payer, i32> = BTreeMap::new();
        for plan in plans.values().filter(|plan| plan.since.is_some()) {
            let top = top_priorities.entry(payer(plan)).or_insert(i32::MIN);
            *top = plan.shape.priority.max(*top);
        }
        let mut concerned: Vec<_> =
            plans.iter_mut().filter(|(_, plan)| is_concerned(plan)).collect();
        concerned.sort_by_key(|(_, plan)| plan.waiting_since());
        let mut changed = Vec::new();
        for (want, plan) in concerned {
            let payer = payer(plan);
            // It would also go before its user's own work.
            let mut is_overdue = top_priorities.get(&payer) == Some(&plan.shape.priority)
                && plan.price_of_going_first(now).is_some();
            if is_overdue && !plan.is_overdue {
                let price = plan
                    .price_of_going_first(now)
                    .filter(|_| !self.paid_until.contains_key(&payer));
                is_overdue = price.is_some();
                self.paid_until.extend(price.map(|price| (payer, now + price)));
            }
            if std::mem::replace(&mut plan.is_overdue, is_overdue) != is_overdue {
                changed.push(want.clone());
            }
        }
        changed
    }
}
