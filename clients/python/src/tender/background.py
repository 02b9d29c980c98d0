"""An event loop on a thread of its own, for callers that have none or may not block it."""

import asyncio
import functools
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


@functools.cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """By process, since a fork does not copy the thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tender", daemon=True).start()
    return loop


_starting = threading.Lock()


def loop() -> asyncio.AbstractEventLoop:
    with _starting:
        return _loop_of(os.getpid())


def run(work: Coroutine[Any, Any, T]) -> T:
    """Waits for it. Ctrl-C cancels it."""
    running = asyncio.run_coroutine_threadsafe(work, loop())
    try:
        return running.result()
    finally:
        running.cancel()
