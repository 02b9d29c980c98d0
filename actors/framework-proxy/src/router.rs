//! Starts a proxy for each framework, and passes each message to the one that it is for.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use actix::{Actor, Addr, AsyncContext, Context, Handler, Message, MessageResult};
use bus_schema::internal::{Directory, Epoch, PROXIES, RoleTable, ToProxy, parse_proxy_subject};
use bus_schema::limits::MAX_FRAMEWORKS_PER_USER;
use bus_schema::v1::{Code, Problem, Verb};
use bus_schema::{FrameworkId, ParseError, UserName, subject};
use tender_accounting::Accounts;
use tender_runtime::throttle::Throttle;
use tender_runtime::{
    Inbound, InboundBatch, Request, RuntimeError, ServerContext, Service, StepDown,
};
use tokio::sync::Semaphore;
use tracing::{debug, warn};

use crate::actor::{Mail, ProxyActor, RECORD_PREFIX, Vacant};
use crate::call_queue::CallQueue;
use crate::intake::Intake;
use crate::{Input, Proxies, Proxy, Record};

const REFUSALS_OF_A_FLOOD: usize = 100;
/// Enough to keep the bus busy.
const COUNTS_AT_ONCE: usize = 8;
const REMEMBERED_SESSIONS: usize = 4096;

struct Route {
    proxy: Addr<ProxyActor>,
    call_queue: CallQueue,
    calls: u64,
}

pub struct ProxyRouter {
    server: ServerContext,
    accounts: Accounts,
    epoch: Epoch,
    step_down: StepDown,
    routes: BTreeMap<FrameworkId, Route>,
    counts: BTreeMap<UserName, usize>,
    throttle: Throttle<FrameworkId>,
    roles: Arc<RoleTable>,
    users: Arc<Directory>,
    /// The last sessions of frameworks that were torn down lately, oldest first.
    retired: VecDeque<(FrameworkId, u64)>,
}

/// Runs every framework's proxy for as long as the service lives.
pub async fn start(
    service: &mut Service,
    server: ServerContext,
    epoch: Epoch,
    (roles, users): (Arc<RoleTable>, Arc<Directory>),
    accounts: Accounts,
) -> Result<Proxies, RuntimeError> {
    let records: BTreeMap<String, Record> = server.store.list(RECORD_PREFIX).await?;
    let (context, bus) = (Context::new(), server.bus.clone());
    let address = context.address();
    // First, so that the answers to what the restored proxies ask of agents are heard.
    service.pump_batches::<ToProxy>(&bus, PROXIES, address.clone().recipient()).await?;
    let (intake, step_down) =
        (Intake::open(bus.clone(), address.clone()).await?, service.step_down());
    service.spawn(async move {
        if let Err(error) = intake.run().await {
            step_down.because(error);
        }
    });

    let mut router = ProxyRouter {
        epoch,
        step_down: service.step_down(),
        server: server.clone(),
        accounts,
        routes: BTreeMap::new(),
        counts: BTreeMap::new(),
        throttle: Throttle::default(),
        roles,
        users,
        retired: VecDeque::new(),
    };
    let line = Arc::new(Semaphore::new(COUNTS_AT_ONCE));
    for (key, record) in records {
        match key.parse::<FrameworkId>() {
            Ok(id) => {
                let core = Proxy::restore(id.clone(), server.shards, server.clock.now(), record);
                // Every user's jobs wait for batch.
                let line = (!id.is_batch()).then(|| line.clone());
                router.add(id, core, line, &address);
            }
            Err(error) => warn!(key, %error, "ignored a stored framework"),
        }
    }
    context.run(router);
    Ok(Proxies(address))
}

impl ProxyRouter {
    fn add(
        &mut self,
        id: FrameworkId,
        core: Proxy,
        line: Option<Arc<Semaphore>>,
        router: &Addr<ProxyRouter>,
    ) {
        let core = if line.is_some() { core.in_line() } else { core }.under_lease(self.epoch);
        *self.counts.entry(id.user.clone()).or_default() += 1;
        let mut proxy = ProxyActor::new(
            id.clone(),
            core,
            self.server.clone(),
            self.accounts.clone(),
            self.step_down.clone(),
            router.downgrade().recipient(),
        );
        proxy.line = line;
        let proxy = proxy.start();
        let settings = vec![Input::Roles(self.roles.clone()), Input::Users(self.users.clone())];
        proxy.do_send(Mail::Inputs(settings));
        self.routes.insert(id, Route { call_queue: CallQueue::to(proxy.clone()), proxy, calls: 0 });
    }

    fn tell_all(&self, input: impl Fn() -> Input) {
        self.routes.values().for_each(|route| route.proxy.do_send(Mail::Inputs(vec![input()])));
    }

    /// Tells whose call it was, if it is refused.
    fn take_call(&mut self, mut request: Request, ctx: &mut Context<Self>) -> Option<FrameworkId> {
        let screened = request.screen(&self.users);
        let (reply, now) = (request.reply.clone(), self.server.clock.now());
        let unreadable = |error: ParseError| Problem::new(Code::BadRequest, error.to_string());
        let call = subject::parse_call(&request.subject).map_err(unreadable);
        let (id, verb) = call.map_err(|problem| self.server.bus.refuse(&reply, problem)).ok()?;
        let admitted = match id.is_batch() {
            // It speaks for every user's jobs.
            true => screened,
            false => self.throttle.admit(now, &id, request.payload.len()).and(screened),
        };
        let problem = admitted.and_then(|()| self.route_call(&id, verb, request, ctx)).err()?;
        if reply.is_awaited() && self.throttle.may_refuse(now, &id, &problem) {
            self.server.bus.refuse(&reply, problem);
        }
        Some(id)
    }

    fn route_call(
        &mut self,
        id: &FrameworkId,
        verb: Verb,
        request: Request,
        ctx: &mut Context<Self>,
    ) -> Result<(), Problem> {
        Proxy::screen(&verb, &request.payload)?;
        if verb == Verb::Subscribe && !self.routes.contains_key(id) {
            if self.counts.get(&id.user).is_some_and(|&count| count >= MAX_FRAMEWORKS_PER_USER) {
                let message = format!(
                    "user {} has {MAX_FRAMEWORKS_PER_USER} frameworks already: tear some down",
                    id.user
                );
                return Err(Problem::new(Code::TooLarge, message));
            }
            let mut core = Proxy::new(id.clone(), self.server.shards, self.server.clock.now());
            core.follow(
                self.retired
                    .iter()
                    .rfind(|(retired, _)| retired == id)
                    .map_or(0, |&(_, session)| session),
            );
            self.add(id.clone(), core, None, &ctx.address());
        }
        let route = self.routes.get_mut(id).ok_or_else(|| Proxy::not_subscribed(id))?;
        route.call_queue.join(verb, request)?;
        route.calls += 1;
        Ok(())
    }
}

impl Actor for ProxyRouter {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.routes.values().for_each(|route| route.proxy.do_send(Mail::Stop));
    }
}

/// Oldest first. The answer names a framework of which many were refused.
pub struct Calls(pub Vec<Request>);

impl Message for Calls {
    type Result = Option<FrameworkId>;
}

impl Handler<Calls> for ProxyRouter {
    type Result = Option<FrameworkId>;

    fn handle(&mut self, Calls(requests): Calls, ctx: &mut Context<Self>) -> Self::Result {
        let mut refusals = BTreeMap::new();
        for refused in requests.into_iter().filter_map(|request| self.take_call(request, ctx)) {
            *refusals.entry(refused).or_insert(0) += 1;
        }
        let worst = refusals.into_iter().max_by_key(|&(_, count)| count);
        worst.filter(|(id, count)| *count >= REFUSALS_OF_A_FLOOD && !id.is_batch()).map(|it| it.0)
    }
}

impl Handler<InboundBatch<ToProxy>> for ProxyRouter {
    type Result = ();

    fn handle(&mut self, InboundBatch(heap): InboundBatch<ToProxy>, _: &mut Context<Self>) {
        let mut sorted: BTreeMap<FrameworkId, Vec<Input>> = BTreeMap::new();
        for (id, input) in heap.into_iter().filter_map(addressed) {
            sorted.entry(id).or_default().push(input);
        }
        for (framework, inputs) in sorted {
            // Agents keep what no proxy acknowledges, so one that subscribes later still gets it.
            let Some(route) = self.routes.get(&framework) else {
                debug!(%framework, "no framework of that name is subscribed");
                continue;
            };
            if let Err(error) = route.proxy.try_send(Mail::Inputs(inputs)) {
                warn!(%framework, %error, "its proxy is behind, and has missed messages");
            }
        }
    }
}

fn addressed(Inbound { subject, message }: Inbound<ToProxy>) -> Option<(FrameworkId, Input)> {
    let addressed = parse_proxy_subject(&subject).zip(Some(Input::Message(message)));
    if addressed.is_none() {
        warn!(%subject, "ignored a message whose subject holds a name that is not valid");
    }
    addressed
}

impl Handler<Vacant> for ProxyRouter {
    type Result = ();

    fn handle(&mut self, Vacant { id, calls, last_session }: Vacant, _: &mut Context<Self>) {
        if self.routes.get(&id).is_some_and(|route| route.calls == calls)
            && let Some(route) = self.routes.remove(&id)
        {
            route.proxy.do_send(Mail::Stop);
            self.retired.push_back((id.clone(), last_session));
            if self.retired.len() > REMEMBERED_SESSIONS {
                self.retired.pop_front();
            }
            self.counts.entry(id.user).and_modify(|count| *count -= 1);
            self.counts.retain(|_, count| *count > 0);
        }
    }
}

pub struct NewRoles(pub Arc<RoleTable>);

impl Message for NewRoles {
    type Result = ();
}

impl Handler<NewRoles> for ProxyRouter {
    type Result = ();

    fn handle(&mut self, NewRoles(roles): NewRoles, _: &mut Context<Self>) {
        self.tell_all(|| Input::Roles(roles.clone()));
        self.roles = roles;
    }
}

pub struct NewUsers(pub Arc<Directory>);

impl Message for NewUsers {
    type Result = ();
}

impl Handler<NewUsers> for ProxyRouter {
    type Result = ();

    fn handle(&mut self, NewUsers(users): NewUsers, _: &mut Context<Self>) {
        self.tell_all(|| Input::Users(users.clone()));
        self.users = users;
    }
}

/// Asks for the proxies from this one on, by name.
pub struct ListProxies {
    pub from: Option<FrameworkId>,
}

impl Message for ListProxies {
    type Result = Vec<(FrameworkId, Addr<ProxyActor>)>;
}

impl Handler<ListProxies> for ProxyRouter {
    type Result = MessageResult<ListProxies>;

    fn handle(&mut self, ListProxies { from }: ListProxies, _: &mut Context<Self>) -> Self::Result {
        let routes = self.routes.iter().skip_while(|(id, _)| Some(*id) < from.as_ref());
        MessageResult(routes.map(|(id, route)| (id.clone(), route.proxy.clone())).collect())
    }
}

pub struct FindProxy(pub FrameworkId);

impl Message for FindProxy {
    type Result = Option<Addr<ProxyActor>>;
}

impl Handler<FindProxy> for ProxyRouter {
    type Result = Option<Addr<ProxyActor>>;

    fn handle(&mut self, FindProxy(id): FindProxy, _: &mut Context<Self>) -> Self::Result {
        self.routes.get(&id).map(|route| route.proxy.clone())
    }
}
