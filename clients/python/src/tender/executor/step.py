"""The bytes to and from a worker, which is an `exec` step of a task that only waits.

Unlike a task's output, a step's is not stored, and only the task's owner can read it.
"""

import asyncio
import codecs
import sys
from typing import TypeVar

from .. import messages as m
from ..bus import Bus, check_name, persist
from ..errors import TenderError, WorkerLost
from . import worker

T = TypeVar("T")
HOLDER = [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"]
NAME = "worker"
MAX_WRITE_BYTES = 256 * 1024
WAIT_MS = 1000
PATIENCE = 10
"""By then the agent has ended a step whose caller it has not heard."""
TAIL_LETTERS = 2000


def _command() -> list[str]:
    # The shell moves the channel aside before Python, or any hook of it, can print.
    aside = f'exec "$@" {worker.CALLS_FD}<&0 {worker.FRAMES_FD}>&1 </dev/null >&2'
    python = [sys.executable, "-P", "-u", worker.__file__, *map(str, sys.path)]
    return ["/bin/sh", "-c", aside, "sh", *python]


class Step:
    def __init__(self, bus: Bus, agent: str, launch: str) -> None:
        self.agent = check_name("agent name", agent)
        self.written = 0
        self._bus = bus
        self._launch = launch
        self._output = asyncio.StreamReader()
        self._end = ""

    async def _ask(self, operation: str, body: object, reply: type[T]) -> T:
        subject = f"tender.v1.api.{self._bus.user}.attach.{self.agent}.{operation}"
        who = f"agent {self.agent}"
        return await persist(
            lambda: self._bus.request(subject, body, reply, wait_ms=WAIT_MS, who=who),
            PATIENCE,
        )

    async def start(self) -> None:
        start = m.Exec(launch=self._launch, exec=NAME, command=_command())
        await self._ask("exec", start, m.Empty)

    async def pump(self) -> None:
        """Reads until the worker is gone. That also tells the agent that we are here."""
        read = m.ReadExec(launch=self._launch, exec=NAME, wait_ms=WAIT_MS)
        decoder, tail = codecs.getincrementaldecoder("utf-8")("replace"), ""
        try:
            while True:
                got = await self._ask("read", read, m.ExecOutput)
                read.stdout_offset += len(got.stdout)
                read.stderr_offset += len(got.stderr)
                if printed := decoder.decode(got.stderr):
                    print(printed, end="", file=sys.stderr, flush=True)
                    tail = (tail + printed)[-TAIL_LETTERS:]
                self._output.feed_data(got.stdout)
                if got.exit_code is not None:
                    self._end = got.message or f"it exited with code {got.exit_code}"
                    self._end += f"; it last printed:\n{tail.rstrip()}" if tail else ""
                    break
        except TenderError as error:
            self._end = str(error)
        self._output.feed_eof()

    def check(self) -> None:
        if self._end:
            raise WorkerLost(self._end)

    async def write(self, data: bytes) -> None:
        """If the worker has gone, `read_frame` says why."""
        start = self.written
        while (done := self.written - start) < len(data):
            write = m.WriteInput(
                launch=self._launch,
                exec=NAME,
                offset=self.written,
                data=data[done : done + MAX_WRITE_BYTES],
                wait_ms=WAIT_MS,
            )
            taken = await self._ask("write", write, m.InputTaken)
            self.written = taken.offset
            if taken.closed:
                return

    async def read_frame(self) -> tuple[int, float, bytes]:
        try:
            header = await self._output.readexactly(worker.HEADER.size)
            kind, secs, length = worker.HEADER.unpack(header)
            return kind, secs, await self._output.readexactly(length)
        except asyncio.IncompleteReadError:
            raise WorkerLost(self._end) from None
