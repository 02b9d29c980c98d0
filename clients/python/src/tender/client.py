"""Jobs, listings and the way to a framework's driver."""

import uuid
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self, TypeVar

from . import messages as m
from . import values
from .bus import OUTAGE_PATIENCE, POLL_MS, Bus, check_name, persist, trace_headers
from .connection import Connection
from .driver import Driver
from .errors import BadMessage
from .in_job import JobBus
from .logs import LogReader, Output

T = TypeVar("T")
FINAL_JOB_STATES = ("finished", "failed", "cancelled")


async def connect(
    connection: Connection | None = None,
    *,
    patience: float | None = None,
    traceparent: str | None = None,
) -> "Client":
    """Connects as the `tender` command does, unless given a `connection`.

    Inside a job that takes no credentials: it acts as the job's owner, with none of an
    administrator's rights, and cannot be a framework.

    A request is repeated for `patience` seconds while the cluster cannot answer it: 10
    unless given, or 600 as a job's owner, since nobody is there to try again.
    With a W3C `traceparent`, its jobs and its drivers' tasks are in that trace.
    """
    if not connection and (in_job := JobBus.from_env()):
        return Client(in_job, OUTAGE_PATIENCE if patience is None else patience)
    connection = connection or Connection.from_env()
    bus = await Bus.dial(connection, traceparent)
    return Client(bus, 10 if patience is None else patience)


class Client:
    """One user's connection, which is made again until it is closed."""

    def __init__(self, bus: Bus, patience: float) -> None:
        self._bus = bus
        self._patience = patience

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._bus.close()

    @property
    def user(self) -> str:
        return self._bus.user

    async def driver(
        self,
        name: str,
        subscribe: m.Subscribe | None = None,
        *,
        classic_offers: bool = False,
        manual_acks: bool = False,
        patience: float = 3600,
    ) -> Driver:
        """Takes over the framework of this name. The tasks that it has come as updates.

        With `classic_offers` it is offered whatever is free, until its first `demand`
        or `queue`. With `manual_acks` final updates are left to `Driver.ack`. It stops
        once the cluster has failed to answer for `patience` seconds.
        """
        driver = Driver(
            self._bus,
            check_name("framework name", name),
            subscribe or m.Subscribe(),
            classic_offers=classic_offers,
            manual_acks=manual_acks,
            patience=patience,
        )
        await driver._start(self._patience)
        return driver

    async def submit(
        self,
        job: m.JobSpec,
        *,
        token: str | None = None,
        traceparent: str | None = None,
    ) -> str:
        """Returns the job's id once it is stored. Submits with one token make one job.

        With a W3C `traceparent`, the job is in that trace.
        """
        submit = m.Submit(job=job, token=token or uuid.uuid4().hex)
        headers = trace_headers(traceparent)
        return (await self._ask("job.submit", submit, m.Submitted, headers=headers)).id

    async def status(
        self, job: str | int, *, with_spec: bool = False, with_history: bool = False
    ) -> m.JobStatus:
        get = m.GetJob(id=str(job), with_spec=with_spec, with_history=with_history)
        return await self._ask("job.status", get, m.JobStatus)

    async def wait(self, job: str | int) -> m.JobStatus:
        """Returns when the job has ended. It outlasts an outage of ten minutes."""
        status, get = await self.status(job), m.GetJob(id=str(job), wait_ms=POLL_MS)
        while status.job.state not in FINAL_JOB_STATES:
            status = await self._ask("job.status", get, m.JobStatus, POLL_MS)
        return status

    async def follow(self, job: str | int) -> AsyncGenerator[m.Attempt, None]:
        """Each attempt's start, and its end, which has a `verdict`, until the job ends."""
        async for progress in self._progress(job, follow=True):
            for attempt in progress.attempts:
                yield attempt

    def logs(
        self, job: str | int, *, follow: bool = False
    ) -> AsyncGenerator[Output, None]:
        """The job's output from its beginning: up to now, or with `follow` to its end."""
        return LogReader(self._bus, follow).read(self._progress(job, follow))

    async def cancel(
        self,
        job: str | int,
        indexes: values.Indexes | None = None,
        *,
        reason: str | None = None,
    ) -> m.JobRow:
        """Cancels the job, or only `indexes` such as "3,7-9". It ends when its tasks have."""
        text = None if indexes is None else values.indexes(indexes)
        cancel = m.CancelJob(id=str(job), indexes=text, reason=reason)
        return await self._ask("job.cancel", cancel, m.JobRow)

    async def update(
        self,
        job: str | int,
        *,
        name: str | None = None,
        priority: int | None = None,
        time: values.Time | None = None,
        cpus: float | None = None,
        mem: str | None = None,
        gpus: float | None = None,
    ) -> m.JobRow:
        """What is left out is kept. Resources change only while no task runs."""
        update = m.UpdateJob(
            id=str(job),
            name=name,
            priority=priority,
            time_limit_secs=None if time is None else values.seconds(time),
            cpus=cpus,
            mem_mib=None if mem is None else values.mib(mem),
            gpus=gpus,
            token=uuid.uuid4().hex,
        )
        return await self._ask("job.update", update, m.JobRow)

    async def hold(self, job: str | int, *, reason: str | None = None) -> m.JobRow:
        """No more of its tasks start until it is released."""
        return await self._change("job.hold", job, reason)

    async def release(self, job: str | int, *, reason: str | None = None) -> m.JobRow:
        return await self._change("job.release", job, reason)

    async def requeue(self, job: str | int, *, reason: str | None = None) -> m.JobRow:
        """Ends what runs, and queues that again at no cost to its retries."""
        return await self._change("job.requeue", job, reason)

    async def _change(
        self, operation: str, job: str | int, reason: str | None
    ) -> m.JobRow:
        change = m.ChangeJob(id=str(job), reason=reason, token=uuid.uuid4().hex)
        return await self._ask(operation, change, m.JobRow)

    async def why(self, job: str | int) -> m.JobExplanation:
        """Why it waits, or why it failed."""
        return await self._ask("job.why", m.JobRef(id=str(job)), m.JobExplanation)

    async def why_framework(
        self, name: str, *, user: str | None = None, wants: Sequence[str] = ()
    ) -> m.Explanation:
        question = m.WhyFramework(framework=name, user=user, wants=list(wants))
        return await self._ask("why", question, m.Explanation)

    async def fit(self, want: m.Want) -> m.Standing:
        """How a want would stand. Nothing is offered."""
        return await self._ask("fit", want, m.Standing)

    async def whoami(self) -> m.Identity:
        """The caller as the cluster sees them, with the roles that they may use."""
        return await self._ask("whoami", m.Empty(), m.Identity)

    async def set_role(self, change: m.SetRole) -> m.RoleSettings:
        return await self._ask("set_role", change, m.RoleSettings)

    async def fair_share(self, change: m.FairShare | None = None) -> m.FairShare:
        return await self._ask("fair_share", change or m.FairShare(), m.FairShare)

    async def jobs(self, **filters: Any) -> list[m.JobRow]:
        """Every user's jobs, oldest first. `filters` are the fields of `ListJobs`."""
        rows = await self._list("job.list", m.JobRowPage, m.ListJobs(**filters))
        # A job that is on its way into the archive can come twice.
        return sorted({it.id: it for it in rows}.values(), key=lambda it: int(it.id))

    async def usage(
        self, *, since_ms: int | None = None, until_ms: int | None = None
    ) -> list[m.UsageRow]:
        period = m.ListUsage(since_ms=since_ms, until_ms=until_ms)
        return await self._list("job.usage", m.UsageRowPage, period)

    async def agents(self) -> list[m.AgentRow]:
        return await self._list("agents", m.AgentRowPage)

    async def tasks(self, *, all: bool = False) -> list[m.TaskRow]:
        """The live tasks, and with `all` also those that ended lately."""
        return await self._list("tasks", m.TaskRowPage, m.List(all=all))

    async def frameworks(self) -> list[m.FrameworkRow]:
        return await self._list("frameworks", m.FrameworkRowPage)

    async def roles(self) -> list[m.RoleRow]:
        return await self._list("roles", m.RoleRowPage)

    async def _ask(
        self,
        operation: str,
        body: object,
        reply: type[T],
        wait_ms: int = 0,
        headers: dict[str, str] | None = None,
    ) -> T:
        subject = f"tender.v1.api.{self.user}.{operation}"
        return await persist(
            lambda: self._bus.request(
                subject, body, reply, wait_ms=wait_ms, headers=headers
            ),
            max(OUTAGE_PATIENCE, self._patience) if wait_ms else self._patience,
        )

    async def _list(
        self,
        of: str,
        kind: type[Any],
        request: m.List | m.ListJobs | m.ListUsage | None = None,
    ) -> list[Any]:
        request, items = request or m.List(), []
        while True:
            page = await self._ask(of, request, kind)
            items.extend(page.items)
            if page.next is None:
                return items
            if page.next == request.after:
                raise BadMessage(f"the server gave the same page of {of} twice")
            request.after = page.next

    async def _progress(
        self, job: str | int, follow: bool
    ) -> AsyncGenerator[m.Progress, None]:
        request = m.Follow(id=str(job))
        while True:
            page = await self._ask("job.follow", request, m.Progress, request.wait_ms)
            yield page
            if not page.more and (page.job.state in FINAL_JOB_STATES or not follow):
                return
            request.cursor, request.wait_ms = page.cursor, POLL_MS if follow else 0
