//! What a scheduler asks.

use bus_schema::v1::Secret;
use bus_schema::{Seconds, quote};
use serde::Deserialize;
use serde_json::Value;

use super::lenient::{Credential, Id, KillPolicy, List, Number, drop_nulls, read};
use super::task::Launch;
use super::unsupported;
use crate::names::ANY_ROLE;

#[derive(Debug)]
pub enum Request {
    Subscribe(Subscribe),
    Call { framework: Option<String>, call: Call },
}

#[derive(Debug)]
pub struct Subscribe {
    pub id: Option<String>,
    pub name: String,
    pub roles: Vec<String>,
    pub suppressed_roles: Vec<String>,
    pub failover_timeout: Seconds,
    pub partition_aware: bool,
    pub login: Option<Login>,
}

#[derive(Debug)]
pub struct Login {
    pub user: String,
    pub password: Secret,
}

#[derive(Debug)]
pub enum Call {
    /// With no launches it is a decline.
    Accept {
        offers: Vec<String>,
        launches: Vec<Launch>,
        refuse: Option<Seconds>,
    },
    Acknowledge {
        task: String,
        uuid: String,
    },
    Kill {
        task: String,
        grace: Option<Seconds>,
    },
    /// In these three, empty means all.
    Reconcile(Vec<String>),
    Suppress(Vec<String>),
    Revive(Vec<String>),
    Teardown,
    /// A hint, which Mesos' own allocator ignores too.
    Request,
}

#[derive(Deserialize)]
struct RawCall {
    #[serde(rename = "type")]
    kind: String,
    framework_id: Option<Id>,
    subscribe: Option<RawSubscribe>,
    accept: Option<RawAccept>,
    decline: Option<RawAccept>,
    acknowledge: Option<RawAcknowledge>,
    kill: Option<RawKill>,
    shutdown: Option<RawShutdown>,
    reconcile: Option<RawReconcile>,
    #[serde(default)]
    suppress: RawRoles,
    #[serde(default)]
    revive: RawRoles,
}

#[derive(Deserialize)]
struct RawSubscribe {
    framework_info: FrameworkInfo,
    #[serde(default)]
    suppressed_roles: List<String>,
    #[serde(default)]
    credentials: List<Credential>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FrameworkInfo {
    id: Option<Id>,
    name: String,
    role: Option<String>,
    roles: List<String>,
    failover_timeout: Number,
    capabilities: List<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawAccept {
    offer_ids: List<Id>,
    operations: List<Operation>,
    filters: Filters,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Filters {
    refuse_seconds: Option<Number>,
}

#[derive(Deserialize)]
struct Operation {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    launch: Tasks,
    launch_group: Option<Group>,
}

#[derive(Deserialize)]
struct Group {
    task_group: Tasks,
}

/// Left unread, so that a bad task refuses only itself.
#[derive(Default, Deserialize)]
struct Tasks {
    #[serde(default, alias = "tasks")]
    task_infos: List<Value>,
}

#[derive(Deserialize)]
struct RawAcknowledge {
    task_id: Id,
    uuid: String,
}

#[derive(Deserialize)]
struct RawKill {
    task_id: Id,
    #[serde(default)]
    kill_policy: KillPolicy,
}

#[derive(Deserialize)]
struct RawShutdown {
    executor_id: Id,
}

#[derive(Deserialize)]
struct RawReconcile {
    #[serde(default)]
    tasks: List<NamedTask>,
}

#[derive(Deserialize)]
struct NamedTask {
    task_id: Id,
}

#[derive(Default, Deserialize)]
struct RawRoles {
    #[serde(default, alias = "role")]
    roles: List<String>,
}

impl Request {
    /// The error may quote the body, so it is for the caller and not for a log.
    pub fn read(body: &[u8]) -> Result<Self, String> {
        let mut value: Value =
            serde_json::from_slice(body).map_err(|it| format!("the body is not JSON: {it}"))?;
        drop_nulls(&mut value);
        let raw: RawCall = read(value).map_err(|it| format!("the call is not valid: {it}"))?;
        let framework = raw.framework_id.map(|id| id.value).filter(|id| !id.is_empty());
        let lacks = || format!("a {} call needs the field `{}`", raw.kind, raw.kind.to_lowercase());
        let call = match raw.kind.as_str() {
            "SUBSCRIBE" => {
                return raw.subscribe.ok_or_else(lacks)?.check(framework).map(Self::Subscribe);
            }
            "ACCEPT" => raw.accept.ok_or_else(lacks)?.check()?,
            "DECLINE" => {
                RawAccept { operations: List::default(), ..raw.decline.ok_or_else(lacks)? }
                    .check()?
            }
            "ACKNOWLEDGE" => {
                let RawAcknowledge { task_id, uuid } = raw.acknowledge.ok_or_else(lacks)?;
                Call::Acknowledge { task: task_id.value, uuid }
            }
            "KILL" => {
                let RawKill { task_id, kill_policy } = raw.kill.ok_or_else(lacks)?;
                Call::Kill { task: task_id.value, grace: kill_policy.grace() }
            }
            // A command task's executor has the task's id.
            "SHUTDOWN" => {
                Call::Kill { task: raw.shutdown.ok_or_else(lacks)?.executor_id.value, grace: None }
            }
            "RECONCILE" => {
                let tasks = raw.reconcile.into_iter().flat_map(|it| it.tasks.0);
                Call::Reconcile(tasks.map(|task| task.task_id.value).collect())
            }
            "SUPPRESS" => Call::Suppress(raw.suppress.roles.0),
            "REVIVE" => Call::Revive(raw.revive.roles.0),
            "TEARDOWN" => Call::Teardown,
            "REQUEST" => Call::Request,
            "MESSAGE" => {
                return Err(unsupported(
                    "messages to custom executors are",
                    "launch command tasks",
                ));
            }
            "UPDATE_FRAMEWORK" => {
                return Err(unsupported("UPDATE_FRAMEWORK is", "subscribe again with the same id"));
            }
            other => {
                let what = format!("the call {} is", quote(other));
                return Err(unsupported(&what, "docs/from-mesos.md lists those that are"));
            }
        };
        Ok(Self::Call { framework, call })
    }
}

impl RawSubscribe {
    fn check(self, outer_id: Option<String>) -> Result<Subscribe, String> {
        let info = self.framework_info;
        let id = info.id.map(|id| id.value).filter(|id| !id.is_empty());
        if id.is_some() && outer_id.is_some() && id != outer_id {
            return Err("`framework_id` differs from `subscribe.framework_info.id`".into());
        }
        let mut roles = info.roles.0;
        if roles.is_empty() {
            roles.push(info.role.filter(|it| !it.is_empty()).unwrap_or_else(|| ANY_ROLE.into()));
        }
        let login = |it: Credential| Some(Login { user: it.principal, password: it.secret? });
        Ok(Subscribe {
            id: id.or(outer_id),
            name: info.name,
            roles,
            suppressed_roles: self.suppressed_roles.0,
            failover_timeout: (info.failover_timeout.seconds())
                .ok_or("`failover_timeout` is below 0")?,
            partition_aware: info.capabilities.0.iter().any(|it| it["type"] == "PARTITION_AWARE"),
            login: self.credentials.0.into_iter().find_map(login),
        })
    }
}

impl RawAccept {
    fn check(self) -> Result<Call, String> {
        let mut launches = Vec::new();
        for operation in self.operations.0 {
            let (tasks, in_group) = match operation.kind.as_str() {
                "LAUNCH" => (operation.launch, false),
                "LAUNCH_GROUP" => {
                    (operation.launch_group.ok_or("`launch_group` is missing")?.task_group, true)
                }
                "RESERVE" | "UNRESERVE" => return Err(super::task::no_reservations()),
                "CREATE" | "DESTROY" | "GROW_VOLUME" | "SHRINK_VOLUME" | "CREATE_DISK"
                | "DESTROY_DISK" => return Err(super::task::no_persistent_volumes()),
                other => {
                    let what = format!("the operation {} is", quote(other));
                    return Err(unsupported(&what, "use LAUNCH"));
                }
            };
            for task in tasks.task_infos.0 {
                let mut launch = Launch::read(task)?;
                if in_group {
                    launch.task = Err(unsupported("task groups are", "LAUNCH each task alone"));
                }
                launches.push(launch);
            }
        }
        let refuse = self.filters.refuse_seconds.and_then(Number::seconds);
        Ok(Call::Accept { offers: self.offer_ids.values(), launches, refuse })
    }
}
