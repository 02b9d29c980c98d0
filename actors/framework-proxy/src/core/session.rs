//! A framework's session: subscribing, suppression, silence and removal.

use std::collections::BTreeSet;

use bus_schema::internal::timing::RECOVERY;
use bus_schema::internal::{KillOrder, Time};
use bus_schema::limits::{MAX_ROLE_SETTINGS, MAX_ROLES_PER_FRAMEWORK};
use bus_schema::v1::{
    Code, DEFAULT_FAILOVER, Empty, Event, Problem, Reason, Roles, Subscribe, Subscribed, Want,
};
use bus_schema::{Constraint, FrameworkId, RoleName, Seconds, quote};
use serde::{Deserialize, Serialize};

use super::Proxy;
use super::kills::StoredKill;
use super::links::Link;
use super::recount::Recount;

pub const SILENT_AFTER: Seconds = Seconds::new(30);
const HEARTBEAT_EVERY: Seconds = Seconds::new(5);
/// Terms are in milliseconds, and no proxy counts so fast.
const VERSIONS_A_TERM: u64 = 1000;

/// What is stored of a framework. Its tasks are not: agents keep those.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub(super) session: u64,
    pub(super) roles: Vec<RoleName>,
    pub(super) preemptible: bool,
    pub(super) failover_secs: Seconds,
    /// Whether roles are suppressed, except for those in `exceptions`.
    suppressed: bool,
    exceptions: BTreeSet<RoleName>,
    /// `None` until it declares its demand.
    pub(super) wants: Option<Vec<Want>>,
    /// Why it is being removed, while some of its tasks have yet to end.
    pub(super) removal: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) kills: Vec<StoredKill>,
    /// A successor's terms are higher, even if its clock is behind.
    #[serde(default)]
    term: u64,
}

impl Record {
    pub(super) fn suppresses(&self, role: &RoleName) -> bool {
        self.suppressed != self.exceptions.contains(role)
    }
}

impl Proxy {
    /// Takes over from a proxy that is gone.
    pub fn restore(id: FrameworkId, shards: u16, now: Time, mut record: Record) -> Self {
        let mut proxy = Self::new(id, shards, now);
        record.term = now.0.max(record.term.saturating_add(1));
        (proxy.term, proxy.born, proxy.record_changed) = (record.term, record.term, true);
        let first = record.term.saturating_mul(VERSIONS_A_TERM);
        // Far above anything that the last proxy can have counted to, and still exact in JSON. The gap
        // in `seq` tells the framework to reconcile.
        (proxy.event_seq, proxy.versions) = (first, first);
        proxy.recount = Recount::new(proxy.links.len(), record.term, now);
        proxy.is_restored = true;
        proxy.recovering_until = Some(now + RECOVERY);
        proxy.follow(record.session);
        for want in record.wants.iter_mut().flatten().filter(|want| want.image.is_some()) {
            Constraint::strip_stored_image_guard(&mut want.constraints);
        }
        let wants = record.wants.clone().unwrap_or_default();
        proxy.record = Some(record);
        proxy.replace_wants(&wants);
        proxy.emit(Event::Heartbeat(Empty::new()));
        proxy
    }

    /// Says that the name has had sessions up to this one, under a proxy that is gone.
    pub fn follow(&mut self, session: u64) {
        (self.last_session, self.spent.has_gaps) = (session, session > 0);
    }

    pub fn last_session(&self) -> u64 {
        self.last_session
    }

    pub(super) fn subscribe(&mut self, request: Subscribe) -> Result<Subscribed, Problem> {
        if request.roles.len() > MAX_ROLES_PER_FRAMEWORK {
            let message = format!(
                "it names {} roles and may name {MAX_ROLES_PER_FRAMEWORK}",
                request.roles.len()
            );
            return Err(Problem::new(Code::TooLarge, message));
        }
        let mut seen = BTreeSet::new();
        let mut roles: Vec<RoleName> =
            request.roles.into_iter().filter(|role| seen.insert(role.clone())).collect();
        if roles.is_empty() {
            roles.push(self.users.default_role(&self.id.user));
        }
        roles.iter().try_for_each(|role| self.users.require_role(&self.id.user, role))?;
        self.drop_demand_and_offers();
        // Taking the name back does not spare the tasks that were to go with it.
        if let Some(order) = self.removal_order() {
            self.store_kill(Some(self.tasks.ids().into_iter().collect()), order.clone());
            if self.is_restored {
                self.store_kill(None, order);
            }
            self.recount.start_again(self.now, false);
        }
        let kills = self.record.take().map(|record| record.kills).unwrap_or_default();
        self.last_session += 1;
        let session = self.last_session;
        self.record = Some(Record {
            session,
            roles,
            preemptible: request.preemptible,
            failover_secs: request.failover_secs.unwrap_or(DEFAULT_FAILOVER),
            suppressed: request.suppressed,
            exceptions: BTreeSet::new(),
            wants: None,
            removal: None,
            kills,
            term: self.term,
        });
        (self.record_changed, self.event_seq, self.last_call, self.silent) =
            (true, 0, self.now, false);
        self.repeat_final_updates();
        Ok(Subscribed::new(session))
    }

    /// A new term makes the shards drop this framework's offers, demand and filters.
    fn drop_demand_and_offers(&mut self) {
        for id in std::mem::take(&mut self.offers).into_keys() {
            self.spent.note(id, "was made to an earlier session", None);
        }
        self.expiries.clear();
        self.wants.clear();
        self.want_alarms.clear();
        self.term = self.now.0.max(self.term + 1);
        (self.changes, self.revivals, self.launches) = (0, 0, 0);
        self.revived.clear();
        self.links.fill_with(Link::default);
    }

    /// Lets a call through as a sign of life, if it comes from the current session.
    pub(super) fn check_session(&mut self, claimed: Option<&str>) -> Result<(), Problem> {
        let record = self.record.as_ref().filter(|record| record.removal.is_none());
        let session = record.ok_or_else(|| Self::not_subscribed(&self.id))?.session;
        match claimed.map(|text| (text, text.trim().parse::<u64>())) {
            Some((text, Err(_))) => {
                return Err(Problem::new(
                    Code::BadRequest,
                    format!("the Tender-Session header {} is not a number", quote(text)),
                ));
            }
            Some((_, Ok(claimed))) if claimed != session => {
                let message = format!(
                    "session {claimed} is over and {session} has the name now: stop, or subscribe to take it back"
                );
                return Err(Problem::new(Code::StaleSession, message));
            }
            _ => {}
        }
        self.last_call = self.now;
        if std::mem::take(&mut self.silent) {
            self.revivals += 1;
            self.reconsider_all_wants();
        }
        Ok(())
    }

    pub(super) fn suppress(&mut self, request: Roles) {
        self.set_suppressed(request.roles, true);
    }

    pub(super) fn revive(&mut self, request: Roles) {
        self.revivals += 1;
        self.changes += u64::from(request.roles.is_empty());
        self.revived.extend(request.roles.iter().map(|role| (role.clone(), self.revivals)));
        // Only roles that it can be offered in are kept, which bounds them.
        let subscribed = self.record.iter().flat_map(|record| &record.roles);
        let in_use: BTreeSet<_> =
            subscribed.chain(self.wants.values().map(|want| &want.shape.role)).collect();
        self.revived.retain(|role, _| in_use.contains(role));
        self.set_suppressed(request.roles, false);
    }

    fn set_suppressed(&mut self, roles: Vec<RoleName>, suppressed: bool) {
        let Some(record) = &mut self.record else { return };
        let before = (record.suppressed, record.exceptions.clone());
        if roles.is_empty() {
            (record.suppressed, record.exceptions) = (suppressed, BTreeSet::new());
        }
        let mut ignored = 0;
        for role in roles {
            if suppressed == record.suppressed {
                record.exceptions.remove(&role);
            } else if record.exceptions.len() < MAX_ROLE_SETTINGS {
                record.exceptions.insert(role);
            } else {
                ignored += 1;
            }
        }
        self.record_changed |= (before.0, &before.1) != (record.suppressed, &record.exceptions);
        if ignored > 0 {
            self.warn(
                Code::TooLarge,
                format!(
                    "{ignored} roles were ignored: at most {MAX_ROLE_SETTINGS} can be set apart"
                ),
            );
        }
        self.reconsider_all_wants();
    }

    /// Whether offers in this role are to be sought now.
    pub(super) fn seeks_offers(&self, role: &RoleName) -> bool {
        let willing = self
            .record
            .as_ref()
            .is_some_and(|record| record.removal.is_none() && !record.suppresses(role));
        let is_open = self.users.may_use(&self.id.user, role);
        willing && is_open && !self.silent && self.recovering_until.is_none()
    }

    pub(super) fn is_being_removed(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.removal.is_some())
    }

    pub(super) fn remove(&mut self, cause: &str) {
        let Some(record) = &mut self.record else { return };
        (record.removal, record.wants) = (Some(cause.to_owned()), None);
        self.record_changed = true;
        self.drop_demand_and_offers();
        self.tasks.ids().into_iter().for_each(|task| self.end_if_removed(&task));
        self.forget_if_removed();
    }

    pub(super) fn removal_order(&self) -> Option<KillOrder> {
        let cause = self.record.as_ref()?.removal.as_ref()?;
        Some(KillOrder {
            reason: Reason::FrameworkRemoved,
            message: format!("killed because {cause}"),
            grace: None,
        })
    }

    pub(super) fn forget_if_removed(&mut self) {
        if !self.is_being_removed() || !self.tasks.is_empty() {
            return;
        }
        // A framework's first proxy knows all its tasks, so no absent agent runs one.
        let skips_absent = !self.is_restored;
        if !self.recount.is_complete() {
            if skips_absent && !self.recount.skips_absent {
                self.recount.start_again(self.now, true);
            }
            return;
        }
        // An agent that missed the last acks would keep those statuses for ever.
        if std::mem::take(&mut self.tasks.closed_lately) || self.recount.found_any() {
            return self.recount.start_again(self.now, skips_absent);
        }
        self.send_notes();
        (self.record, self.record_changed) = (None, true);
    }

    pub(super) fn keep_session(&mut self) {
        if self.recovering_until.is_some_and(|until| self.now >= until) {
            self.end_recovery();
        }
        self.forget_if_removed();
        let Some(record) = self.record.as_ref().filter(|record| record.removal.is_none()) else {
            return;
        };
        let (silence, failover) = (self.now.since(self.last_call), record.failover_secs);
        if silence > failover.max(Seconds::new(1)) && !self.id.is_batch() {
            return self.remove(&format!(
                "its framework was silent for longer than its failover_secs, {failover}"
            ));
        }
        if silence >= SILENT_AFTER && !self.silent {
            self.silent = true;
            self.reconsider_all_wants();
        }
        if self.now >= self.last_event + HEARTBEAT_EVERY {
            self.emit(Event::Heartbeat(Empty::new()));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_released_want_with_an_image_loses_its_made_up_constraint() {
        let constraints = ["a==b", "tender.server==a release with images"];
        let want = json!({"id": "w", "image": "ubuntu", "resources": {"cpus": 1}, "constraints": constraints});
        let record = json!({
            "session": 1, "roles": ["ann"], "preemptible": false, "failover_secs": 60,
            "suppressed": false, "exceptions": [], "wants": [want], "removal": null, "term": 1,
        });
        let id = "ann.sweep".parse().unwrap();
        let proxy = Proxy::restore(id, 1, Time(2), from_value(record).unwrap());

        let own: Constraint = "a==b".parse().unwrap();
        let in_force = &proxy.wants.values().next().unwrap().shape.constraints;
        assert_eq!(*in_force, [own.clone(), Constraint::agent_runs_images()]);
        assert_eq!(proxy.record.unwrap().wants.unwrap()[0].constraints, [own]);
    }
}
