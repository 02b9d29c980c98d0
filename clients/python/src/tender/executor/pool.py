"""The framework: it keeps as many workers as the calls need, and feeds them."""

import asyncio
import contextlib
import itertools
import pickle
import time
import uuid
from collections import Counter, deque
from concurrent.futures import CancelledError
from dataclasses import dataclass, field

from .. import messages as m
from ..bus import OUTAGE_PATIENCE, log
from ..client import connect
from ..connection import Connection
from ..errors import CannotConnect, Refused, TenderError, WorkerLost
from ..in_job import NO_FRAMEWORKS, JobBus
from . import worker
from .calls import Call, Calls, Raised
from .step import Step

FAILOVER_SECS = 30
"""How long the tasks of a caller that was killed hold their resources."""
BATCH_SECS = 0.05
MAX_BATCH = 1000
FAILED_STARTS_PER_AGENT = 3
MAX_AGENTS_TRIED = 6
TICK = 1.0
EXPLAIN_AFTER = 10.0
END_PATIENCE = 2.0
TEARDOWN_PATIENCE = 15.0


@dataclass
class _Worker:
    task: str
    last: m.Update | None = None
    has_started: asyncio.Event = field(default_factory=asyncio.Event)
    """Or it never will."""
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)
    is_ready: bool = False
    batch: deque[Call] = field(default_factory=deque)
    """The calls that it has yet to answer."""
    batch_offset: int = 0
    """Where they begin in what it is sent."""


async def _happens(event: asyncio.Event, within: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(within):
            await event.wait()
    return event.is_set()


class Pool:
    def __init__(self, calls: Calls, spec: m.JobSpec, most: int, idle: float) -> None:
        self.name = f"executor-{uuid.uuid4().hex[:12]}"
        self._calls = calls
        self._spec = spec
        self._most = most
        self._idle = idle
        self._numbers = itertools.count(1)
        self._workers: dict[str, _Worker] = {}
        self._changed = asyncio.Event()
        self._is_interrupted = False
        # By agent, since the last worker that it started well.
        self._failed_starts: Counter[str] = Counter()
        self._why_no_start = ""

    async def start(self, connection: Connection | None) -> None:
        try:
            # It is a framework, so a job's socket is of no use to it.
            connection = connection or Connection.from_env()
        except CannotConnect as failure:
            if JobBus.from_env():
                raise Refused("unsupported", f"{NO_FRAMEWORKS}; {failure}") from failure
            raise
        self._client = await connect(connection)
        try:
            if error := self._hopeless(await self._client.fit(self._want())):
                raise error
            subscribe = m.Subscribe(
                failover_secs=FAILOVER_SECS,
                roles=[self._spec.role] if self._spec.role else [],
            )
            self._driver = await self._client.driver(
                self.name, subscribe, patience=OUTAGE_PATIENCE
            )
        except BaseException:
            await self._client.close()
            raise
        loop = asyncio.get_running_loop()
        self._calls.wake = lambda: loop.call_soon_threadsafe(self._wake)
        self._running = loop.create_task(self._run())

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _run(self) -> None:
        failure: BaseException | None = None
        try:
            async with asyncio.TaskGroup() as self._group:
                self._group.create_task(self._listen())
                self._group.create_task(self._watch())
                await self._scale()
                raise _Done
        except ExceptionGroup as group:
            failure = next(
                (it for it in group.exceptions if type(it) is not _Done), None
            )
        if self._is_interrupted:
            failure = CancelledError("the executor was interrupted")
        try:
            async with asyncio.timeout(TEARDOWN_PATIENCE):
                await self._driver.teardown()
        except (TenderError, TimeoutError) as error:
            log.warning("%s leaves its workers to time out: %r", self.name, error)
        finally:
            self._calls.finish(failure)
            await self._client.close()

    async def _scale(self) -> None:
        while not self._is_interrupted:
            # Read first, since no call is added once it is set.
            is_closed = self._calls.is_closed
            busy = sum(bool(it.batch) for it in self._workers.values())
            needed = self._calls.count_waiting() + busy
            if is_closed and not needed:
                return
            for _ in range(min(needed, self._most) - len(self._workers)):
                new = _Worker(f"worker-{next(self._numbers)}")
                self._workers[new.task] = new
                self._group.create_task(self._employ(new))
            # Only the first call that waits wakes us, so look again soon for more.
            may_grow = needed and len(self._workers) < self._most
            await _happens(self._changed, BATCH_SECS if may_grow else TICK)

    async def _listen(self) -> None:
        async for update in self._driver:
            if isinstance(update, m.Update) and (it := self._workers.get(update.task)):
                it.last = update
                if update.final or update.state != "staging":
                    it.has_started.set()
                if update.final:
                    it.has_ended.set()

    def _want(self) -> m.Want:
        failed = self._failed_starts.items()
        avoid = sorted(it for it, count in failed if count >= FAILED_STARTS_PER_AGENT)
        return m.Want(
            # A want that has tasks cannot be changed.
            id=f"workers-{hash(tuple(avoid)):x}" if avoid else "workers",
            resources=self._spec.resources,
            gpu_mem_mib=self._spec.gpu_mem_mib,
            mig=self._spec.mig,
            role=self._spec.role,
            constraints=self._spec.constraints,
            preemptible=self._spec.preemptible,
            time_limit_secs=self._spec.time_limit_secs,
            avoid=avoid,
        )

    def _hopeless(self, standing: m.Standing) -> TenderError | None:
        avoided = len(self._want().avoid)
        if avoided >= MAX_AGENTS_TRIED or (avoided and standing.never_fits):
            return WorkerLost(
                f"no worker can start; the last failed {self._why_no_start}"
            )
        if standing.never_fits:
            causes = "; ".join(it.message for it in standing.causes)
            return Refused("never_fits", f"no agent can run a worker: {causes}")
        return None

    async def _watch(self) -> None:
        """While calls wait and no worker is ready, fails them if none ever will be."""
        since: float | None = time.monotonic()
        while True:
            await asyncio.sleep(TICK)
            if not self._is_starved():
                since = time.monotonic()
                continue
            try:
                standing = await self._client.fit(self._want())
            except TenderError as error:
                if not error.transient:
                    raise
                # The driver decides when an outage has lasted too long.
                continue
            if self._is_starved() and (hopeless := self._hopeless(standing)):
                self._calls.fail_waiting(hopeless)
                self._failed_starts.clear()
                self._wake()
            elif since and time.monotonic() > since + EXPLAIN_AFTER:
                hint = f"`tender why --framework {self.name}` says why"
                log.warning("the calls are still waiting for a worker: %s", hint)
                since = None

    def _is_starved(self) -> bool:
        is_served = any(it.is_ready for it in self._workers.values())
        return not is_served and self._calls.count_waiting() > 0

    async def _employ(self, it: _Worker) -> None:
        """One worker's whole life."""
        spec, step = self._spec, None
        task = m.Task(
            id=it.task,
            command=spec.command,
            resources=spec.resources,
            env=spec.env,
            workdir=spec.workdir,
            umask=spec.umask,
            soft_limits=spec.soft_limits,
        )
        await self._driver.queue(self._want(), [task])
        while not await _happens(it.has_started, TICK) and self._calls.count_waiting():
            pass
        try:
            if it.has_started.is_set() and (last := it.last):
                if last.final or not (last.agent and last.launch):
                    raise WorkerLost(last.message)
                step = Step(self._client._bus, last.agent, last.launch)
                await self._serve(it, step)
            self._dismiss(it)
        except TenderError as error:
            self._dismiss(it)
            await self._on_lost(it, step, str(error))
        finally:
            self._calls.put_back(it.batch)
            del self._workers[it.task]

    def _dismiss(self, it: _Worker) -> None:
        if not it.has_ended.is_set():
            # Apart, so that its calls need not wait for a server that is away.
            self._group.create_task(self._driver.kill([it.task]))

    async def _on_lost(self, it: _Worker, step: Step | None, cause: str) -> None:
        was_idle, it.is_ready = it.is_ready and not it.batch, False
        # The task's end may know more, such as that it ran out of memory.
        await _happens(it.has_ended, END_PATIENCE)
        end = it.last
        assert end, "only a worker that has been heard of can be lost"
        if end.final and end.reason != "kill_requested":
            cause = f"{end.message} ({end.reason})"
        cause = f"on {end.agent}: {cause}" if end.agent else f"to launch: {cause}"
        log.warning("%s was lost %s", it.task, cause)
        if step and it.batch and step.written > it.batch_offset:
            self._calls.on_lost(it.batch, cause)
            it.batch.clear()
        elif not (was_idle or (step and step.written) or end.state == "preempted"):
            if not end.agent and end.state == "failed":
                self._calls.fail_waiting(WorkerLost(f"a worker failed {cause}"))
            elif end.agent:
                self._failed_starts[end.agent] += 1
                self._why_no_start = cause

    async def _serve(self, it: _Worker, step: Step) -> None:
        """Returns once the worker has been idle for long enough."""
        await step.start()
        pumping = self._group.create_task(step.pump())
        pumping.add_done_callback(lambda _: self._wake())
        try:
            await step.read_frame()
            it.is_ready = True
            size, function, idle_until = 1, b"", time.monotonic() + self._idle
            while True:
                step.check()
                # It leaves the other workers their share.
                share = -(-self._calls.count_waiting() // len(self._workers))
                it.batch, it.batch_offset = (
                    self._calls.take(min(size, share)),
                    step.written,
                )
                if not it.batch:
                    if not await _happens(self._changed, idle_until - time.monotonic()):
                        return
                    continue
                pairs = []
                for call in it.batch:
                    is_known = call.function == function
                    pairs.append((b"" if is_known else call.function, call.arguments))
                    function = call.function
                await step.write(pickle.dumps(pairs))
                del pairs, call
                self._failed_starts.pop(step.agent, None)
                secs_each = max(await self._collect(it.batch, step), 1e-6)
                size = max(1, min(4 * size, MAX_BATCH, int(BATCH_SECS / secs_each)))
                idle_until = time.monotonic() + self._idle
                if self._calls.is_closed and not self._calls.count_waiting():
                    self._wake()
        finally:
            pumping.cancel()

    async def _collect(self, batch: deque[Call], step: Step) -> float:
        """Empties the batch, and returns the mean seconds of the calls that ran."""
        ran, total = 0, 0.0
        while batch:
            kind, secs, body = await step.read_frame()
            if kind == worker.HANDED_BACK:
                self._calls.put_back(reversed([batch.pop() for _ in body]))
                continue
            outcome = Raised(body, step.agent) if kind == worker.RAISED else body
            self._calls.settle(batch.popleft(), outcome)
            ran, total = ran + 1, total + secs
        return total / max(ran, 1)


class _Done(Exception):
    """Ends the task group."""
