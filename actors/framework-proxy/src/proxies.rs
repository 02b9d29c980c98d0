//! What the cluster API may ask of the proxies, and tell them.

use std::sync::Arc;

use actix::{Addr, MailboxError};
use bus_schema::internal::{Directory, LaunchId, RoleTable};
use bus_schema::v1::{FrameworkRow, TaskRow, Trouble};
use bus_schema::{FrameworkId, WantId};

use crate::ExplainQuery;
use crate::actor::{BeginExplanation, Describe, ListTasks, ListTroubles};
use crate::router::{FindProxy, ListProxies, NewRoles, NewUsers, ProxyRouter};

#[derive(Clone)]
pub struct Proxies(pub(crate) Addr<ProxyRouter>);

impl Proxies {
    pub fn set_roles(&self, roles: Arc<RoleTable>) {
        self.0.do_send(NewRoles(roles));
    }

    pub fn set_users(&self, users: Arc<Directory>) {
        self.0.do_send(NewUsers(users));
    }

    pub async fn ids(&self) -> Result<Vec<FrameworkId>, MailboxError> {
        Ok(self.0.send(ListProxies { from: None }).await?.into_iter().map(|(id, _)| id).collect())
    }

    /// What batch has to say of agents.
    pub async fn troubles(&self) -> Result<Vec<Trouble>, MailboxError> {
        match self.0.send(FindProxy(FrameworkId::batch())).await? {
            Some(batch) => batch.send(ListTroubles).await,
            None => Ok(Vec::new()),
        }
    }

    /// No wants means all.
    pub async fn explain(
        &self,
        id: FrameworkId,
        wants: Vec<WantId>,
    ) -> Result<ExplainQuery, MailboxError> {
        let proxy = self.0.send(FindProxy(id)).await?.ok_or(MailboxError::Closed)?;
        proxy.send(BeginExplanation(wants)).await
    }

    /// The first so many by name, after this one.
    pub async fn frameworks(
        &self,
        after: Option<FrameworkId>,
        most: usize,
    ) -> Result<Vec<(FrameworkId, FrameworkRow)>, MailboxError> {
        let mut rows = Vec::new();
        for (id, proxy) in self.0.send(ListProxies { from: after.clone() }).await? {
            // A proxy that has stopped since has no framework to list.
            if rows.len() < most
                && after.as_ref() != Some(&id)
                && let Ok(Some(row)) = proxy.send(Describe).await
            {
                rows.push((id, row));
            }
        }
        Ok(rows)
    }

    /// The first so many by framework and launch, after this one.
    pub async fn tasks(
        &self,
        after: Option<(FrameworkId, LaunchId)>,
        ended_too: bool,
        most: usize,
    ) -> Result<Vec<(FrameworkId, LaunchId, TaskRow)>, MailboxError> {
        let (from, last_launch) = after.unzip();
        let mut rows = Vec::new();
        for (id, proxy) in self.0.send(ListProxies { from: from.clone() }).await? {
            let after = last_launch.filter(|_| from.as_ref() == Some(&id));
            let limit = most - rows.len();
            if limit > 0
                && let Ok(tasks) = proxy.send(ListTasks { after, ended_too, limit }).await
            {
                rows.extend(tasks.into_iter().map(|(launch, row)| (id.clone(), launch, row)));
            }
        }
        Ok(rows)
    }
}
