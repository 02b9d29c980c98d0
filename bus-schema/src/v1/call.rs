//! What a framework asks of Tender, and the answers.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Code, Reason};
use crate::{AgentName, Resources, RoleName, Seconds, TaskId, UserName, WantId};

words! {
    /// The last token of a call's subject.
    Verb {
        Subscribe = "subscribe",
        Demand = "demand",
        Accept = "accept",
        Decline = "decline",
        Suppress = "suppress",
        Revive = "revive",
        Kill = "kill",
        Extend = "extend",
        Ack = "ack",
        Reconcile = "reconcile",
        Explain = "explain",
        Heartbeat = "heartbeat",
        Teardown = "teardown",
    }
}

pub const DEFAULT_FAILOVER: Seconds = Seconds::new(3600);
pub const DEFAULT_REFUSE: Seconds = Seconds::new(5);
pub const DEFAULT_GRACE: Seconds = Seconds::new(10);

message! {
    /// Starts a session. Subscribing again takes over the name and its tasks, and clears offers,
    /// demand and filters.
    #[derive(Default)]
    pub struct Subscribe {
        ;
        /// Empty means the role that bears the user's name.
        roles: Vec<RoleName>,
        preemptible: bool,
        suppressed: bool,
        /// How long its tasks outlive its silence; [`DEFAULT_FAILOVER`] if left out.
        failover_secs: Option<Seconds>,
    }
}

message! {
    pub struct Subscribed { session: u64, ; }
}

message! {
    /// Everything that the framework wants. It replaces the last demand.
    #[derive(Default)]
    pub struct Demand {
        ;
        wants: Vec<Want>,
        /// What listings are to say of agents. Only the batch framework may give these.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        troubles: Vec<Trouble>,
    }
}

message! {
    /// Tasks fail to start on this agent, and start on others.
    pub struct Trouble { agent: AgentName, reason: Reason, message: String, ; }
}

message! {
    /// A number of tasks of one shape.
    pub struct Want with [placement_fields] {
        id: WantId,
        resources: Resources,
        ;
        /// How many at once, counting those whose final update is not yet acknowledged; 1 if left out.
        count: Option<u32>,
        /// Agents that it is not to be offered, such as those on which its tasks cannot start.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        avoid: Vec<AgentName>,
        /// All `count` are offered together, and only while none lives.
        gang: bool,
        /// As the framework subscribed if left out.
        preemptible: Option<bool>,
        /// Whom its tasks will belong to, if not the framework's user. A fraction of a GPU goes
        /// beside another user's only if nothing else fits.
        user: Option<UserName>,
        /// When the work that it would launch next was queued. Only the batch framework may give it.
        #[serde(skip_serializing_if = "Option::is_none")]
        waiting_since_ms: Option<u64>,
        /// As in [`Task`]. It is offered only agents that can run images.
        #[serde(skip_serializing_if = "Option::is_none")]
        image: Option<String>,
    }
}

message! {
    /// The reply to [`Demand`]. The wants that it does not list are in force.
    #[derive(Default)]
    pub struct Demanded { ; rejected: Vec<RejectedWant>, }
}

message! {
    pub struct RejectedWant { want: String, code: Code, message: String, ; }
}

message! {
    /// Launches tasks. The offers are spent either way, and what is unused returns at once.
    #[derive(Default)]
    pub struct Accept {
        ;
        offers: Vec<String>,
        tasks: Vec<Task>,
        /// More tasks like the first of `tasks`, so that what a gang's members share is sent once.
        #[serde(skip_serializing_if = "Vec::is_empty")]
        copies: Vec<TaskCopy>,
    }
}

impl Accept {
    /// Of its tasks and their copies.
    pub fn task_ids(&self) -> impl Iterator<Item = &TaskId> {
        self.tasks.iter().map(|task| &task.id).chain(self.copies.iter().map(|copy| &copy.id))
    }
}

message! {
    /// A task that is the same as another, but for these fields.
    pub struct TaskCopy {
        id: TaskId,
        ;
        /// May be left out when the call names one offer.
        offer: Option<String>,
        /// These are set on top of the other's variables.
        env: BTreeMap<String, String>,
        /// It has none of the other's.
        port_numbers: Vec<u16>,
        /// Absolute, or relative to the folder of the other's `output`. The same file if left out.
        output: Option<String>,
        /// It runs nothing of the other's, and only holds its resources for steps until it is killed.
        idle: bool,
        /// As in [`Task`], whatever the other has.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        ahead: bool,
    }
}

impl TaskCopy {
    /// The task that this stands for.
    pub fn of(self, original: &Task) -> Task {
        let Self { id, offer, env, port_numbers, output, idle, ahead } = self;
        let mut task = Task { id, offer, port_numbers, ahead, ..original.clone() };
        task.env.extend(env);
        if let Some(name) = output {
            let folder = original.output.as_deref().and_then(|path| Path::new(path).parent());
            task.output = Some(folder.unwrap_or(Path::new("")).join(name).to_string_lossy().into());
        }
        if idle {
            let mut process = task.process();
            process.make_idle();
            task.set_process(process);
        }
        task
    }
}

message! {
    pub struct Task with [process_fields] {
        id: TaskId,
        /// The program and its arguments. No shell reads them. With an image they follow its
        /// entrypoint, and if there are none, the image's own command does.
        #[serde(default)]
        command: Vec<String>,
        resources: Resources,
        ;
        /// May be left out when the call names one offer.
        offer: Option<String>,
        labels: BTreeMap<String, String>,
        /// Ports picked from the offer. Tender picks any more that `resources` asks for.
        port_numbers: Vec<u16>,
        /// As the offer's want, or else the framework, if left out.
        preemptible: Option<bool>,
        /// As the offer's want if left out.
        time_limit_secs: Option<Seconds>,
        /// Between SIGTERM and SIGKILL when Tender ends the task; [`DEFAULT_GRACE`] if left out.
        grace_secs: Option<Seconds>,
        /// Whom the task belongs to and runs as. Only the batch framework may name another user.
        user: Option<UserName>,
        /// It takes nothing of the offer, and starts in the place of an earlier task of this call and offer
        /// that is like it. If none ends within half a second, it is `lost` with `not_reached`.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        ahead: bool,
    }
}

message! {
    #[derive(Default)]
    pub struct Accepted { ; accepted: Vec<TaskId>, rejected: Vec<RejectedTask>, }
}

message! {
    pub struct RejectedTask { task: String, code: Code, message: String, ; }
}

message! {
    #[derive(Default)]
    pub struct Decline {
        ;
        offers: Vec<String>,
        /// Hides those agents for so long, unless more becomes free there; [`DEFAULT_REFUSE`] if left out.
        refuse_secs: Option<Seconds>,
    }
}

message! {
    /// The body of `suppress` and `revive`. Empty means all.
    #[derive(Default)]
    pub struct Roles { ; roles: Vec<RoleName>, }
}

message! {
    #[derive(Default)]
    pub struct Kill {
        ;
        tasks: Vec<TaskId>,
        /// Each task's own grace if left out.
        grace_secs: Option<Seconds>,
        /// They are to run again, so they get their `warning` signal as preempted tasks do.
        requeue: bool,
    }
}

message! {
    /// Raises the time limits of live tasks. A limit that is as long already stays. Repeat it until each
    /// task's update has the new limit.
    pub struct Extend {
        tasks: Vec<TaskId>,
        /// From each task's start. Only the batch framework may exceed the role's maximum.
        time_limit_secs: Seconds,
        ;
    }
}

message! {
    #[derive(Default)]
    pub struct Ack { ; updates: Vec<UpdateRef>, }
}

message! {
    /// An update, and with it every earlier one of that task.
    pub struct UpdateRef { task: TaskId, version: u64, ; }
}

message! {
    /// Asks for the latest update of these tasks. Empty means all that are known.
    #[derive(Default)]
    pub struct Reconcile {
        ;
        tasks: Vec<TaskId>,
        /// More tasks to ask about, for the batch framework alone. Its tasks outlast the silence of
        /// their agent, unless that is forgotten or it names them in `tasks`.
        awaited: Vec<AwaitedTask>,
    }
}

message! {
    /// If it is unknown, it is lost only on the word of the agent that it was sent to.
    pub struct AwaitedTask { task: TaskId, ; agent: Option<AgentName>, }
}
