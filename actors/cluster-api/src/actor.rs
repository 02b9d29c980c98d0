//! Takes each request about the cluster, and gathers its answer from the shards and the proxies.

mod maintenance;
mod settings;
mod users;

use std::sync::Arc;

use actix::{Actor, AsyncContext, Context, Handler, WrapFuture};
use bus_schema::codec::read_body;
use bus_schema::internal::{Directory, Post, RoleTable, RoleUse, ShardAnswer, ShardQuery, ToShard};
use bus_schema::v1::{
    AgentRow, Code, Empty, Explanation, FrameworkRow, List, Operation, Page, Problem, Reply,
    RoleRow, Standing, TaskRow, Want, WhyFramework,
};
use bus_schema::{FrameworkId, Resources, RoleName, UserName, quote, subject};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tender_accounting::Accounts;
use tender_framework_proxy::{Proxies, Proxy};
use tender_runtime::throttle::Throttle;
use tender_runtime::{Request, ServerContext, Tick};

use crate::roles;

const PAGE: usize = 200;
/// Their rows list every GPU.
const AGENTS_PAGE: usize = 100;
/// Of one user's requests. Each may have every shard look at all its agents.
pub const MOST_OPEN: usize = 8;

pub struct ClusterApi {
    sources: Sources,
    roles: Arc<RoleTable>,
    users: Arc<Directory>,
    throttle: Throttle<UserName>,
}

#[derive(Clone)]
struct Sources {
    server: ServerContext,
    proxies: Proxies,
    accounts: Accounts,
}

fn unavailable(cause: impl std::fmt::Display) -> Problem {
    Problem::new(Code::Unavailable, format!("{cause}: try again in a few seconds"))
}

fn caller_of(request: &Request) -> Result<(UserName, &str), Problem> {
    subject::parse_caller(&request.subject)
        .map_err(|error| Problem::new(Code::BadRequest, error.to_string()))
}

fn bad_cursor(after: &str) -> Problem {
    Problem::new(Code::BadRequest, format!("{} is not the `next` of an earlier page", quote(after)))
}

fn cursor<T>(list: &List, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, Problem> {
    list.after.as_deref().map(|after| parse(after).ok_or_else(|| bad_cursor(after))).transpose()
}

/// The first `size` rows, each given with the cursor that follows it.
fn page<T>(rows: impl IntoIterator<Item = (String, T)>, size: usize) -> Page<T> {
    let (mut cursors, items): (Vec<String>, Vec<T>) = rows.into_iter().take(size).unzip();
    Page::new(items, cursors.pop().filter(|_| cursors.len() + 1 == size))
}

impl Sources {
    async fn whole_cluster(&self, query: &ShardQuery) -> Result<Vec<ShardAnswer>, Problem> {
        self.server
            .ask_every_shard(query)
            .await
            .into_iter()
            .collect::<Result<_, _>>()
            .map_err(unavailable)
    }

    async fn agents(self, list: List) -> Result<Page<AgentRow>, Problem> {
        let query = ShardQuery::Agents {
            after: cursor(&list, |after| after.parse().ok())?,
            limit: AGENTS_PAGE as u32,
        };
        let mut rows = Vec::new();
        for answer in self.whole_cluster(&query).await? {
            if let ShardAnswer::Agents(agents) = answer {
                rows.extend(agents);
            }
        }
        rows.sort_by(|a, b| a.name.cmp(&b.name));
        for trouble in self.proxies.troubles().await.map_err(unavailable)? {
            if let Ok(at) = rows.binary_search_by(|row| row.name.cmp(&trouble.agent)) {
                rows[at].trouble = Some(trouble.reason);
                rows[at].notices.push(trouble.message);
            }
        }
        Ok(page(rows.into_iter().map(|row| (row.name.to_string(), row)), AGENTS_PAGE))
    }

    async fn role_usage(&self) -> Result<(Resources, Vec<RoleUse>), Problem> {
        let (mut cluster, mut uses) = (Resources::default(), Vec::new());
        for answer in self.whole_cluster(&ShardQuery::RoleUsage).await? {
            if let ShardAnswer::RoleUsage { total, roles } = answer {
                cluster += &total;
                uses.extend(roles);
            }
        }
        Ok((cluster, uses))
    }

    async fn roles(self, table: Arc<RoleTable>, list: List) -> Result<Page<RoleRow>, Problem> {
        let after: Option<RoleName> = cursor(&list, |after| after.parse().ok())?;
        let (cluster, uses) = self.role_usage().await?;
        let past = self.accounts.past_use().await.map_err(unavailable)?;
        let rows = roles::rows(&table, &cluster, uses, &past)
            .into_iter()
            .filter(|(role, _)| Some(role) > after.as_ref());
        Ok(page(rows.map(|(role, row)| (role.to_string(), row)), PAGE))
    }

    async fn frameworks(self, list: List) -> Result<Page<FrameworkRow>, Problem> {
        let after: Option<FrameworkId> = cursor(&list, |after| after.parse().ok())?;
        let rows = self.proxies.frameworks(after, PAGE).await.map_err(unavailable)?;
        Ok(page(rows.into_iter().map(|(id, row)| (id.to_string(), row)), PAGE))
    }

    async fn tasks(self, list: List) -> Result<Page<TaskRow>, Problem> {
        let after = cursor(&list, |after| {
            let (framework, launch) = after.split_once('/')?;
            Some((framework.parse().ok()?, launch.parse().ok()?))
        })?;
        let rows = self.proxies.tasks(after, list.all, PAGE).await.map_err(unavailable)?;
        Ok(page(rows.into_iter().map(|(id, launch, row)| (format!("{id}/{launch}"), row)), PAGE))
    }

    async fn fit(
        self,
        user: UserName,
        users: Arc<Directory>,
        roles: Arc<RoleTable>,
        want: Want,
    ) -> Result<Standing, Problem> {
        want.role.iter().try_for_each(|role| users.require_role(&user, role))?;
        let query = Proxy::trial(&want, &users.default_role(&user), &roles)?;
        let answers = self.server.ask_every_shard(&query.query()).await;
        query.conclude(answers).wants.pop().ok_or_else(|| unavailable("the shards gave no answer"))
    }

    async fn why(self, caller: UserName, request: WhyFramework) -> Result<Explanation, Problem> {
        let mut named = self.proxies.ids().await.map_err(unavailable)?;
        named.retain(|id| id.name == request.framework);
        let user = request.user.clone().unwrap_or(caller);
        // With no user given, another's framework will do if it is the only one of that name.
        let only = request.user.is_none() && named.len() == 1;
        named.retain(|id| only || id.user == user);
        let message = format!(
            "user {user} has no framework named {}: `tender frameworks` lists them",
            request.framework
        );
        let id = named.pop().ok_or_else(|| Problem::new(Code::NotFound, message))?;
        let query = self.proxies.explain(id, request.wants).await.map_err(unavailable)?;
        let answers = self.server.ask_every_shard(&query.query()).await;
        Ok(query.conclude(answers))
    }
}

impl ClusterApi {
    pub fn new(
        server: ServerContext,
        proxies: Proxies,
        accounts: Accounts,
        roles: Arc<RoleTable>,
        users: Arc<Directory>,
    ) -> Self {
        Self {
            sources: Sources { server, proxies, accounts },
            roles,
            users,
            throttle: Throttle::default(),
        }
    }

    fn serve<
        Body: DeserializeOwned,
        Answer: Serialize,
        Work: Future<Output = Result<Answer, Problem>> + 'static,
    >(
        &mut self,
        request: &Request,
        ctx: &mut Context<Self>,
        work: impl FnOnce(Sources, Body) -> Work,
    ) -> Result<(), Problem> {
        let body = read_body(&request.payload)?;
        let warnings =
            body.unknown_fields.iter().map(|path| Problem::ignored_field(path)).collect();
        let (work, bus, to) = (
            work(self.sources.clone(), body.value),
            self.sources.server.bus.clone(),
            request.reply.clone(),
        );
        let answering =
            async move { bus.respond(&to, work.await.map(|answer| Reply::new(answer, warnings))) };
        ctx.spawn(answering.into_actor(self));
        Ok(())
    }

    fn dispatch(&mut self, request: &Request, ctx: &mut Context<Self>) -> Result<(), Problem> {
        let (user, operation) = caller_of(request)?;
        let table = self.roles.clone();
        let users = match request.is_from_a_job() {
            true => self.users.in_job_of(&user),
            false => self.users.clone(),
        };
        match Operation::from(operation) {
            Operation::Agents => self.serve(request, ctx, Sources::agents),
            Operation::Tasks => self.serve(request, ctx, Sources::tasks),
            Operation::Frameworks => self.serve(request, ctx, Sources::frameworks),
            Operation::Roles => {
                self.serve(request, ctx, |sources, list| sources.roles(table, list))
            }
            Operation::Fit => {
                self.serve(request, ctx, |sources, want| sources.fit(user, users, table, want))
            }
            Operation::Why => self.serve(request, ctx, |sources, why| sources.why(user, why)),
            Operation::SetRole => {
                users.require_admin(&user, "change roles")?;
                self.set_role(&request.payload, request.reply.clone(), ctx)
            }
            Operation::FairShare => self.fair_share(&user, &users, request, ctx),
            Operation::WhoAmI => {
                self.serve(request, ctx, |_, _: Empty| async move { Ok(users.identity(&user)) })
            }
            Operation::Users => {
                users.require_admin(&user, "list users")?;
                self.serve(request, ctx, |_, list| async move { users::rows(&users, &list) })
            }
            action @ (Operation::Drain | Operation::Undrain | Operation::Forget) => {
                users.require_admin(&user, &format!("{action} agents"))?;
                self.serve(request, ctx, |sources, body| sources.maintain(user, action, body))
            }
            Operation::SetUser => {
                users.require_admin(&user, "add or change users")?;
                self.set_user(&user, request, ctx)
            }
            Operation::RemoveUser => {
                users.require_admin(&user, "remove users")?;
                self.remove_user(&user, request, ctx)
            }
            _ => {
                let message = format!(
                    "{} is not a request: use one of {}",
                    quote(operation),
                    Operation::KNOWN.join(", ")
                );
                Err(Problem::new(Code::UnknownVerb, message))
            }
        }
    }
}

impl Actor for ClusterApi {
    type Context = Context<Self>;
}

impl Handler<Request> for ClusterApi {
    type Result = ();

    fn handle(&mut self, mut request: Request, ctx: &mut Context<Self>) {
        let screened = request.screen(&self.users);
        let ServerContext { bus, clock, .. } = &self.sources.server;
        if self.throttle.lets_through(clock.now(), &request, bus)
            && let Err(problem) = screened.and_then(|()| self.dispatch(&request, ctx))
        {
            self.sources.server.bus.refuse(&request.reply, problem);
        }
    }
}

impl Handler<Tick> for ClusterApi {
    type Result = ();

    fn handle(&mut self, _: Tick, ctx: &mut Context<Self>) {
        self.repeat_users(ctx);
        if self.roles.revision > 0 {
            self.sources
                .server
                .bus
                .post(Post::AllShards(ToShard::Roles(RoleTable::clone(&self.roles))));
        }
    }
}
