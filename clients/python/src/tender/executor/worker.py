"""The program that runs the calls. It is started as a script, so as to start quickly.

It reads pickled batches from one descriptor, and writes frames to another. A batch is a
list of (function, arguments), where no function means the same as in the call before.
"""

import os
import pickle
import struct
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

CALLS_FD, FRAMES_FD = 3, 4
HEADER = struct.Struct("<BdQ")
"""The kind of a frame, the seconds that its call took, and the length of its body."""
READY, RETURNED, RAISED, HANDED_BACK = range(4)
"""`HANDED_BACK` gives up calls from the batch's end, and has a byte for each."""
HAND_BACK_SECS = 0.2


def _run(
    function: bytes, arguments: bytes, dumps: Callable[[object], bytes]
) -> tuple[int, bytes]:
    doing = "while the worker unpickled the call"
    try:
        call, (args, kwargs) = pickle.loads(function), pickle.loads(arguments)
        doing = ""
        result = call(*args, **kwargs)
        doing = "while the worker pickled the result"
        return RETURNED, dumps(result)
    except BaseException as error:  # noqa: BLE001
        if doing:
            error.add_note(doing)
        # The text goes beside the exception, which may not survive pickling.
        text = "".join(traceback.format_exception(error))
        try:
            pickled = dumps(error)
        except Exception as why:  # noqa: BLE001
            pickled = dumps(RuntimeError(f"{error!r} cannot be pickled: {why}"))
        return RAISED, dumps((text, pickled))


def main() -> None:
    sys.path[:], sys.argv[1:] = sys.argv[1:], []
    import cloudpickle  # type: ignore[import-untyped]

    for descriptor in (CALLS_FD, FRAMES_FD):
        os.set_inheritable(descriptor, False)
    calls, frames = os.fdopen(CALLS_FD, "rb"), os.fdopen(FRAMES_FD, "wb")
    writing, taking, process = threading.Lock(), threading.Lock(), os.getpid()

    def send(kind: int, body: bytes = b"", secs: float = 0) -> None:
        if os.getpid() != process:
            sys.exit("a process that the function forked has returned from it")
        with writing:
            frames.write(HEADER.pack(kind, secs, len(body)))
            frames.write(body)
            frames.flush()

    def hand_back(batch: deque[tuple[bytes, bytes]]) -> None:
        with taking:
            count = len(batch)
            batch.clear()
        if count:
            send(HANDED_BACK, bytes(count))

    send(READY)
    function = b""
    while calls.peek(1):
        batch = deque(
            (function := new or function, arguments)
            for new, arguments in pickle.load(calls)
        )
        # So that a call which turns out to be long does not hold up those behind it.
        timer = threading.Timer(HAND_BACK_SECS, hand_back, [batch])
        timer.start()
        while True:
            with taking:
                if not batch:
                    break
                call = batch.popleft()
            start = time.perf_counter()
            send(*_run(*call, cloudpickle.dumps), time.perf_counter() - start)
            del call
        timer.cancel()


if __name__ == "__main__":
    main()
