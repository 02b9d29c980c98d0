//! Changes to the settings of roles and of fair share.

use std::sync::Arc;

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};
use bus_schema::codec::read_body;
use bus_schema::internal::{RoleTable, ShardQuery};
use bus_schema::v1::{Code, FairShare, Problem, Reply, SetRole};
use bus_schema::{UserName, quote};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tender_runtime::{ReplyTo, Request};

use super::{ClusterApi, Sources, unavailable};
use crate::roles;

/// A misspelt kind in a limit would otherwise clear that limit.
fn read_strictly<T: DeserializeOwned>(body: &[u8]) -> Result<T, Problem> {
    let body = read_body(body)?;
    let Some(path) = body.unknown_fields.first() else { return Ok(body.value) };
    let message = format!("the field {} is unknown, so nothing was changed", quote(path));
    Err(Problem::new(Code::UnknownField, message))
}

impl ClusterApi {
    pub(super) fn set_role(
        &mut self,
        body: &[u8],
        to: ReplyTo,
        ctx: &mut Context<Self>,
    ) -> Result<(), Problem> {
        let (table, settings) = roles::set_role(&self.roles, read_strictly::<SetRole>(body)?)?;
        let guarantees = !settings.guarantee.is_empty();
        self.put_in_force(table, guarantees, (to, settings), ctx);
        Ok(())
    }

    pub(super) fn fair_share(
        &mut self,
        user: &UserName,
        users: &bus_schema::internal::Directory,
        request: &Request,
        ctx: &mut Context<Self>,
    ) -> Result<(), Problem> {
        let mut settings: FairShare = read_strictly(&request.payload)?;
        let Some(half_life) = settings.half_life_secs else {
            settings.half_life_secs = Some(self.roles.half_life());
            self.sources.server.bus.reply(&request.reply, &Reply::new(settings, Vec::new()));
            return Ok(());
        };
        users.require_admin(user, "change fair share")?;
        let table = roles::set_half_life(&self.roles, half_life)?;
        self.put_in_force(table, false, (request.reply.clone(), settings), ctx);
        Ok(())
    }

    /// Other requests wait meanwhile, so that no change is made to a table that is out of date.
    fn put_in_force(
        &mut self,
        table: RoleTable,
        checks_guarantees: bool,
        (to, answer): (ReplyTo, impl Serialize + 'static),
        ctx: &mut Context<Self>,
    ) {
        let sources = self.sources.clone();
        let storing = async move {
            let Sources { server, proxies, accounts } = &sources;
            if let Err(error) = server.store.put(RoleTable::KEY, &table).await {
                server.bus.refuse(&to, unavailable(error));
                return None;
            }
            let answers = server.ask_every_shard(&ShardQuery::AdoptRoles(table.clone())).await;
            let warning = |cause| {
                let message = format!("it is stored, but not yet in force everywhere: {cause}");
                Problem::new(Code::Unavailable, message)
            };
            let mut warnings: Vec<_> =
                answers.into_iter().filter_map(Result::err).map(warning).collect();
            let table = Arc::new(table);
            proxies.set_roles(table.clone());
            accounts.set_half_life(table.half_life());
            if checks_guarantees && let Ok((total, _)) = sources.role_usage().await {
                warnings.extend(roles::overpromise(&table, &total));
            }
            server.bus.reply(&to, &Reply::new(answer, warnings));
            Some(table)
        };
        ctx.wait(storing.into_actor(self).map(|stored, api, _| {
            stored.into_iter().for_each(|table| api.roles = table);
        }));
    }
}
