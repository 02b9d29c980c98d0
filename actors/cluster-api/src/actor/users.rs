//! Requests about users. The cluster API is the one writer of the directory, and keeps everyone told of it.

use std::sync::Arc;

use actix::{ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use bus_schema::codec::read_body;
use bus_schema::internal::{
    AGENTS_DIRECTORY, DIRECTORY, Directory, directory_subject, sending_agent,
};
use bus_schema::v1::{Code, Empty, List, Page, Problem, RemoveUser, SetUser, UserRow};
use bus_schema::{UserName, quote};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tender_runtime::{Inbound, ReplyTo, Request};
use tracing::{debug, info};

use super::{ClusterApi, cursor, page, unavailable};

/// A row may list hundreds of roles, but the whole directory fits one message.
const PAGE: usize = 100;

pub fn rows(users: &Directory, list: &List) -> Result<Page<UserRow>, Problem> {
    let after: Option<UserName> = cursor(list, |after| after.parse().ok())?;
    let names = users.users.keys().filter(|name| Some(*name) > after.as_ref());
    Ok(page(names.map(|name| (name.to_string(), users.row(name))), PAGE))
}

/// A misspelt field must not leave someone with rights that were to be taken away.
fn read_strictly<T: DeserializeOwned>(request: &Request) -> Result<T, Problem> {
    let body = read_body::<T>(&request.payload)?;
    let Some(path) = body.unknown_fields.first() else { return Ok(body.value) };
    let message = format!("the field {} is unknown, so nothing was changed", quote(path));
    Err(Problem::new(Code::UnknownField, message))
}

impl ClusterApi {
    pub(super) fn set_user(
        &mut self,
        caller: &UserName,
        request: &Request,
        ctx: &mut Context<Self>,
    ) -> Result<(), Problem> {
        let change: SetUser = read_strictly(request)?;
        let name = change.name.clone();
        let next = self.users.with_user(change, self.sources.server.clock.now())?;
        let row = next.row(&name);
        info!(%caller, ?row, "setting a user");
        self.store_users(next, request.reply.clone(), row, ctx);
        Ok(())
    }

    pub(super) fn remove_user(
        &mut self,
        caller: &UserName,
        request: &Request,
        ctx: &mut Context<Self>,
    ) -> Result<(), Problem> {
        let RemoveUser { name, .. } = read_strictly(request)?;
        let next = self.users.without_user(&name, self.sources.server.clock.now())?;
        info!(%caller, user = %name, "removing a user");
        self.store_users(next, request.reply.clone(), Empty::new(), ctx);
        Ok(())
    }

    /// Other requests wait meanwhile, so that no change is made to a directory that is out of date.
    fn store_users(
        &self,
        next: Directory,
        to: ReplyTo,
        answer: impl Serialize + 'static,
        ctx: &mut Context<Self>,
    ) {
        let store = self.sources.server.store.clone();
        let storing = async move { store.put(Directory::KEY, &next).await.map(|()| next) };
        ctx.wait(storing.into_actor(self).map(move |stored, api, _| {
            let outcome = stored.map(|next| api.adopt_users(next)).map_err(unavailable);
            api.sources.server.bus.respond(&to, outcome.map(|()| answer));
        }));
    }

    fn adopt_users(&mut self, users: Directory) {
        if users.revision > self.users.revision {
            self.users = Arc::new(users);
            self.sources.proxies.set_users(self.users.clone());
            self.announce_users();
        }
    }

    fn announce_users(&self) {
        let bus = &self.sources.server.bus;
        bus.publish(DIRECTORY.into(), &*self.users);
        bus.publish(AGENTS_DIRECTORY.into(), &self.users.for_agents());
    }

    /// For whoever missed the last change, and for a directory that another server has just begun.
    pub(super) fn repeat_users(&self, ctx: &mut Context<Self>) {
        self.announce_users();
        let store = self.sources.server.store.clone();
        let reading = async move { store.get(Directory::KEY).await };
        ctx.spawn(reading.into_actor(self).map(|stored, api, _| match stored {
            Ok(stored) => api.adopt_users(stored.unwrap_or_default()),
            Err(error) => debug!(%error, "the users will be read again later"),
        }));
    }
}

/// An agent has started, and asks for the directory.
impl Handler<Inbound<Empty>> for ClusterApi {
    type Result = ();

    fn handle(&mut self, ask: Inbound<Empty>, _: &mut Context<Self>) {
        if let Some(agent) = sending_agent(&ask.subject).and_then(|name| name.parse().ok()) {
            self.sources.server.bus.publish(directory_subject(&agent), &self.users.for_agents());
        }
    }
}
