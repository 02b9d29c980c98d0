//! The `demand` call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bus_schema::internal::{RoleTable, Shape};
use bus_schema::limits::{MAX_AVOIDED_AGENTS, MAX_GANG, MAX_WANTS};
use bus_schema::v1::{
    Code, Demanded, Problem, RejectedWant, RescindReason, Trouble, Want, image_problem,
};
use bus_schema::{Constraint, RoleName, Seconds, WantId};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::pursuit::Pursuit;
use super::{Proxy, read_item};

/// As [`bus_schema::v1::Demand`], with each want left unread so that a bad one refuses only itself.
#[derive(Deserialize)]
pub struct RawDemand {
    #[serde(default)]
    wants: Vec<Box<RawValue>>,
    #[serde(default)]
    troubles: Vec<Trouble>,
}

pub fn check_want(want: &Want) -> Result<(), Problem> {
    let too_large = |message| Err(Problem::new(Code::TooLarge, message));
    want.placement().check()?;
    if let Some(problem) = want.image.as_deref().and_then(image_problem) {
        return Err(Problem::new(Code::BadRequest, problem));
    }
    if want.avoid.len() > MAX_AVOIDED_AGENTS {
        let count = want.avoid.len();
        return too_large(format!("it avoids {count} agents and may avoid {MAX_AVOIDED_AGENTS}"));
    }
    if let Some(count) = want.count.filter(|&count| want.gang && count > MAX_GANG) {
        return too_large(format!("the gang has {count} members and may have {MAX_GANG}"));
    }
    Ok(())
}

/// What to say of a time limit that is longer than its role allows.
pub fn over_max_time(roles: &RoleTable, role: &RoleName, asked: Option<Seconds>) -> Option<String> {
    let (asked, (most, set_by)) =
        asked.zip(roles.max_time(role)).filter(|&(asked, (most, _))| asked > most)?;
    Some(format!("it asks for a time limit of {asked}, and role {set_by} allows at most {most}"))
}

impl Proxy {
    pub(super) fn adopt_roles(&mut self, roles: Arc<RoleTable>) {
        self.roles = roles;
        if let Some(wants) = self.record.as_ref().and_then(|record| record.wants.clone()) {
            self.replace_wants(&wants);
        }
    }

    pub(super) fn demand(&mut self, request: RawDemand) -> Result<Demanded, Problem> {
        if request.wants.len() > MAX_WANTS {
            let message = format!(
                "it has {} wants and may have {MAX_WANTS}: merge those of one shape",
                request.wants.len()
            );
            return Err(Problem::new(Code::TooLarge, message));
        }
        if !request.troubles.is_empty() && !self.id.is_batch() {
            let message = "only the batch framework may give `troubles`: use a want's `avoid`";
            return Err(Problem::new(Code::NotPermitted, message));
        }
        self.troubles = request.troubles;
        let (mut reply, mut wants, mut ids) = (Demanded::new(), Vec::new(), BTreeSet::new());
        for item in &request.wants {
            let checked = read_item::<Want>(item).and_then(|want| {
                check_want(&want)
                    .and_then(|()| self.check_rights(&want))
                    .map_err(|problem| (want.id.to_string(), problem))?;
                if !ids.insert(want.id.clone()) {
                    return Err((
                        want.id.to_string(),
                        Problem::new(
                            Code::BadRequest,
                            "an earlier want in this call has the same id",
                        ),
                    ));
                }
                Ok(want)
            });
            match checked {
                Ok(want) => {
                    for doubt in want.constraints.iter().filter_map(Constraint::doubt) {
                        self.warn(doubt.code, doubt.message);
                    }
                    wants.push(want);
                }
                Err((id, Problem { code, message, .. })) => {
                    reply.rejected.push(RejectedWant::new(id, code, message))
                }
            }
        }
        // With nothing left to put in force, the call fails as a whole and the last demand stands.
        if let Some(first) = reply.rejected.first().filter(|_| wants.is_empty()) {
            return Err(Problem::new(
                first.code.clone(),
                format!("want {}: {}", bus_schema::quote(&first.want), first.message),
            ));
        }
        let limits: Vec<_> = wants
            .iter()
            .filter_map(|want| Some((want.id.clone(), want.time_limit_secs?)))
            .collect();
        if self.record.as_ref().is_some_and(|record| record.wants.as_ref() != Some(&wants)) {
            self.replace_wants(&wants);
            self.record
                .iter_mut()
                .for_each(|record| record.wants = Some(std::mem::take(&mut wants)));
            self.record_changed = true;
            self.changes += 1;
        }
        for (id, asked) in limits {
            let role = self.wants.get(&id).map(|pursuit| &pursuit.shape.role);
            if let Some(excess) =
                role.and_then(|role| over_max_time(&self.roles, role, Some(asked)))
            {
                self.warn(
                    Code::TimeLimitCut,
                    format!("want {}: {excess}", bus_schema::quote(id.as_str())),
                );
            }
        }
        Ok(reply)
    }

    pub(super) fn replace_wants(&mut self, wants: &[Want]) {
        let Some(record) = &self.record else { return };
        let default_role =
            record.roles.first().cloned().unwrap_or_else(|| RoleName::from(&self.id.user));
        let mut old = std::mem::take(&mut self.wants);
        for want in wants.iter().filter(|want| want.count != Some(0)) {
            let shape = Shape::of(want, &default_role, record.preemptible, &self.roles)
                .owned_by(want.user.as_ref().unwrap_or(&self.id.user));
            let kept = old.remove(&want.id).filter(|pursuit| pursuit.shape == shape);
            let mut pursuit = kept.unwrap_or_else(|| {
                self.rounds += 1;
                Pursuit::new(shape, self.rounds, self.links.len())
            });
            pursuit.image.clone_from(&want.image);
            let count = want.count.unwrap_or(1);
            if std::mem::replace(&mut pursuit.count, count) != count {
                self.stale_wants.insert(want.id.clone());
            }
            self.wants.insert(want.id.clone(), pursuit);
        }
        self.stale_wants.extend(old.into_keys());
        // Tasks are left out of this sum: the count is lowered before those that ended are acknowledged.
        let mut kept: BTreeMap<&WantId, u32> = BTreeMap::new();
        let unwanted = self.offers.iter().filter(|(_, held)| {
            let (Some(want), Some(pursuit)) =
                (&held.grant.offer.want, self.pursuit_of(&held.grant))
            else {
                return true;
            };
            let slots = kept.entry(want).or_default();
            *slots += held.grant.offer.slots.unwrap_or(0);
            *slots > pursuit.count
        });
        self.give_back(unwanted.map(|(&id, _)| id).collect(), RescindReason::DemandChanged, false);
    }

    pub(super) fn reconsider_all_wants(&mut self) {
        self.stale_wants.extend(self.wants.keys().cloned());
    }

    /// How many more slots a want should be offered now.
    pub(super) fn unmet(&self, id: &WantId, pursuit: &Pursuit) -> u32 {
        let taken = self.tasks.count_for(id).saturating_add(pursuit.offered);
        match pursuit.shape.gang {
            Some(_) if taken > 0 => 0,
            _ => pursuit.count.saturating_sub(taken),
        }
    }
}
