//! Every public subject, with the types of its request and reply. A new operation needs a line here.

use super::Document;
use crate::v1::*;
use crate::{FrameworkId, subject};

/// Each set of words that ends subjects, by the name that its operations have in the document.
pub const FAMILIES: [(&str, &[&str]); 4] = [
    ("call", Verb::KNOWN),
    ("cluster", Operation::KNOWN),
    ("job", JobOperation::KNOWN),
    ("attach", AttachOperation::KNOWN),
];

pub fn describe(document: &mut Document) {
    // The real functions build the subjects, from names that then become parameters.
    let framework: FrameworkId = "USER.FRAMEWORK".parse().unwrap();
    let (user, agent) = (&framework.user, &"AGENT".parse().unwrap());

    macro_rules! operations {
        ($family:literal, $examples:literal, $subject:expr; $($word:literal: $request:ty => $reply:ty,)*) => {
            $(document.request::<$request, $reply>($family, $word, $examples, &$subject(&$word.into()));)*
        };
    }
    operations! {
        "call", "calls", |verb| subject::call(&framework, verb);
        "subscribe": Subscribe => Subscribed,
        "demand": Demand => Demanded,
        "accept": Accept => Accepted,
        "decline": Decline => Empty,
        "suppress": Roles => Empty,
        "revive": Roles => Empty,
        "kill": Kill => Empty,
        "extend": Extend => Empty,
        "ack": Ack => Empty,
        "reconcile": Reconcile => Empty,
        "explain": Explain => Explanation,
        "heartbeat": Empty => Empty,
        "teardown": Empty => Empty,
    }
    operations! {
        "cluster", "cluster", |operation| subject::cluster_request(user, operation);
        "agents": List => Page<AgentRow>,
        "tasks": List => Page<TaskRow>,
        "frameworks": List => Page<FrameworkRow>,
        "roles": List => Page<RoleRow>,
        "set_role": SetRole => RoleSettings,
        "fair_share": FairShare => FairShare,
        "drain": Maintain => Maintained,
        "undrain": Maintain => Maintained,
        "forget": Maintain => Maintained,
        "fit": Want => Standing,
        "why": WhyFramework => Explanation,
        "whoami": Empty => Identity,
        "users": List => Page<UserRow>,
        "set_user": SetUser => UserRow,
        "remove_user": RemoveUser => Empty,
    }
    operations! {
        "job", "jobs", |operation| subject::job_request(user, operation);
        "submit": Submit => Submitted,
        "list": ListJobs => Page<JobRow>,
        "status": GetJob => JobStatus,
        "follow": Follow => Progress,
        "tasks": GetTasks => JobTasks,
        "cancel": CancelJob => JobRow,
        "update": UpdateJob => JobRow,
        "hold": ChangeJob => JobRow,
        "release": ChangeJob => JobRow,
        "requeue": ChangeJob => JobRow,
        "output": ReadKept => LogChunk,
        "why": JobRef => JobExplanation,
        "usage": ListUsage => Page<UsageRow>,
    }
    operations! {
        "attach", "attach", |operation| subject::attach_request(user, agent, operation);
        "write": WriteInput => InputTaken,
        "resize": Resize => Empty,
        "exec": Exec => Empty,
        "read": ReadExec => ExecOutput,
        "close": CloseExec => Empty,
        "connect": Connect => Empty,
        "screen": ReadScreen => LogChunk,
        "signal": SendSignal => Empty,
        "use": GetUse => TaskUse,
        "number_step": NumberStep => StepNumber,
        "step": StartStep => StepStarted,
        "read_step": ReadStep => StepNews,
    }
    let logs = subject::logs_request(user, agent);
    document.request::<ReadLog, LogChunk>("agent", "logs", "cluster", &logs);
    document.events(&subject::events(&framework));
}
