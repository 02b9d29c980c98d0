"""A job's output, gathered from the agents of all its attempts."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass

from . import messages as m
from .bus import POLL_MS, Bus, check_name
from .errors import Refused, TenderError

AT_ONCE = 64
"""Reads under way, and ended attempts whose logs are being read."""
MAX_CHUNK_BYTES = 256 * 1024
MAX_LINE_BYTES = 1024 * 1024
PAUSE = 0.25


@dataclass(frozen=True, slots=True)
class Output:
    index: int
    stream: str
    """`stdout` or `stderr`."""
    data: bytes
    """Byte for byte if the job has one task, and in whole lines if it has several.

    A carriage return ends a line too.
    """
    missing: TenderError | None = None
    """If set, why the rest of this log cannot be read."""


@dataclass
class _Followed:
    attempt: m.Attempt
    agent: str
    launch: str
    after: list[asyncio.Task[None]]
    """The readers of the attempts that had ended when it began, whose output goes first."""
    reading: asyncio.Task[None] | None = None
    is_unmeasured: bool = False
    """It had started and was lost with its agent, which alone knows how much it wrote."""

    def is_read(self, stream: str, offset: int) -> bool:
        it = self.attempt
        written = it.stdout_bytes if stream == "stdout" else it.stderr_bytes
        return it.verdict is not None and offset >= written


class LogReader:
    """It reads only as fast as its output is taken, and a slow taker loses nothing."""

    def __init__(self, bus: Bus, follow: bool) -> None:
        self._bus = bus
        self._follow = follow
        self._mixed = False
        self._ready: asyncio.Queue[Output | Exception | None] = asyncio.Queue(AT_ONCE)
        self._reads = asyncio.Semaphore(AT_ONCE)
        self._live: dict[tuple[int, int], _Followed] = {}

    async def read(
        self, pages: AsyncIterator[m.Progress]
    ) -> AsyncGenerator[Output, None]:
        gathering = asyncio.create_task(self._gather(pages))
        try:
            while (item := await self._ready.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            gathering.cancel()

    async def _gather(self, pages: AsyncIterator[m.Progress]) -> None:
        ended: set[asyncio.Task[None]] = set()
        failure: Exception | None = None
        try:
            async with asyncio.TaskGroup() as readers:
                async for page in pages:
                    self._mixed = page.job.tasks.total > 1
                    for attempt in page.attempts:
                        if reading := self._on_attempt(attempt, readers, ended):
                            ended.add(reading)
                        # A single task's next attempt waits for the last one's output.
                        while len(ended) >= (AT_ONCE if self._mixed else 1):
                            _, ended = await asyncio.wait(
                                ended, return_when=asyncio.FIRST_COMPLETED
                            )
        except ExceptionGroup as group:
            failure = group.exceptions[0]
        await self._ready.put(failure)

    def _on_attempt(
        self,
        attempt: m.Attempt,
        readers: asyncio.TaskGroup,
        ended: set[asyncio.Task[None]],
    ) -> asyncio.Task[None] | None:
        """Returns the task that reads its logs, if it has ended."""
        key = attempt.index, attempt.number
        followed = self._live.pop(key, None)
        # The end of an attempt that was lost need not name its launch.
        if followed and attempt.launch in (None, followed.launch):
            followed.attempt = attempt
            followed.is_unmeasured = attempt.reason == "agent_lost"
        elif attempt.agent and attempt.launch:
            agent = check_name("agent name", attempt.agent)
            followed = _Followed(attempt, agent, attempt.launch, [*ended])
            followed.reading = readers.create_task(self._read_both(followed))
        else:
            return None
        if attempt.verdict is not None:
            return followed.reading
        self._live[key] = followed
        return None

    async def _read_both(self, followed: _Followed) -> None:
        async with asyncio.TaskGroup() as streams:
            for stream in ("stdout", "stderr"):
                streams.create_task(self._read_one(followed, stream))
        followed.after.clear()

    async def _read_one(self, followed: _Followed, stream: str) -> None:
        request = m.ReadLog(launch=followed.launch, stream=stream)
        index, pending, missing = followed.attempt.index, b"", None
        try:
            while chunk := await self._next_chunk(followed, request):
                if earlier := [it for it in followed.after if not it.done()]:
                    await asyncio.wait(earlier)
                request.offset += len(chunk.data)
                pending += chunk.data
                is_cut = self._mixed and len(pending) < MAX_LINE_BYTES
                # A progress bar ends its line with a carriage return alone.
                lines = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
                if cut := lines if is_cut else len(pending):
                    await self._ready.put(Output(index, stream, pending[:cut]))
                    pending = pending[cut:]
                is_caught_up = len(chunk.data) < MAX_CHUNK_BYTES
                has_ended = followed.attempt.verdict is not None
                if (
                    chunk.end
                    and has_ended
                    and not followed.is_read(stream, request.offset)
                ):
                    message = (
                        f"{followed.agent} has only its first {request.offset} bytes"
                    )
                    raise Refused("not_found", message)
                may_stop = followed.is_unmeasured or not self._follow
                if chunk.end or (is_caught_up and may_stop):
                    break
                if not chunk.data:
                    await asyncio.sleep(max(PAUSE, 0.002 * len(self._live)))
        except TenderError as error:
            missing = error
        if pending or missing:
            rest = pending + b"\n" if pending else b""
            await self._ready.put(Output(index, stream, rest, missing))

    async def _next_chunk(
        self, followed: _Followed, request: m.ReadLog
    ) -> m.LogChunk | None:
        subject = f"tender.v1.api.{self._bus.user}.logs.{followed.agent}"
        # When following, long enough for the agent to restart.
        deadline = time.monotonic() + (60 if self._follow else 2)
        while followed.is_unmeasured or not followed.is_read(
            request.stream, request.offset
        ):
            # With many live attempts, waiting reads would leave no room for the others.
            waits = self._follow and len(self._live) <= AT_ONCE // 3
            request.wait_ms = POLL_MS if waits else 0
            try:
                async with self._reads:
                    return await self._bus.request(
                        subject,
                        request,
                        m.LogChunk,
                        wait_ms=request.wait_ms,
                        who=f"agent {followed.agent}",
                    )
            except TenderError as error:
                is_awaited = self._follow and followed.attempt.verdict is None
                if not error.transient or not (
                    is_awaited or time.monotonic() < deadline
                ):
                    raise
            await asyncio.sleep(PAUSE)
        return None
