"""A `concurrent.futures.Executor` whose workers are tasks on the cluster."""

import atexit
import concurrent.futures
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import cloudpickle  # type: ignore[import-untyped]

from .. import background, specs, values
from ..connection import Connection
from .calls import Call, Calls
from .pool import Pool
from .step import HOLDER

P = ParamSpec("P")
T = TypeVar("T")
MAX_WORKERS = 1024


@dataclass
class _Pickled:
    function: bytes


class Executor(concurrent.futures.Executor):
    """Runs functions on up to `max_workers` workers, each with these resources.

    A worker runs one call at a time, in this process's folder and Python environment,
    and is given back once it has been `idle` for so long. A call whose worker is lost
    is run again, up to `retries` times. The other options are those of `tender.job`,
    where `time` limits the life of a worker.
    """

    def __init__(
        self,
        *,
        max_workers: int = 8,
        cpus: float = 1,
        mem: str | None = None,
        gpus: float = 0,
        gpu_mem: str | None = None,
        mig: str | None = None,
        time: values.Time | None = None,
        idle: values.Time = "30s",
        retries: int = 3,
        role: str | None = None,
        constraints: Sequence[str] = (),
        preemptible: bool = False,
        workdir: specs.FilePath | None = None,
        env: Mapping[str, specs.FilePath | float] | None = None,
        connection: Connection | None = None,
    ) -> None:
        if not 1 <= max_workers <= MAX_WORKERS:
            raise ValueError(f"max_workers is {max_workers}: give 1 to {MAX_WORKERS}")
        if retries < 0 or values.seconds(idle) < 0:
            raise ValueError("neither retries nor idle may be negative")
        if isinstance(constraints, str):
            raise TypeError(f"constraints is a list, such as [{constraints!r}]")
        worker = specs.job(
            HOLDER,
            cpus=cpus,
            mem=mem,
            gpus=gpus,
            gpu_mem=gpu_mem,
            mig=mig,
            time=time,
            workdir=workdir,
            env=env,
            role=role,
            constraints=list(constraints),
            preemptible=preemptible,
        )
        # As in a job, or each worker's NumPy would start a thread for every core.
        threads = str(max(1, int(cpus)))
        names = ("TENDER_CPUS", "TENDER_THREADS", "OMP_NUM_THREADS")
        worker.env = dict.fromkeys(names, threads) | worker.env
        self._calls = Calls(retries)
        self._pool = Pool(self._calls, worker, max_workers, values.seconds(idle))
        background.run(self._pool.start(connection))
        self._last_function = b""
        threading.Thread(target=self._calls.deliver, daemon=True).start()
        atexit.register(self.shutdown)

    @property
    def name(self) -> str:
        """Its framework, as in `tender frameworks` and `tender why --framework`."""
        return self._pool.name

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """The function and its arguments are pickled at once, as they are now."""
        function = fn.function if isinstance(fn, _Pickled) else cloudpickle.dumps(fn)
        # Calls of one function share one copy of it.
        if function == (last := self._last_function):
            function = last
        self._last_function = function
        call = Call(function, cloudpickle.dumps((args, kwargs)))
        self._calls.add(call)
        return call.future

    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Any
    ) -> Iterator[T]:
        """The function is pickled once. Batches size themselves, whatever `chunksize`."""
        pickled: Any = _Pickled(cloudpickle.dumps(fn))
        return super().map(pickled, *iterables, **options)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Gives the workers back once the calls are done. Ctrl-C ends those too."""
        self._calls.close(cancel_futures)
        if wait:
            try:
                self._calls.delivered.wait()
            except KeyboardInterrupt:
                self._interrupt()
                raise
            atexit.unregister(self.shutdown)

    def __exit__(self, kind: object, failure: object, traceback: object) -> None:
        if isinstance(failure, KeyboardInterrupt):
            self._interrupt()
        self.shutdown()

    def _interrupt(self) -> None:
        self._calls.close(cancel=True)
        background.loop().call_soon_threadsafe(self._pool.interrupt)
