//! What the framework's user may do, and which agent may speak of its tasks.

use std::sync::Arc;

use bus_schema::AgentName;
use bus_schema::internal::{Directory, LaunchId};
use bus_schema::v1::{Code, Problem, RescindReason, Want};

use super::Proxy;

impl Proxy {
    pub(super) fn adopt_users(&mut self, users: Arc<Directory>) {
        self.users = users;
        if self.users.removed.contains(&self.id.user) && !self.is_being_removed() {
            return self.remove("its user was removed");
        }
        let closed = self
            .offers
            .iter()
            .filter(|(_, held)| !self.users.may_use(&self.id.user, &held.grant.offer.role));
        self.give_back(closed.map(|(&id, _)| id).collect(), RescindReason::DemandChanged, false);
        self.reconsider_all_wants();
    }

    pub(super) fn check_rights(&self, want: &Want) -> Result<(), Problem> {
        if want.user.as_ref().is_some_and(|user| *user != self.id.user && !self.id.is_batch()) {
            let message = format!("user {} may not want resources for another", self.id.user);
            return Err(Problem::new(Code::NotPermitted, message));
        }
        want.role.as_ref().map_or(Ok(()), |role| self.users.require_role(&self.id.user, role))
    }

    /// An agent has no say about a launch that is known to be on another.
    pub(super) fn may_report(&self, agent: &AgentName, launch: LaunchId) -> bool {
        let task = self.tasks.of_launch(launch);
        task.and_then(|task| self.tasks.get(&task)).is_none_or(|entry| entry.agent == *agent)
    }
}
