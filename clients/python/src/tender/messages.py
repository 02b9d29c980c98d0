"""Tender's messages. Generated from docs/asyncapi.json: run clients/regenerate.

States, reasons and codes are plain strings, since later releases may add to them.
"""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(kw_only=True, slots=True)
class Accept:
    """Launches tasks. The offers are spent either way, and what is unused returns at
    once."""

    copies: list[TaskCopy] = field(default_factory=list)
    """More tasks like the first of `tasks`, so that what a gang's members share is
    sent once."""
    offers: list[str] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class Accepted:
    accepted: list[str] = field(default_factory=list)
    rejected: list[RejectedTask] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class Ack:
    updates: list[UpdateRef] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class AgentRow:
    name: str
    shard: int
    state: str
    total: Resources
    used: Resources
    """By tasks; open offers are left out."""
    address: str = ""
    attributes: dict[str, str] = field(default_factory=dict)
    gpus: list[GpuRow] = field(default_factory=list)
    hostname: str = ""
    notices: list[str] = field(default_factory=list)
    """What its operator should know, such as GPUs that NVML cannot reach."""
    offered: Resources = field(default_factory=lambda: Resources())
    reserved_for: str | None = None
    trouble: str | None = None
    """Why a job's tasks lately failed to start here, though they started elsewhere.
    A notice names the job."""
    version: str = ""
    """Its release of Tender."""


@dataclass(kw_only=True, slots=True)
class AgentRowPage:
    items: list[AgentRow]
    next: str | None = None
    """Set while there may be more."""


@dataclass(kw_only=True, slots=True)
class Attempt:
    """One try at one index, as it was when it started or when it ended."""

    index: int
    number: int
    """From 1, as in `TENDER_ATTEMPT`."""
    state: str
    agent: str | None = None
    """With `launch`, where its logs are."""
    at_ms: int | None = None
    """In what `follow` tells: when this was so."""
    cpu_secs: float | None = None
    exit_code: int | None = None
    gpu_fault: bool = False
    """It failed while one of its GPUs was out of service."""
    gpu_idle_secs: float | None = None
    """The part of its GPU time, so far, in which a GPU was idle."""
    gpu_share: float | None = None
    """How much of its GPU it holds, if it has only one."""
    gpus: list[str] = field(default_factory=list)
    idle_secs: float | None = None
    """While it runs: for how long all its GPUs had been idle when its agent said so."""
    launch: str | None = None
    message: str = ""
    peak_mem_mib: int | None = None
    """What it used; known at the end of a task that ran."""
    ports: list[int] = field(default_factory=list)
    reason: str | None = None
    run_secs: float | None = None
    """From its start to its end. GPU time is this times its GPUs."""
    signal: int | None = None
    standstill: Standstill | None = None
    """While it runs: it has GPUs, and shows no sign of progress."""
    stderr_bytes: int = 0
    stderr_tail: str = ""
    """The end of its stderr, unless it finished."""
    stdout_bytes: int = 0
    """How much it wrote; known once it has ended."""
    time_limit_secs: float | None = None
    """The job's, or its role's."""
    verdict: str | None = None
    """Set once it has ended."""


@dataclass(kw_only=True, slots=True)
class AttemptSummary:
    """One try at one index, from the queue to its end."""

    index: int
    number: int
    queued_at_ms: int
    state: str
    agent: str | None = None
    ended_at_ms: int | None = None
    exit_code: int | None = None
    launch: str | None = None
    message: str = ""
    """Only its beginning."""
    reason: str | None = None
    started_at_ms: int | None = None
    verdict: str | None = None


@dataclass(kw_only=True, slots=True)
class AwaitedTask:
    """If it is unknown, it is lost only on the word of the agent that it was sent
    to."""

    task: str
    agent: str | None = None


@dataclass(kw_only=True, slots=True)
class CancelJob:
    id: str
    indexes: str | None = None
    """Only these indexes of an array. The whole job if left out."""
    reason: str | None = None
    """It becomes part of the job's `message`, which every user can see."""


@dataclass(kw_only=True, slots=True)
class ChangeJob:
    """The body of `hold`, `release` and `requeue`."""

    id: str
    indexes: str | None = None
    """For `requeue`: only these indexes of an array."""
    reason: str | None = None
    """For the job's history."""
    token: str | None = None
    """Any short text. A request with the token of one of the job's last changes does
    nothing."""


@dataclass(kw_only=True, slots=True)
class CloseExec:
    """Forgets a command or a step. If it still runs it gets SIGHUP, and SIGKILL 2 s
    later."""

    exec: str
    launch: str


@dataclass(kw_only=True, slots=True)
class Connect:
    """Connects to a TCP port on the loopback address of the task's machine, as the
    task's user. From then on it is like a command, whose stdin and stdout are the
    connection."""

    exec: str
    launch: str
    port: int


@dataclass(kw_only=True, slots=True)
class Decline:
    offers: list[str] = field(default_factory=list)
    refuse_secs: float | None = None
    """Hides those agents for so long, unless more becomes free there; 5 if left out."""


@dataclass(kw_only=True, slots=True)
class Demand:
    """Everything that the framework wants. It replaces the last demand."""

    troubles: list[Trouble] = field(default_factory=list)
    """What listings are to say of agents. Only the batch framework may give these."""
    wants: list[Want] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class Demanded:
    """The reply to `Demand`. The wants that it does not list are in force."""

    rejected: list[RejectedWant] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class Empty:
    """The body of a call or a reply that has nothing to say."""


@dataclass(kw_only=True, slots=True)
class Envelope:
    """One message on a framework's event subject. A gap in `seq` means: reconcile."""

    event: Event
    seq: int
    session: int


@dataclass(kw_only=True, slots=True)
class Event:
    """It has one member, which may be of a kind from a later release."""

    heartbeat: Empty | None = None
    offers: list[Offer] | None = None
    rescind: Rescind | None = None
    updates: list[Update] | None = None


@dataclass(kw_only=True, slots=True)
class Exec:
    """Starts a command in a task's cgroups, with its user, environment and folder.
    The command is ended once no request has named it for 10 s."""

    command: list[str]
    """The program and its arguments. No shell reads them."""
    exec: str
    """Any short text that the caller has not used in this task before. It names the
    command."""
    launch: str
    pty: TerminalSize | None = None
    term: str | None = None
    """Replaces the task's `TERM`."""


@dataclass(kw_only=True, slots=True)
class ExecOutput:
    exit_code: int | None = None
    """The command has ended, and no output follows this. It is the command's own
    code, 128+N for a signal, 127 if it could not be executed, or 125 if it could
    not be set up."""
    message: str = ""
    """Why, if the code is not the command's own."""
    stderr: bytes = b""
    stdout: bytes = b""


@dataclass(kw_only=True, slots=True)
class Explain:
    """The body of `explain`."""

    wants: list[str] = field(default_factory=list)
    """Empty means all."""


@dataclass(kw_only=True, slots=True)
class Explanation:
    """The reply to `explain`."""

    causes: list[Finding] = field(default_factory=list)
    """What holds up the framework as a whole."""
    wants: list[Standing] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class Extend:
    """Raises the time limits of live tasks. A limit that is as long already stays.
    Repeat it until each task's update has the new limit."""

    tasks: list[str]
    time_limit_secs: float
    """From each task's start. Only the batch framework may exceed the role's
    maximum."""


@dataclass(kw_only=True, slots=True)
class Failure:
    """The indexes that failed in one way."""

    count: int
    example: Attempt
    """The lowest of them."""
    indexes: str
    """Fewer than `count` once the job has failed at `MAX_ARRAY_RANGES` indexes."""


@dataclass(kw_only=True, slots=True)
class FairShare:
    """How past use counts, in the whole cluster. What is left out is kept."""

    half_life_secs: float | None = None
    """After so long, use counts for half. With 0, only what is held now counts."""


@dataclass(kw_only=True, slots=True)
class Finding:
    code: str
    message: str


@dataclass(kw_only=True, slots=True)
class Follow:
    """Asks for the starts and ends of a job's attempts. The reader keeps the cursor,
    so a slow one misses nothing. Only the job's owner may ask."""

    id: str
    cursor: str | None = None
    """From the last `Progress`; the beginning if left out."""
    wait_ms: int = 0
    """If there is nothing past the cursor and the job lives, wait so long for more."""


@dataclass(kw_only=True, slots=True)
class FrameworkRow:
    framework: str
    state: str
    user: str
    declared: bool = False
    """It has declared its demand, and gets no classic offers."""
    offered: Resources = field(default_factory=lambda: Resources())
    """In its open offers."""
    offers: OfferCounts = field(default_factory=lambda: OfferCounts())
    open_offers: int = 0
    roles: list[str] = field(default_factory=list)
    tasks: int = 0
    used: Resources = field(default_factory=lambda: Resources())
    waiting: int = 0
    """Tasks that its wants still lack."""


@dataclass(kw_only=True, slots=True)
class FrameworkRowPage:
    items: list[FrameworkRow]
    next: str | None = None
    """Set while there may be more."""


@dataclass(kw_only=True, slots=True)
class GetJob:
    id: str
    wait_ms: int = 0
    """If the job has not ended, wait so long for its end."""
    with_history: bool = False
    """Also send its history and its attempts."""
    with_spec: bool = False
    """Also send what was submitted."""


@dataclass(kw_only=True, slots=True)
class GetTasks:
    id: str
    after: int | None = None
    """Leaves out the placed tasks up to this index."""


@dataclass(kw_only=True, slots=True)
class GetUse:
    launch: str


@dataclass(kw_only=True, slots=True)
class GpuRow:
    healthy: bool
    minor: int
    model: str
    uuid: str
    fault: str | None = None
    """Why it is out of service."""
    idle_secs: float | None = None
    """For how long its holders have left it idle."""
    mem_mib: int | None = None
    mem_used_mib: int | None = None
    mig: str | None = None
    """Its profile, if it is a MIG slice of the GPU with that minor."""
    mig_share: float | None = None
    """How much of a GPU that slice counts as."""
    used: float = 0
    """By tasks, up to 1 or its `mig_share`."""
    utilisation: int | None = None
    """How much of the last moments it spent computing, in percent, if NVML says."""


@dataclass(kw_only=True, slots=True)
class Identity:
    """The caller, as the cluster sees them."""

    account: str
    default_role: str
    name: str
    admin: bool = False
    folder: str | None = None
    """For an administrator of `tender dev`: the folder with its credentials."""
    open: bool = False
    """The cluster keeps no list of users, so the caller may use and change any role."""
    roles: list[str] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class InputTaken:
    offset: int
    """How much has been taken in all. Send the rest again from here."""
    closed: bool = False
    """No more will be taken."""


@dataclass(kw_only=True, slots=True)
class JobEvent:
    """Something that happened to a job as a whole."""

    at_ms: int
    message: str
    by: str | None = None
    """Who asked for it, unless it was Tender's doing."""


@dataclass(kw_only=True, slots=True)
class JobExplanation:
    job: JobRow
    causes: list[Finding] = field(default_factory=list)
    """What else holds it up."""
    chief: Finding | None = None
    """Which of all those causes it chiefly waits for, while it has work queued."""
    failures: list[Failure] = field(default_factory=list)
    """As in `JobStatus`."""
    standing: Standing | None = None
    """How its request stands in the cluster, while it has work queued."""
    start: TimeRange | None = None
    """When its next task is likely to start, while it waits only for its turn and
    for room."""
    waited_secs: float | None = None
    """How long it has had work queued and none running."""


@dataclass(kw_only=True, slots=True)
class JobRef:
    id: str


@dataclass(kw_only=True, slots=True)
class JobRow:
    """What every user may know of a job. Times are milliseconds since 1970."""

    id: str
    role: str
    state: str
    user: str
    agents: list[str] = field(default_factory=list)
    """The first few agents on which its tasks run, or once it has ended, on which
    the last of them ran."""
    array: bool = False
    ended_at_ms: int | None = None
    exit_code: int | None = None
    """What `tender wait` exits with, once the job has ended."""
    failure: str | None = None
    """How the task failed whose code is `exit_code`."""
    gang: bool = False
    gpu_mem_mib: int | None = None
    """As in its spec."""
    held: bool = False
    """None of its tasks will start until it is released."""
    idle_secs: float | None = None
    """For how long the GPUs of all its running tasks have been idle."""
    labels: dict[str, str] = field(default_factory=dict)
    message: str = ""
    mig: str | None = None
    name: str = ""
    on_end_of: str | None = None
    """Set if it is the `on_end` command of that job."""
    priority: int = 0
    reason: str | None = None
    """With `message`, set if the tasks' own ends do not explain the job's."""
    resources: Resources = field(default_factory=lambda: Resources())
    """For each task."""
    stalled_secs: float | None = None
    """For how long it, or one of an array's tasks, has been stalled."""
    started_at_ms: int | None = None
    submitted_at_ms: int = 0
    tasks: TaskCounts = field(default_factory=lambda: TaskCounts())
    time_left_secs: float | None = None
    """Until the first of its running tasks reaches its limit."""
    time_limit_secs: float | None = None
    """The job's, or that which its role gave a running task."""
    usage: Usage = field(default_factory=lambda: Usage())
    waits_for: str | None = None
    """What it waits for, if that lies in the job queue. `why` also knows the
    cluster's causes."""


@dataclass(kw_only=True, slots=True)
class JobRowPage:
    items: list[JobRow]
    next: str | None = None
    """Set while there may be more."""


@dataclass(kw_only=True, slots=True)
class JobSpec:
    """What to run. A field that the server does not know refuses the job."""

    resources: Resources
    """For each task."""
    after: list[str] = field(default_factory=list)
    """It starts once all of these have finished, and is cancelled if one ends in any
    other way."""
    after_any: list[str] = field(default_factory=list)
    """It starts once all of these have ended, in whatever way."""
    after_failure: list[str] = field(default_factory=list)
    """It starts once all of these have failed or were cancelled, and is cancelled if
    one finishes."""
    array: str | None = None
    """A task for each index. With neither this nor `gang`, there is one task, of
    index 0."""
    begin_at_ms: int | None = None
    """It starts no earlier than this."""
    command: list[str] = field(default_factory=list)
    """The program and its arguments. No shell reads them. With an image they follow
    its entrypoint, and if there are none, the image's own command does."""
    constraints: list[str] = field(default_factory=list)
    entrypoint: list[str] | None = None
    """Replaces the image's entrypoint, and drops the image's command. Empty means
    none."""
    env: dict[str, str] = field(default_factory=dict)
    gang: int | None = None
    """So many tasks, indexed from 0, that start together and fail together."""
    gpu_mem_mib: int | None = None
    """With `gpus`, only GPUs of which each task gets at least so much memory.
    Without, each task gets so much of one GPU, or a MIG slice that has it."""
    grace_secs: float | None = None
    """Between SIGTERM and SIGKILL; 10 if left out."""
    held: bool = False
    """It is on hold from the start."""
    image: str | None = None
    """A registry reference, `docker-archive:FILE` or `oci-archive:FILE`. A task that
    leaves it out has that of its offer's want."""
    labels: dict[str, str] = field(default_factory=dict)
    """Any texts, for the program that submits it. Every user can see them."""
    live_output: bool = False
    """Its owner reads its logs with `live` as it runs. What its agent cannot store
    then waits for that reader, and so does the task."""
    mig: str | None = None
    """Each task gets a MIG slice of this profile, such as `1g.10gb`, in place of
    `gpus`."""
    name: str | None = None
    """Every user can see it. The program's file name if left out."""
    named_env: list[str] = field(default_factory=list)
    """Which variables of `env` were given by name. These names outlive `env`."""
    near: str | None = None
    """Its gang's agents have as few values of this attribute as can be, once it has
    room."""
    no_requeue: bool = False
    """A task that has begun fails where it would be queued again, as when it is lost
    or preempted."""
    on_end: str | None = None
    """A line for `/bin/sh`, which runs as a small job of its own once this one has
    ended."""
    once: bool = False
    """Only the first member of its gang runs the command. The others hold their
    resources for its steps, and end with it."""
    output: str | None = None
    """A file to append stdout and stderr to, which is opened as the task's user and
    never capped. A task's is an absolute path. A job's may be relative to
    `workdir`, and in it `%j` or `%A` is the job's id, `%a` the index and `%%` a
    percent sign."""
    preemptible: bool = False
    priority: int = 0
    """Higher goes first among one user's jobs, or one framework's wants, in a role.
    Up to the role's `max_priority` it also counts against other users there."""
    pty: TerminalSize | None = None
    """It runs on a terminal of this size, which its owner can type on and resize.
    All that the terminal shows is captured as stdout. A job may have this only if
    it has one task."""
    registry_auth: RegistryAuth | None = None
    requeue_lost: bool = False
    """A task is queued again when its silent agent is given up, though it may still
    be running."""
    resumes: int = 0
    """More attempts after a time limit, which use none of its `retries`."""
    retries: int = 0
    """More tries for each index that fails, or for the gang as a whole."""
    role: str | None = None
    """If it is left out, a job has its user's default role, and a want its
    framework's first."""
    script: Script | None = None
    soft_limits: SoftLimits | None = None
    spread: bool = False
    """Each member of its gang gets an agent of its own."""
    stall_timeout_secs: float | None = None
    """An attempt whose GPUs make no progress for so long fails, and is tried again
    elsewhere."""
    stdin: bool = False
    """Its stdin stays open for its owner to write to. Otherwise it is empty. A job
    may have this only if it has one task."""
    time_limit_secs: float | None = None
    """For each attempt of each task. Its role's default if left out, and never more
    than its role's maximum."""
    umask: int | None = None
    """Up to 0o777; 0o022 if left out."""
    urgent: bool = False
    """It goes first, and may take the place of ordinary jobs. Its role needs
    `may_preempt`."""
    volumes: list[Volume] = field(default_factory=list)
    """What the container sees of the agent's files, beside `workdir` and the
    sandbox."""
    warning: Warning | None = None
    """Does nothing without a time limit, the task's own or its role's."""
    within: str | None = None
    """All of its gang's agents have the same value of this attribute, such as
    `rack`."""
    workdir: str | None = None
    """An absolute path. The task's sandbox if left out."""


@dataclass(kw_only=True, slots=True)
class JobStatus:
    """Only the job's owner gets more than `job`."""

    job: JobRow
    attempts: list[AttemptSummary] = field(default_factory=list)
    """The latest few, oldest first. `follow` has them all."""
    failures: list[Failure] = field(default_factory=list)
    """By lowest index. Of a gang, the one that brought down the others."""
    history: list[JobEvent] = field(default_factory=list)
    """Oldest first. Of a long history, only the first event and the latest are kept."""
    spec: JobSpec | None = None
    """Its `env` and `script` are erased once the job has ended, and it never has
    `registry_auth`."""
    trace_id: str | None = None


@dataclass(kw_only=True, slots=True)
class JobTasks:
    """Which of a job's tasks wait, and where the others are. Every user may ask."""

    job: JobRow
    array: str | None = None
    more: bool = False
    """There are placed tasks after these."""
    placed: list[PlacedTask] = field(default_factory=list)
    """By rising index."""
    queued: str = ""


@dataclass(kw_only=True, slots=True)
class Kill:
    grace_secs: float | None = None
    """Each task's own grace if left out."""
    requeue: bool = False
    """They are to run again, so they get their `warning` signal as preempted tasks
    do."""
    tasks: list[str] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class List:
    after: str | None = None
    """The `next` of the page before."""
    all: bool = False
    """For tasks: also those that ended lately."""


@dataclass(kw_only=True, slots=True)
class ListJobs:
    """A job is listed if it meets every filter that is given."""

    after: str | None = None
    """The `next` of the page before."""
    all: bool = False
    """Also the jobs in the archive. They come first, in no order, and one may come
    twice."""
    ids: list[str] = field(default_factory=list)
    name: str | None = None
    """The whole name."""
    recent: bool = False
    """Leaves out all ended jobs but the last `RECENT_JOBS` of the last day."""
    role: str | None = None
    """This role or one beneath it."""
    since_ms: int | None = None
    """Leaves out the jobs that ended before then."""
    states: list[str] = field(default_factory=list)
    user: str | None = None


@dataclass(kw_only=True, slots=True)
class ListUsage:
    """With neither `since_ms` nor `until_ms`, it covers all time."""

    after: str | None = None
    """The `next` of the page before."""
    all: bool = False
    """It has no effect here."""
    since_ms: int | None = None
    until_ms: int | None = None


@dataclass(kw_only=True, slots=True)
class LogChunk:
    data: bytes = b""
    """Base64 in JSON, since output need not be text."""
    end: bool = False
    """The task has ended and nothing follows `data`."""
    offset: int | None = None
    """Where `data` begins, if that is not where it was asked for."""


@dataclass(kw_only=True, slots=True)
class Maintain:
    agent: str
    at_ms: int | None = None
    """For `drain`: when it begins. Until then the agent takes tasks whose time
    limits end before it."""
    reason: str = ""
    """For `drain`: what listings and explanations say of it."""


@dataclass(kw_only=True, slots=True)
class Maintained:
    tasks: int = 0
    """How many the agent was last known to run."""


@dataclass(kw_only=True, slots=True)
class NumberStep:
    launch: str


@dataclass(kw_only=True, slots=True)
class Offer:
    """Resources on one agent, kept for one framework until it answers or the offer
    expires."""

    agent: str
    id: str
    resources: Resources
    role: str
    address: str = ""
    attributes: dict[str, str] = field(default_factory=dict)
    expires_in_ms: int = 0
    gpu_devices: list[OfferedGpu] = field(default_factory=list)
    hostname: str = ""
    more: bool = False
    """It is the last of an event that was full, and a gang's offers go on in the
    next event."""
    port_ranges: list[list[int]] = field(default_factory=list)
    preemptible: bool = False
    """Only preemptible tasks may use it."""
    runs_images: bool = False
    """Its agent can run tasks that have an `image`."""
    slots: int | None = None
    """How many tasks of the want's shape it holds."""
    want: str | None = None
    """The want that this was cut for; none in a classic offer."""
    without_gpus: Resources | None = None
    """If set, the most that tasks without GPUs may use: the rest is kept for GPU
    tasks."""


@dataclass(kw_only=True, slots=True)
class OfferCounts:
    """What became of a framework's offers since its proxy last started."""

    accepted: int = 0
    """With at least one task."""
    declined: int = 0
    held_secs: float = 0
    """How long it held all of those, summed."""
    lapsed: int = 0
    """Unanswered until they expired or were rescinded for another framework."""


@dataclass(kw_only=True, slots=True)
class OfferedGpu:
    free: float
    """How much of this GPU the offer holds, up to 1."""
    model: str
    uuid: str
    mem_mib: int | None = None
    mig: str | None = None
    """Its profile, if it is a MIG slice."""


@dataclass(kw_only=True, slots=True)
class PlacedTask:
    attempt: int
    """From 1, as in `TENDER_ATTEMPT`."""
    index: int
    agent: str | None = None
    launch: str | None = None
    """This and the next are set once it runs."""
    started_at_ms: int | None = None
    time_limit_secs: float | None = None


@dataclass(kw_only=True, slots=True)
class Problem:
    """A refusal or a warning: a word for programs, and for people what happened and
    what to do."""

    code: str
    message: str


@dataclass(kw_only=True, slots=True)
class Progress:
    cursor: str
    job: JobRow
    attempts: list[Attempt] = field(default_factory=list)
    """In the order of events. A short attempt may appear only at its end."""
    more: bool = False
    """There is more past `cursor` already. Without it, a job in a final state is
    fully told."""


@dataclass(kw_only=True, slots=True)
class ReadExec:
    """Gives up the output before these offsets, and asks for what follows. A command
    whose output is not read has to wait."""

    exec: str
    launch: str
    stderr_offset: int = 0
    stdout_offset: int = 0
    wait_ms: int = 0
    """If there is nothing to tell, wait so long."""


@dataclass(kw_only=True, slots=True)
class ReadKept:
    """Asks for the copy that servers keep of the end of an attempt's output. It is
    answered by a `LogChunk`, which may begin later than `offset`."""

    id: str
    index: int
    launch: str
    stream: str
    offset: int = 0


@dataclass(kw_only=True, slots=True)
class ReadLog:
    """The reader keeps the offset, so a slow one loses nothing."""

    launch: str
    """From the task's update."""
    stream: str
    live: bool = False
    """From the one reader of a task with `live_output`: also take what is not
    stored."""
    offset: int = 0
    wait_ms: int = 0
    """If there is nothing past `offset` and the task lives, wait so long for more."""


@dataclass(kw_only=True, slots=True)
class ReadScreen:
    """Asks for what the task's terminal has shown from `offset` on. Only the last of
    that is kept, so the answer may begin later."""

    launch: str
    offset: int = 0
    wait_ms: int = 0
    """If there is nothing to tell, wait so long."""


@dataclass(kw_only=True, slots=True)
class ReadStep:
    """Asks what a step's tasks have done. Tasks whose output is not read have to
    wait."""

    exec: str
    launch: str
    cursor: int = 0
    """How many events the caller has had so far. Those are given up."""
    wait_ms: int = 0
    """If there is nothing to tell, wait so long."""


@dataclass(kw_only=True, slots=True)
class Reconcile:
    """Asks for the latest update of these tasks. Empty means all that are known."""

    awaited: list[AwaitedTask] = field(default_factory=list)
    """More tasks to ask about, for the batch framework alone. Its tasks outlast the
    silence of their agent, unless that is forgotten or it names them in `tasks`."""
    tasks: list[str] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class Refusal:
    """The whole body of the reply to a refused call."""

    error: Problem


@dataclass(kw_only=True, slots=True)
class RegistryAuth:
    """A login to the registry of a task's image. No answer, listing or task is shown
    it."""

    password: str = field(repr=False)
    username: str


@dataclass(kw_only=True, slots=True)
class RejectedTask:
    code: str
    message: str
    task: str


@dataclass(kw_only=True, slots=True)
class RejectedWant:
    code: str
    message: str
    want: str


@dataclass(kw_only=True, slots=True)
class RemoveUser:
    """Their jobs are cancelled and their frameworks torn down."""

    name: str


@dataclass(kw_only=True, slots=True)
class Rescind:
    """These offers can no longer be accepted."""

    offers: list[str]
    reason: str


@dataclass(kw_only=True, slots=True)
class Resize:
    launch: str
    size: TerminalSize
    exec: str | None = None
    """The task's own terminal if left out."""


@dataclass(kw_only=True, slots=True)
class ResourceSpec:
    """Amounts of only the kinds that are named: one that is left out is not 0."""

    cpus: float | None = None
    custom: dict[str, float] = field(default_factory=dict)
    disk_mib: int | None = None
    gpus: float | None = None
    mem_mib: int | None = None
    ports: int | None = None


@dataclass(kw_only=True, slots=True)
class Resources:
    """What a task needs, an offer holds or an agent has. An omitted amount is 0, and
    `ports` is a count."""

    cpus: float = 0
    custom: dict[str, float] = field(default_factory=dict)
    disk_mib: int = 0
    gpus: float = 0
    mem_mib: int = 0
    ports: int = 0


@dataclass(kw_only=True, slots=True)
class RoleRow:
    """Amounts include the roles beneath."""

    name: str
    weight: float
    default_time_secs: float | None = None
    entitlement: Resources = field(default_factory=lambda: Resources())
    """Its due of each resource, were every role that holds or waits to want all that
    it may have."""
    guarantee: ResourceSpec = field(default_factory=lambda: ResourceSpec())
    idle_gpu_timeout_secs: float | None = None
    limit: ResourceSpec = field(default_factory=lambda: ResourceSpec())
    max_priority: int = 0
    max_time_secs: float | None = None
    may_preempt: bool = False
    """As they hold in this role, wherever they were set."""
    min_run_time_secs: float = 0
    offered: Resources = field(default_factory=lambda: Resources())
    past_cpu_secs: float = 0
    """The CPUs and GPUs that it has held, times how long, with older use counting
    for less."""
    past_gpu_secs: float = 0
    share: float = 0
    """The largest part of any one resource of the cluster that its tasks use, up to
    1."""
    standing: float | None = None
    """Its past use, over what its weight would give it of all that it and its
    siblings have used. Below 1 it is owed a turn. It is left out while none of
    them has used anything."""
    used: Resources = field(default_factory=lambda: Resources())


@dataclass(kw_only=True, slots=True)
class RoleRowPage:
    items: list[RoleRow]
    next: str | None = None
    """Set while there may be more."""


@dataclass(kw_only=True, slots=True)
class RoleSettings:
    default_time_secs: float | None = None
    """The time limit of tasks that name none, here and in the roles beneath that set
    no other."""
    guarantee: ResourceSpec = field(default_factory=lambda: ResourceSpec())
    idle_gpu_timeout_secs: float | None = None
    """A task whose GPUs have been idle for so long is ended if other work needs its
    place. It holds in the roles beneath that set no other."""
    limit: ResourceSpec = field(default_factory=lambda: ResourceSpec())
    max_priority: int | None = None
    """How far a priority counts against other users' work in the role; 0 if left
    out."""
    max_time_secs: float | None = None
    """The longest time limit, here and beneath."""
    may_preempt: bool | None = None
    """Whether its work may be `urgent`. This and the next two hold in the roles
    beneath that set no other."""
    min_run_time_secs: float | None = None
    """How long an ordinary job must have run before urgent work of this role may
    take its place."""
    weight: float | None = None
    """1 if left out."""


@dataclass(kw_only=True, slots=True)
class Roles:
    """The body of `suppress` and `revive`. Empty means all."""

    roles: list[str] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class Script:
    """A file that the command names, as it was when it was submitted. The task sees
    this in its place, or is given a copy if the file has gone."""

    mode: int
    """Its permissions, up to 0o777."""
    path: str
    """As a word of the command has it."""
    text: bytes


@dataclass(kw_only=True, slots=True)
class SendSignal:
    """It goes to the task's processes that handle it, and to all of them if none
    does."""

    launch: str
    signal: str | int
    exec: str | None = None
    """Only those of this step."""
    to: str | None = None
    """All of the task's processes if left out."""


@dataclass(kw_only=True, slots=True)
class SetRole:
    """What is left out is kept. An empty spec clears, and any other replaces the old
    one whole."""

    name: str
    default_time_secs: float | None = None
    """0 clears, here and in the next."""
    guarantee: ResourceSpec | None = None
    idle_gpu_timeout_secs: float | None = None
    """0 clears."""
    limit: ResourceSpec | None = None
    max_priority: int | None = None
    max_time_secs: float | None = None
    may_preempt: bool | None = None
    min_run_time_secs: float | None = None
    weight: float | None = None


@dataclass(kw_only=True, slots=True)
class SetUser:
    """Adds a user or changes one. What is left out is kept."""

    name: str
    account: str | None = None
    admin: bool | None = None
    close: list[str] = field(default_factory=list)
    default_role: str | None = None
    open: list[str] = field(default_factory=list)
    """Roles to open to them, and roles to close again."""


@dataclass(kw_only=True, slots=True)
class SoftLimits:
    """Soft limits as `ulimit -S` sets them, where 18446744073709551615 is no limit.
    One above the usual (1024 files, an 8 MiB stack, no core) is the task's, up to
    the agent's hard limit. Any other, and `processes`, only ever raises the
    task's own."""

    core_bytes: int | None = None
    open_files: int | None = None
    processes: int | None = None
    stack_bytes: int | None = None


@dataclass(kw_only=True, slots=True)
class Standing:
    """How one want, or the classic offers of one role, stand."""

    summary: str
    """What is asked for, in one line."""
    causes: list[Finding] = field(default_factory=list)
    chief: Finding | None = None
    """Which of those it chiefly waits for."""
    gpu_mem_mib: int | None = None
    """As in the want."""
    mig: str | None = None
    never_fits: bool = False
    """There are agents, and they could not run it even if they were empty."""
    resources: Resources | None = None
    round: TimeRange | None = None
    round_size: int = 0
    """How many of its tasks or gangs could run at once, and how long it is likely to
    take for each such number of further ones to start."""
    start: TimeRange | None = None
    """When its next task is likely to start, while it waits only for its turn and
    for room."""
    want: str | None = None


@dataclass(kw_only=True, slots=True)
class Standstill:
    posture: str
    secs: float
    """For how long, when its agent said so."""


@dataclass(kw_only=True, slots=True)
class StartStep:
    """Takes a share of an allocation, and starts tasks in it. The step is ended once
    no request has named it for 10 minutes."""

    exec: str
    """Any short text that the caller has not used in this allocation before. It
    names the step."""
    launch: str
    channel: str | None = None
    """Each task gets a socket to the caller, and finds its descriptor in the
    variable of this name."""
    command: list[str] = field(default_factory=list)
    """What each task runs. No shell reads it."""
    cpus: float | None = None
    """This and the next are all that the allocation has, if left out."""
    env: dict[str, str] | None = None
    """Replaces the allocation's environment, except the variables that describe its
    machine."""
    gpus: int | None = None
    image: str | None = None
    """The tasks share a container of this image. Its variables replace those of
    `env`, its working folder is the default, and its entrypoint is not run."""
    overlap: bool = False
    """It neither waits for its share nor keeps other steps from it."""
    registry_auth: RegistryAuth | None = None
    soft_limits: SoftLimits | None = None
    tasks: list[StepTask] = field(default_factory=list)
    """Without tasks the step only takes its share. It can be given them later."""
    umask: int | None = None
    volumes: list[Volume] = field(default_factory=list)
    wait_ms: int = 0
    """If other steps have its share, wait so long for it."""
    workdir: str | None = None
    """This and the next two are the allocation's if left out."""


@dataclass(kw_only=True, slots=True)
class StepEvent:
    """Some output of a task, or its end, which comes after all of its output."""

    task: int
    """Its place in the step's `tasks`."""
    data: bytes = b""
    exit_code: int | None = None
    """This and `message` are as in `ExecOutput`."""
    message: str = ""
    signal: int | None = None
    """Set if a signal ended the task."""
    stream: str | None = None


@dataclass(kw_only=True, slots=True)
class StepNews:
    events: list[StepEvent] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class StepNumber:
    """It counts from 0, and is never given twice in one allocation."""

    number: int


@dataclass(kw_only=True, slots=True)
class StepStarted:
    waits_for: str | None = None
    """Set if nothing was done yet, since its share is taken or its image is on its
    way. Ask again."""


@dataclass(kw_only=True, slots=True)
class StepTask:
    env: dict[str, str] = field(default_factory=dict)
    """These are set on top of the step's variables."""
    gpus: list[int] | None = None
    """Which of the step's GPUs it is told to use, counted from 0. All if left out."""
    pty: TerminalSize | None = None
    stderr: str | None = None
    stdin: bool = False
    """Its stdin stays open for `write`. Otherwise it is empty."""
    stdout: str | None = None
    """This and the next name files that the task opens itself, in the place of
    output for the caller."""
    truncate: bool = False
    """Those files are emptied first."""


@dataclass(kw_only=True, slots=True)
class Submit:
    job: JobSpec
    token: str | None = None
    """Any short text. A user's submits with the same token make one job."""


@dataclass(kw_only=True, slots=True)
class Submitted:
    """The job is stored."""

    id: str


@dataclass(kw_only=True, slots=True)
class Subscribe:
    """Starts a session. Subscribing again takes over the name and its tasks, and
    clears offers, demand and filters."""

    failover_secs: float | None = None
    """How long its tasks outlive its silence; 3600 if left out."""
    preemptible: bool = False
    roles: list[str] = field(default_factory=list)
    """Empty means the role that bears the user's name."""
    suppressed: bool = False


@dataclass(kw_only=True, slots=True)
class Subscribed:
    session: int


@dataclass(kw_only=True, slots=True)
class Task:
    id: str
    resources: Resources
    ahead: bool = False
    """It takes nothing of the offer, and starts in the place of an earlier task of
    this call and offer that is like it. If none ends within half a second, it is
    `lost` with `not_reached`."""
    command: list[str] = field(default_factory=list)
    """The program and its arguments. No shell reads them. With an image they follow
    its entrypoint, and if there are none, the image's own command does."""
    entrypoint: list[str] | None = None
    """Replaces the image's entrypoint, and drops the image's command. Empty means
    none."""
    env: dict[str, str] = field(default_factory=dict)
    grace_secs: float | None = None
    """Between SIGTERM and SIGKILL when Tender ends the task; 10 if left out."""
    image: str | None = None
    """A registry reference, `docker-archive:FILE` or `oci-archive:FILE`. A task that
    leaves it out has that of its offer's want."""
    labels: dict[str, str] = field(default_factory=dict)
    live_output: bool = False
    """Its owner reads its logs with `live` as it runs. What its agent cannot store
    then waits for that reader, and so does the task."""
    offer: str | None = None
    """May be left out when the call names one offer."""
    output: str | None = None
    """A file to append stdout and stderr to, which is opened as the task's user and
    never capped. A task's is an absolute path. A job's may be relative to
    `workdir`, and in it `%j` or `%A` is the job's id, `%a` the index and `%%` a
    percent sign."""
    port_numbers: list[int] = field(default_factory=list)
    """Ports picked from the offer. Tender picks any more that `resources` asks for."""
    preemptible: bool | None = None
    """As the offer's want, or else the framework, if left out."""
    pty: TerminalSize | None = None
    """It runs on a terminal of this size, which its owner can type on and resize.
    All that the terminal shows is captured as stdout. A job may have this only if
    it has one task."""
    registry_auth: RegistryAuth | None = None
    script: Script | None = None
    soft_limits: SoftLimits | None = None
    stdin: bool = False
    """Its stdin stays open for its owner to write to. Otherwise it is empty. A job
    may have this only if it has one task."""
    time_limit_secs: float | None = None
    """As the offer's want if left out."""
    umask: int | None = None
    """Up to 0o777; 0o022 if left out."""
    user: str | None = None
    """Whom the task belongs to and runs as. Only the batch framework may name
    another user."""
    volumes: list[Volume] = field(default_factory=list)
    """What the container sees of the agent's files, beside `workdir` and the
    sandbox."""
    warning: Warning | None = None
    """Does nothing without a time limit, the task's own or its role's."""
    workdir: str | None = None
    """An absolute path. The task's sandbox if left out."""


@dataclass(kw_only=True, slots=True)
class TaskCopy:
    """A task that is the same as another, but for these fields."""

    id: str
    ahead: bool = False
    """As in `Task`, whatever the other has."""
    env: dict[str, str] = field(default_factory=dict)
    """These are set on top of the other's variables."""
    idle: bool = False
    """It runs nothing of the other's, and only holds its resources for steps until
    it is killed."""
    offer: str | None = None
    """May be left out when the call names one offer."""
    output: str | None = None
    """Absolute, or relative to the folder of the other's `output`. The same file if
    left out."""
    port_numbers: list[int] = field(default_factory=list)
    """It has none of the other's."""


@dataclass(kw_only=True, slots=True)
class TaskCounts:
    """How many of a job's indexes are in each state."""

    cancelled: int = 0
    failed: int = 0
    finished: int = 0
    queued: int = 0
    running: int = 0
    total: int = 0


@dataclass(kw_only=True, slots=True)
class TaskRow:
    agent: str
    framework: str
    role: str
    state: str
    task: str
    user: str
    gpus: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    launch: str = ""
    ports: list[int] = field(default_factory=list)
    reason: str | None = None
    resources: Resources = field(default_factory=lambda: Resources())


@dataclass(kw_only=True, slots=True)
class TaskRowPage:
    items: list[TaskRow]
    next: str | None = None
    """Set while there may be more."""


@dataclass(kw_only=True, slots=True)
class TaskUse:
    samples: list[UseSample] = field(default_factory=list)
    """Oldest first. The longer the task has run, the further apart they are. While
    it runs, the last is of this moment."""


@dataclass(kw_only=True, slots=True)
class TerminalSize:
    columns: int
    rows: int


@dataclass(kw_only=True, slots=True)
class TimeRange:
    """An estimate, in time from now."""

    earliest_secs: float
    latest_secs: float


@dataclass(kw_only=True, slots=True)
class Trouble:
    """Tasks fail to start on this agent, and start on others."""

    agent: str
    message: str
    reason: str


@dataclass(kw_only=True, slots=True)
class Update:
    """A task's state. A final update is sent again until it is acknowledged."""

    final: bool
    state: str
    task: str
    version: int
    """Rises with each change, also when the task's id is used again."""
    agent: str | None = None
    cpu_secs: float | None = None
    exit_code: int | None = None
    gpu_fault: bool = False
    """It failed while one of its GPUs was out of service."""
    gpu_idle_secs: float | None = None
    """The part of its GPU time, so far, in which a GPU was idle."""
    gpu_share: float | None = None
    """How much of its GPU it holds, if it has only one."""
    gpus: list[str] = field(default_factory=list)
    idle_secs: float | None = None
    """While it runs: for how long all its GPUs had been idle when its agent said so."""
    launch: str | None = None
    """Names this run of the task when asking its agent for logs."""
    message: str = ""
    peak_mem_mib: int | None = None
    """What it used; known at the end of a task that ran."""
    ports: list[int] = field(default_factory=list)
    reason: str | None = None
    run_secs: float | None = None
    """From its start to its end. GPU time is this times its GPUs."""
    signal: int | None = None
    standstill: Standstill | None = None
    """While it runs: it has GPUs, and shows no sign of progress."""
    stderr_bytes: int = 0
    stderr_tail: str = ""
    """The end of its stderr, unless it finished."""
    stdout_bytes: int = 0
    """How much it wrote; known once it has ended."""
    time_limit_secs: float | None = None
    """Its own, or its role's."""


@dataclass(kw_only=True, slots=True)
class UpdateJob:
    """What is left out is kept."""

    id: str
    cpus: float | None = None
    """This and the next two can change only while none of the job's tasks runs."""
    gpus: float | None = None
    mem_mib: int | None = None
    name: str | None = None
    priority: int | None = None
    time_limit_secs: float | None = None
    """For later attempts, and for those that run with a shorter limit. Only an
    administrator may exceed the role's maximum."""
    token: str | None = None
    """As in `ChangeJob`."""


@dataclass(kw_only=True, slots=True)
class UpdateRef:
    """An update, and with it every earlier one of that task."""

    task: str
    version: int


@dataclass(kw_only=True, slots=True)
class Usage:
    """Of all attempts, however they ended. Those that still run count only for what
    they have held."""

    cpu_held_secs: float = 0
    """The time that each ran, times the CPUs that it held, busy or not."""
    cpu_secs: float = 0
    """Time that CPUs spent working for them."""
    gpu_idle_secs: float = 0
    """The part of that in which a GPU was idle."""
    gpu_secs: float = 0
    """The time that each ran, times the GPUs that it held, busy or not."""
    peak_mem_mib: int = 0
    """The most that any one of them held."""
    run_secs: float = 0
    """The time that each ran, added up."""


@dataclass(kw_only=True, slots=True)
class UsageRow:
    """All of one user's jobs in one role, also those that are no longer kept."""

    role: str
    user: str
    jobs: int = 0
    """How many were submitted."""
    usage: Usage = field(default_factory=lambda: Usage())


@dataclass(kw_only=True, slots=True)
class UsageRowPage:
    items: list[UsageRow]
    next: str | None = None
    """Set while there may be more."""


@dataclass(kw_only=True, slots=True)
class UseSample:
    at_ms: int
    cpu_secs: float = 0
    """Since the task began."""
    gpu_mem_mib: int | None = None
    gpu_utilisation: int | None = None
    """The mean over its GPUs, in percent. This and the next count all tasks on a
    shared GPU."""
    mem_mib: int = 0
    """Less the files in the page cache that it has not used lately."""


@dataclass(kw_only=True, slots=True)
class UserRow:
    account: str
    """The Unix account of their tasks, on agents with no `--run-as`."""
    default_role: str
    """Of jobs and frameworks that name none."""
    name: str
    admin: bool = False
    roles: list[str] = field(default_factory=list)
    """The roles that they may use, with all beneath them. An administrator may use
    any."""


@dataclass(kw_only=True, slots=True)
class UserRowPage:
    items: list[UserRow]
    next: str | None = None
    """Set while there may be more."""


@dataclass(kw_only=True, slots=True)
class Volume:
    """A folder or a file of the agent's machine, mounted in a container with the
    user's own rights."""

    source: str
    """An absolute path on the agent."""
    read_only: bool = False
    target: str | None = None
    """An absolute path in the container; `source` if left out."""


@dataclass(kw_only=True, slots=True)
class Want:
    """A number of tasks of one shape."""

    id: str
    resources: Resources
    avoid: list[str] = field(default_factory=list)
    """Agents that it is not to be offered, such as those on which its tasks cannot
    start."""
    constraints: list[str] = field(default_factory=list)
    count: int | None = None
    """How many at once, counting those whose final update is not yet acknowledged; 1
    if left out."""
    gang: bool = False
    """All `count` are offered together, and only while none lives."""
    gpu_mem_mib: int | None = None
    """With `gpus`, only GPUs of which each task gets at least so much memory.
    Without, each task gets so much of one GPU, or a MIG slice that has it."""
    image: str | None = None
    """As in `Task`. It is offered only agents that can run images."""
    mig: str | None = None
    """Each task gets a MIG slice of this profile, such as `1g.10gb`, in place of
    `gpus`."""
    near: str | None = None
    """Its gang's agents have as few values of this attribute as can be, once it has
    room."""
    preemptible: bool | None = None
    """As the framework subscribed if left out."""
    priority: int = 0
    """Higher goes first among one user's jobs, or one framework's wants, in a role.
    Up to the role's `max_priority` it also counts against other users there."""
    role: str | None = None
    """If it is left out, a job has its user's default role, and a want its
    framework's first."""
    spread: bool = False
    """Each member of its gang gets an agent of its own."""
    time_limit_secs: float | None = None
    """For each attempt of each task. Its role's default if left out, and never more
    than its role's maximum."""
    urgent: bool = False
    """It goes first, and may take the place of ordinary jobs. Its role needs
    `may_preempt`."""
    user: str | None = None
    """Whom its tasks will belong to, if not the framework's user. A fraction of a
    GPU goes beside another user's only if nothing else fits."""
    waiting_since_ms: int | None = None
    """When the work that it would launch next was queued. Only the batch framework
    may give it."""
    within: str | None = None
    """All of its gang's agents have the same value of this attribute, such as
    `rack`."""


@dataclass(kw_only=True, slots=True)
class Warning:
    """A signal to a task, once, shortly before its time limit. It goes only to the
    processes that handle it."""

    before_secs: float
    signal: str | int
    to: str | None = None
    """All of the task's processes if left out."""


@dataclass(kw_only=True, slots=True)
class Warnings:
    """What any reply but a refusal may also hold."""

    warnings: list[Problem] = field(default_factory=list)


@dataclass(kw_only=True, slots=True)
class WhyFramework:
    framework: str
    user: str | None = None
    """The caller if left out."""
    wants: list[str] = field(default_factory=list)
    """Empty means all."""


@dataclass(kw_only=True, slots=True)
class WriteInput:
    """Writes to stdin. What lies before `InputTaken::offset` is skipped, so nothing
    is doubled."""

    launch: str
    """From the task's update."""
    channel: bool = False
    """It goes to that task's channel, and not to its stdin."""
    data: bytes = b""
    end: bool = False
    """The end of file follows `data`."""
    exec: str | None = None
    """The task's own stdin if left out."""
    offset: int = 0
    """Of `data`, in all that has been written."""
    task: int = 0
    """Which of a step's tasks is written to."""
    wait_ms: int = 0
    """If `data` does not fit, wait so long for the reader."""
