//! A framework's session and its stored record: subscribing, suppression, silence and removal.

mod record;

use std::collections::BTreeSet;

use bus_schema::internal::timing::FRAMEWORK_SILENT_AFTER;
use bus_schema::internal::{KillOrder, Time};
use bus_schema::limits::{MAX_ROLE_SETTINGS, MAX_ROLES_PER_FRAMEWORK};
use bus_schema::v1::{Code, DEFAULT_FAILOVER, Problem, Reason, Subscribe, Want};
use bus_schema::{Constraint, FrameworkId, RoleName, Seconds, quote};

pub use record::{Record, StoredKill};

use super::context::{Context, Outbox};

pub struct Session {
    /// `None` before its first `subscribe` and after it is forgotten.
    record: Option<Record>,
    record_changed: bool,
    /// Outlives the record, so that no session number comes twice.
    last_number: u64,
    /// Rises with each session and each life of the proxy.
    term: u64,
    /// It marks the launches that this proxy accepts.
    first_term: u64,
    is_restored: bool,
    last_call: Time,
    /// Offers have stopped because of its silence.
    is_silent: bool,
}

pub fn not_subscribed(id: &FrameworkId) -> Problem {
    let message = format!("framework {id} is not subscribed: call `subscribe` first");
    Problem::new(Code::NotSubscribed, message)
}

/// The roles that a new session is to have, if its user may use them.
pub fn roles_of(ctx: &Context, request: &Subscribe) -> Result<Vec<RoleName>, Problem> {
    if request.roles.len() > MAX_ROLES_PER_FRAMEWORK {
        let count = request.roles.len();
        let message = format!("it names {count} roles and may name {MAX_ROLES_PER_FRAMEWORK}");
        return Err(Problem::new(Code::TooLarge, message));
    }
    let mut seen = BTreeSet::new();
    let mut roles: Vec<_> =
        request.roles.iter().filter(|&role| seen.insert(role)).cloned().collect();
    if roles.is_empty() {
        roles.push(ctx.users.default_role(&ctx.id.user));
    }
    roles.iter().try_for_each(|role| ctx.users.require_role(&ctx.id.user, role))?;
    Ok(roles)
}

impl Session {
    pub fn new(now: Time) -> Self {
        Self {
            record: None,
            record_changed: false,
            last_number: 0,
            term: 0,
            first_term: now.0,
            is_restored: false,
            last_call: now,
            is_silent: false,
        }
    }

    pub fn restore(&mut self, now: Time, mut record: Record) {
        record.term = now.0.max(record.term.saturating_add(1));
        for want in record.wants.iter_mut().flatten().filter(|want| want.image.is_some()) {
            Constraint::strip_stored_image_guard(&mut want.constraints);
        }
        self.term = record.term;
        self.first_term = record.term;
        self.is_restored = true;
        self.record = Some(record);
        self.record_changed = true;
    }

    pub fn follow(&mut self, last_number: u64) {
        self.last_number = last_number;
    }

    pub fn record(&self) -> Option<&Record> {
        self.record.as_ref()
    }

    /// The record, once after each change.
    pub fn take_change(&mut self) -> Option<Option<Record>> {
        std::mem::take(&mut self.record_changed).then(|| self.record.clone())
    }

    /// The answer to a repeated call must wait for the store too, which may not have the first yet.
    pub fn store_again(&mut self) {
        self.record_changed = true;
    }

    pub fn last_number(&self) -> u64 {
        self.last_number
    }

    pub fn term(&self) -> u64 {
        self.term
    }

    pub fn first_term(&self) -> u64 {
        self.first_term
    }

    pub fn next_term(&mut self, now: Time) {
        self.term = now.0.max(self.term + 1);
    }

    /// Whether an earlier proxy has served this framework.
    pub fn is_restored(&self) -> bool {
        self.is_restored
    }

    /// Returns the new session's number. Only the open kills outlast the last session.
    pub fn begin(&mut self, now: Time, request: &Subscribe, roles: Vec<RoleName>) -> u64 {
        let kills = self.record.take().map(|record| record.kills).unwrap_or_default();
        self.last_number += 1;
        self.record = Some(Record {
            session: self.last_number,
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
        self.record_changed = true;
        self.last_call = now;
        self.is_silent = false;
        self.last_number
    }

    /// Lets a call through as a sign of life, if it comes from the current session. Tells whether the
    /// framework had fallen silent.
    pub fn admit_call(&mut self, ctx: &Context, claimed: Option<&str>) -> Result<bool, Problem> {
        let record = self.record.as_ref().filter(|record| record.removal.is_none());
        let current = record.ok_or_else(|| not_subscribed(&ctx.id))?.session;
        if let Some(text) = claimed {
            let Ok(claimed) = text.trim().parse::<u64>() else {
                let message = format!("the Tender-Session header {} is not a number", quote(text));
                return Err(Problem::new(Code::BadRequest, message));
            };
            if claimed != current {
                let message = format!(
                    "session {claimed} is over and {current} has the name now: stop, or subscribe \
                     to take it back"
                );
                return Err(Problem::new(Code::StaleSession, message));
            }
        }
        self.last_call = ctx.now;
        Ok(std::mem::take(&mut self.is_silent))
    }

    /// Tells whether these differ from the last wants.
    pub fn declare(&mut self, wants: Vec<Want>) -> bool {
        let Some(record) = self.record.as_mut().filter(|it| it.wants.as_ref() != Some(&wants))
        else {
            return false;
        };
        record.wants = Some(wants);
        self.record_changed = true;
        true
    }

    /// `change` tells whether what it has done must be stored.
    pub fn change_kills(&mut self, change: impl FnOnce(&mut Vec<StoredKill>) -> bool) {
        if let Some(record) = &mut self.record {
            self.record_changed |= change(&mut record.kills);
        }
    }

    /// No roles means all.
    pub fn set_suppressed(&mut self, roles: Vec<RoleName>, suppressed: bool, out: &mut Outbox) {
        let Some(record) = &mut self.record else { return };
        let before = (record.suppressed, record.exceptions.clone());
        if roles.is_empty() {
            record.suppressed = suppressed;
            record.exceptions.clear();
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
            let message = format!(
                "{ignored} roles were ignored: at most {MAX_ROLE_SETTINGS} can be set apart"
            );
            out.warn(Code::TooLarge, message);
        }
    }

    /// Whether the framework wants offers in this role, and may have them.
    pub fn is_willing(&self, ctx: &Context, role: &RoleName) -> bool {
        let is_asking = |record: &Record| record.removal.is_none() && !record.suppresses(role);
        self.record().is_some_and(is_asking)
            && ctx.users.may_use(&ctx.id.user, role)
            && !self.is_silent
    }

    /// The proxy could not have heard the framework for so long.
    pub fn excuse(&mut self, span: Seconds) {
        self.last_call = self.last_call + span;
    }

    /// For how long it has made no call, if offers have stopped for that.
    pub fn silence(&self, now: Time) -> Option<Seconds> {
        self.is_silent.then(|| now.since(self.last_call))
    }

    /// Tells once that offers must stop.
    pub fn falls_silent(&mut self, now: Time) -> bool {
        let falls = !self.is_silent && now.since(self.last_call) >= FRAMEWORK_SILENT_AFTER;
        self.is_silent |= falls;
        falls
    }

    /// Its `failover_secs`, if it has been silent for longer.
    pub fn has_outlasted_failover(&self, ctx: &Context) -> Option<Seconds> {
        let failover = self.record()?.failover_secs;
        let is_over = ctx.now.since(self.last_call) > failover.max(Seconds::new(1));
        (is_over && !ctx.id.is_batch()).then_some(failover)
    }

    pub fn begin_removal(&mut self, cause: &str) {
        let Some(record) = &mut self.record else { return };
        record.removal = Some(cause.to_owned());
        record.wants = None;
        self.record_changed = true;
    }

    pub fn is_being_removed(&self) -> bool {
        self.record().is_some_and(|record| record.removal.is_some())
    }

    pub fn removal_order(&self) -> Option<KillOrder> {
        let message = format!("killed because {}", self.record()?.removal.as_ref()?);
        Some(KillOrder { reason: Reason::FrameworkRemoved, message, grace: None })
    }

    pub fn forget(&mut self) {
        self.record = None;
        self.record_changed = true;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::Proxy;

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
        let (_, plan) = proxy.demand.plans().next().unwrap();
        assert_eq!(plan.shape.constraints, [own.clone(), Constraint::agent_runs_images()]);
        assert_eq!(proxy.session.record.unwrap().wants.unwrap()[0].constraints, [own]);
    }
}
