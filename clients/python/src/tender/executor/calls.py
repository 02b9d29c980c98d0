"""The calls that wait for a worker, and the delivery of their outcomes to their futures."""

import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from ..errors import BadMessage, Refused, WorkerLost

MAX_WAITING = 1_000_000
FULL_BATCH_BYTES = 256 * 1024


class RemoteTraceback(Exception):
    """The cause of an exception that a worker raised, which shows where it did."""


@dataclass(slots=True)
class Call:
    function: bytes
    arguments: bytes
    future: Future[Any] = field(default_factory=Future)
    is_suspect: bool = False
    """A worker was lost with it. From then on it goes alone, to show if it is to blame."""
    losses: int = 0


@dataclass(slots=True)
class Raised:
    pickled: bytes
    agent: str

    def load(self) -> BaseException:
        text, pickled = pickle.loads(self.pickled)
        try:
            error: BaseException = pickle.loads(pickled)
        except Exception as why:  # noqa: BLE001
            error = BadMessage(f"the call's exception cannot be unpickled: {why}")
        error.__cause__ = RemoteTraceback(f"on {self.agent}\n{text.rstrip()}")
        return error


Outcome = bytes | Raised | BaseException


class Calls:
    """Any thread may add and close. The pool's event loop does the rest."""

    def __init__(self, retries: int) -> None:
        self.wake: Callable[[], object] = lambda: None
        """Called when calls wait and none did before, and on closing."""
        self.is_closed = False
        self.delivered = threading.Event()
        self._retries = retries
        self._broken: BaseException | None = None
        self._lock = threading.Lock()
        self._waiting: deque[Call] = deque()
        self._outcomes: SimpleQueue[tuple[Future[Any], Outcome] | None] = SimpleQueue()

    def add(self, call: Call) -> None:
        with self._lock:
            if self._broken:
                raise BrokenExecutor(
                    f"it has stopped: {self._broken}"
                ) from self._broken
            if self.is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if len(self._waiting) >= MAX_WAITING:
                problem = f"{MAX_WAITING} calls are waiting: submit more as they end"
                raise Refused("too_large", problem)
            self._waiting.append(call)
            if len(self._waiting) == 1:
                self.wake()

    def close(self, cancel: bool) -> None:
        with self._lock:
            self.is_closed = True
            unwanted = list(self._waiting) if cancel else []
        for call in unwanted:
            call.future.cancel()
        self.wake()

    def count_waiting(self) -> int:
        """It may count some that were cancelled, but is 0 if all were."""
        with self._lock:
            while self._waiting and self._waiting[0].future.cancelled():
                # `concurrent.futures.wait` hears of a cancel only from this.
                self._waiting.popleft().future.set_running_or_notify_cancel()
            return len(self._waiting)

    def take(self, most: int) -> deque[Call]:
        batch: deque[Call] = deque()
        size, function = 0, b""
        with self._lock:
            while self._waiting and len(batch) < most and size < FULL_BATCH_BYTES:
                call = self._waiting[0]
                if batch and (call.is_suspect or batch[0].is_suspect):
                    break
                self._waiting.popleft()
                if call.future.running() or call.future.set_running_or_notify_cancel():
                    batch.append(call)
                    size += len(call.arguments)
                    size += 0 if call.function is function else len(call.function)
                    function = call.function
        return batch

    def put_back(self, calls: Iterable[Call]) -> None:
        with self._lock:
            self._waiting.extendleft(reversed(list(calls)))
        self.wake()

    def on_lost(self, calls: deque[Call], cause: str) -> None:
        """These had reached a worker, and it was lost before it answered them."""
        for call in calls:
            call.is_suspect = True
            call.losses += len(calls) == 1
        if calls and calls[0].losses > self._retries:
            lost = f"the call lost its worker {calls[0].losses} time(s), last {cause}"
            self.settle(calls[0], WorkerLost(lost))
        else:
            self.put_back(calls)

    def settle(self, call: Call, outcome: Outcome) -> None:
        self._outcomes.put((call.future, outcome))

    def fail_waiting(self, error: BaseException) -> None:
        while batch := self.take(MAX_WAITING):
            for call in batch:
                self.settle(call, error)

    def finish(self, error: BaseException | None) -> None:
        """The pool has stopped, early if there is an error."""
        with self._lock:
            self._broken = error
        if error:
            self.fail_waiting(error)
        self._outcomes.put(None)

    def deliver(self) -> None:
        """For a thread of its own: unpickling and callbacks may outlast a heartbeat."""
        try:
            while item := self._outcomes.get():
                _resolve(*item)
                del item
        finally:
            self.delivered.set()


def _resolve(future: Future[Any], outcome: Outcome) -> None:
    if isinstance(outcome, BaseException):
        return future.set_exception(outcome)
    try:
        value = outcome.load() if isinstance(outcome, Raised) else pickle.loads(outcome)
    except BaseException as error:  # noqa: BLE001
        error.add_note("while the call's result was unpickled")
        return future.set_exception(error)
    (future.set_exception if isinstance(outcome, Raised) else future.set_result)(value)
