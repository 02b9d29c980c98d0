"""The way to the cluster from inside a job: lines of JSON over the agent's socket."""

import asyncio
import itertools
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Self

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from . import codec
from .bus import Bus
from .connection import NAME
from .errors import BadMessage, CannotConnect, NoAnswer, Refused

MAX_MESSAGE_BYTES = 1024 * 1024
MAX_BODY_BYTES = MAX_MESSAGE_BYTES - 4096
"""It leaves room for the rest of its line, and for the headers that the agent adds."""
NO_FRAMEWORKS = "a framework needs credentials of its own, also inside a job"


class JobBus(Bus):
    """It speaks as the job's owner, and connects whenever a request finds it cut off."""

    def __init__(self, path: Path, user: str, task: str) -> None:
        super().__init__(user)
        self._path = path
        self._task = task
        self._ids = itertools.count()
        # Each gets its answer, or why there is none.
        self._open: dict[int, asyncio.Future[dict[str, Any] | str]] = {}
        self._turn = asyncio.Lock()
        self._link: tuple[asyncio.StreamWriter, asyncio.Task[None]] | None = None
        self._is_closed = False

    @classmethod
    def from_env(cls) -> Self | None:
        """None outside a job, and if NATS_URL or NATS_CONTEXT names a cluster."""
        if os.environ.get("NATS_URL") or os.environ.get("NATS_CONTEXT"):
            return None
        names = "TENDER_JOB_SOCKET", "TENDER_JOB_USER", "TENDER_TASK_ID"
        path, user, task = (os.environ.get(name, "") for name in names)
        is_in_job = path and task and NAME.fullmatch(user)
        return cls(Path(path), user, task) if is_in_job else None

    async def close(self) -> None:
        self._is_closed = True
        if self._link:
            writer, reading = self._link
            writer.transport.abort()
            await asyncio.wait([reading])

    async def subscribe(
        self, subject: str, on_message: Callable[[Msg], Awaitable[None]]
    ) -> Subscription:
        raise Refused("unsupported", NO_FRAMEWORKS)

    async def _exchange(
        self,
        subject: str,
        payload: bytes,
        timeout: float,
        headers: dict[str, str],
        who: str,
    ) -> dict[str, Any]:
        """The socket carries no headers."""
        if len(payload) > MAX_BODY_BYTES:
            raise Refused("too_large", "the request is too large for NATS")
        id = next(self._ids)
        operation = subject.removeprefix(f"tender.v1.api.{self.user}.")
        head = codec.encode({"id": id, "task": self._task, "operation": operation})
        answer = self._open[id] = asyncio.Future[dict[str, Any] | str]()
        try:
            async with asyncio.timeout(timeout):
                await self._write(b'%s,"body":%s}\n' % (head[:-1], payload))
                outcome = await answer
        except OSError as error:
            outcome = str(error) or "the request timed out"
        finally:
            del self._open[id]
        if isinstance(outcome, dict):
            return outcome
        cause = f"the socket of this job's agent: {outcome}"
        raise NoAnswer(f"{who} is not answering ({cause})")

    async def _write(self, line: bytes) -> None:
        async with self._turn:
            if not self._is_closed and (not self._link or self._link[1].done()):
                # By a short alias, since an address holds only 108 bytes.
                folder = os.open(self._path.parent, os.O_RDONLY)
                try:
                    reader, writer = await asyncio.open_unix_connection(
                        f"/proc/self/fd/{folder}/{self._path.name}",
                        limit=2 * MAX_MESSAGE_BYTES,
                    )
                finally:
                    os.close(folder)
                self._link = writer, asyncio.create_task(self._read(reader, writer))
            if self._is_closed or not self._link:
                await self.close()
                raise CannotConnect("the connection is closed: connect again")
            writer = self._link[0]
            # First, so that retries do not pile up behind an agent that does not read.
            await writer.drain()
            writer.write(line)

    async def _read(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        cause = "it was closed"
        try:
            while line := await reader.readline():
                match codec.parse(line):
                    case {"id": int(id), "body": dict(body)}:
                        self._settle(id, body)
                    case _:
                        raise BadMessage("an answer has no id or no body")
        except (OSError, ValueError, BadMessage) as error:
            cause = str(error)
        finally:
            writer.transport.abort()
        for id in self._open:
            self._settle(id, cause)

    def _settle(self, id: int, outcome: dict[str, Any] | str) -> None:
        # Its caller may have given up.
        if (answer := self._open.get(id)) and not answer.done():
            answer.set_result(outcome)
